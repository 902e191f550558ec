"""The user's options for a proof."""

from dataclasses import dataclass
from typing import get_args

from patchloop.errors import PatchloopError
from patchloop.proof.results import ChangeType


@dataclass(frozen=True)
class ProofOptions:
    """Commands that are omitted come from the repository's skill, or else are detected."""

    setup_command: str | None = None
    test_command: str | None = None
    junit: str | None = None  # the file, directory or glob to which the test command writes
    network: bool = False  # for the tests; set-up always has it
    accept_test_changes: tuple[str, ...] = ()  # globs on the names or files of tests
    accept_uncovered: tuple[str, ...] = ()  # globs on the names or files of functions
    change_type: ChangeType = "fix"
    mutate: bool = False  # list the mutants of the changed lines that no test detects

    def __post_init__(self) -> None:
        if self.change_type not in get_args(ChangeType):
            raise PatchloopError(
                f"`change_type` is {self.change_type!r}. Use fix, feature or refactor."
            )
