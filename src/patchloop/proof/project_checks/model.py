"""A project check, and what one run of it showed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from patchloop.proof.patch.change import Change, Side
from patchloop.proof.toolchains.suite import Suite
from patchloop.text import decode_text

type SkipReason = Literal[
    "publishes", "installs", "rewrites_files", "needs_test_output", "needs_commit", "conditional"
]

MISSING_PROGRAM_EXIT_CODE = 127


@dataclass(frozen=True)
class Check:
    name: str
    suite: Suite  # provides the environment and the working directory
    script: str  # bash
    skip_reason: SkipReason | None = None
    parsed_file: str = ""  # set if the check only parses this file
    compares_diagnostics: bool = False  # a new diagnostic fails it, even if the base has others
    replacement: Check | None = None  # its form in the patch, if it names a file that has moved


class CheckRequest(NamedTuple):
    check: Check
    side: Side


class CheckRun(NamedTuple):
    request: CheckRequest
    exit_code: int
    output: str = ""
    seconds: float = 0.0
    timed_out: bool = False


@dataclass(frozen=True)
class Project:
    """What the sources of checks can read."""

    base: Mapping[str, bytes]
    change: Change
    suites: Sequence[Suite]  # those that are set up
    test_command: str | None = None  # the user's, which replaces the project's test scripts

    def read_file(self, path: str, *, is_patched: bool = False) -> str:
        """Return an empty string if there is no such file."""
        if is_patched and path in self.change.new:
            file = self.change.new[path]
            return decode_text(file.data) if file else ""
        return decode_text(self.base.get(path, b""))
