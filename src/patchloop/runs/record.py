"""The stored data of a run: its request, its state and its timeline. Field names are persisted."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from patchloop.agent.backend_registry import DEFAULT_BACKEND

FORMAT_VERSION = 1
# A stored value, which must not change: nothing else in a run's row records a cancellation.
CANCELLED_REASON = "It was cancelled."

# Not a `type` statement, for which `get_args` returns `()`.
RunStatus = Literal[
    "queued", "running", "interrupted", "approved", "unproven", "failed", "declined", "over_budget"
]
type TimelineKind = Literal["status", "stage", "tool", "notice"]


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """Everything that another host needs to execute the run. Contains no secrets."""

    repo: str  # `owner/name`, a URL or an absolute path
    issue: int | None = None
    pull_request: int | None = None  # for a follow-up on its reviews and checks
    text: str | None = None  # from `--task` or `--issue-file`
    base: str | None = None
    force: bool = False
    create_pr: bool = False
    allow_unproven: bool = False
    allow_github_changes: bool = False  # publish a change under `.github/`
    allow_ready_pr: bool = False  # for a repository that does not support draft pull requests
    report_progress: bool = False  # maintain a status comment on the issue
    budget_usd: float | None = None
    candidates: int = 1
    backend: str = DEFAULT_BACKEND  # a key of `BACKENDS`
    rag: bool = False
    sandbox: bool = True
    proof: dict[str, Any] = field(default_factory=dict)  # the fields of `ProofOptions`
    patch: bytes | None = None  # replaces planning and coding
    replay: bool = False  # use the recorded model replies of an earlier run

    @property
    def number(self) -> int | None:
        return self.issue or self.pull_request


@dataclass(frozen=True, kw_only=True)
class Run:
    run_id: str
    status: RunStatus
    verdict: str | None = None  # the proof's verdict
    artifacts_dir: str  # a path on the host of the latest attempt
    branch: str | None = None
    pr_url: str | None = None
    cost_usd: float | None = 0.0  # None if a model has no known price
    tokens: int = 0
    repo: str
    issue: int | None = None  # for a follow-up, the pull request's number
    title: str = ""
    url: str | None = None  # the issue's URL
    reason: str = ""  # explains `status`
    stage: str = ""
    tool: str = ""  # the tool call in progress
    model: str = ""
    worker: str | None = None  # None for a foreground run
    created_at: float  # seconds since the epoch
    updated_at: float

    @property
    def active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def cancelled(self) -> bool:
        return self.status == "interrupted" and self.reason == CANCELLED_REASON

    @property
    def resumable(self) -> bool:
        return self.status in ("interrupted", "over_budget")

    @property
    def publishable(self) -> bool:
        """Publishing an unproven run also requires `allow_unproven`."""
        return self.status in ("approved", "unproven") and not self.pr_url


@dataclass(frozen=True, slots=True)
class TimelineEntry:
    number: int  # sequence number within the run
    at: float  # seconds since the epoch
    kind: TimelineKind
    text: str  # for a status or a stage, `name` or `name: detail`


def sanitize_line(text: str, max_length: int = 2000) -> str:
    """Reduce untrusted text to one printable line that is safe for terminals and databases."""
    line = "".join(character if character.isprintable() else " " for character in text[:max_length])
    return " ".join(line.split()) + ("…" if len(text) > max_length else "")


def is_reply_key(key: str) -> bool:
    """Return whether a journal key has the form `conversation/model/number`."""
    return key.split("/")[-2:-1] == ["model"]


def encode_json(value: object) -> bytes:
    # msgspec's encoder rejects the lone surrogates that represent non-UTF-8 file names.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def format_usd(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:.4f}" if 0 < amount < 0.1 else f"${amount:.2f}"
