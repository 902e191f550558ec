"""The options that `run` and `submit` share, and their conversion to a `RunRequest`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from patchloop.agent.backend_registry import BACKENDS, DEFAULT_BACKEND
from patchloop.cli.completion import complete_directories
from patchloop.cli.issue_file import read_issue
from patchloop.cli.proof_options import no_sandbox_option, proof_options
from patchloop.errors import PatchloopError

if TYPE_CHECKING:
    from patchloop.proof import ProofOptions
    from patchloop.runs import RunRequest
    from patchloop.runs.artifacts import Recording
    from patchloop.settings import Settings


def parse_dollars(text: str) -> float:
    with suppress(ValueError):
        if 0 < (amount := float(text.removeprefix("$"))) <= 1e9:
            return amount
    raise ValueError(f"`{text}` is not an amount above 0, such as 2.50.")


def _combine_decorators[F: Callable[..., Any]](
    *decorators: Callable[[Any], Any],
) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _create_flag(name: str, help_text: str) -> Callable[[Any], Any]:
    return click.option(name, is_flag=True, help=help_text)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")

# The options that `resume` and `retry` also accept.
changeable_options = _combine_decorators(
    _create_flag("--dry-run", "Publish nothing. The default for a new run."),
    _create_flag("--create-pr", "Push the branch and open a draft pull request."),
    _create_flag("--allow-unproven", "Also publish an unproven change, labelled as such."),
    _create_flag("--allow-github-changes", "Also publish a change under .github/."),
    _create_flag("--allow-ready-pr", "Open a ready pull request if drafts are not available."),
    click.option("--budget-usd", type=parse_dollars, help="The cost limit of the whole run."),
    no_sandbox_option,
)

run_options = _combine_decorators(
    click.argument("url", metavar="[ISSUE_URL]", required=False),
    click.option(
        "--repo",
        shell_complete=complete_directories,
        help="OWNER/NAME, a git URL or a directory.  [default: current directory]",
    ),
    click.option("--issue", type=click.IntRange(1), metavar="N", help="The issue's number."),
    click.option("--issue-file", type=click.File("rb"), help="Text whose first line is the title."),
    click.option("--task", help="What should change, in your own words."),
    click.option(
        "--base", metavar="REV", help="The base revision.  [default: the repository's HEAD]"
    ),
    changeable_options,
    _create_flag("--force", "Work on a closed issue."),
    _create_flag("--rag", "Add semantic search with embeddings."),
    click.option(
        "--patch-file",
        type=click.File("rb"),
        help="Prove and review this patch instead of writing one.",
    ),
    click.option(
        "--candidates",
        type=click.IntRange(1, 16),
        help="The number of attempts, of which the proof selects one.",
    ),
    click.option("--backend", type=click.Choice(BACKENDS, case_sensitive=False)),
    click.option(
        "--replay",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="Take the model's replies from this earlier run's artifacts.",
    ),
    proof_options,
    json_option,
)


def collect_request_changes(
    *, dry_run: bool, create_pr: bool, no_sandbox: bool, **other_options: bool | float | None
) -> dict[str, Any]:
    """Return the `RunRequest` fields that were set through `changeable_options`."""
    if dry_run and create_pr:
        raise click.UsageError("Pass --dry-run or --create-pr, not both.")
    changes: dict[str, Any] = {name: value for name, value in other_options.items() if value}
    if dry_run or create_pr:
        changes["create_pr"] = create_pr
    if no_sandbox:
        changes["sandbox"] = False
    return changes


def read_request(
    settings: Settings,
    *,
    url: str | None,
    repo: str | None,
    issue: int | None,
    issue_file: BinaryIO | None,
    task: str | None,
    base: str | None,
    patch_file: BinaryIO | None,
    candidates: int | None,
    backend: Any,
    replay: Path | None,
    proof: ProofOptions,
    label: str | None = None,
    **mutable_options: Any,
) -> tuple[RunRequest, Recording | None]:
    """Build the request from the options. With a `label`, the caller fills in the issue."""
    from patchloop.runs import RunRequest
    from patchloop.runs.artifacts import Recording

    recording = Recording.from_path(replay) if replay else None
    source_count = sum(source is not None for source in (url, issue, issue_file, task, label))
    if recording:
        candidates, backend = candidates or recording.candidates, backend or recording.backend
        if repo is None and url is None:
            repo, base = recording.repo, base or recording.base
        if not source_count and recording.task:
            source_count, task = 1, recording.task.text
    if source_count != 1:
        raise click.UsageError(
            "Pass exactly one of an issue's URL, --issue, --issue-file and --task."
        )
    if issue_file:
        task = read_issue(issue_file)
    request = RunRequest(repo="." if repo is None else repo, issue=issue, text=task)
    if url is not None:
        from patchloop.github import parse_url

        if repo is not None:
            raise click.UsageError("The URL names the repository. Omit --repo, or use --issue.")
        request = parse_url(url, settings)
    return replace(
        request,
        base=base,
        patch=_read_patch(patch_file) if patch_file else None,
        candidates=candidates or 1,
        backend=backend or DEFAULT_BACKEND,
        replay=recording is not None,
        proof=asdict(proof),
        **collect_request_changes(**mutable_options),
    ), recording


def _read_patch(file: BinaryIO) -> bytes:
    from patchloop.workspace.patches import MAX_PATCH_BYTES

    if len(content := file.read(MAX_PATCH_BYTES + 1)) > MAX_PATCH_BYTES:
        raise PatchloopError(f"The patch is over {MAX_PATCH_BYTES:,} bytes. Split it.")
    return content
