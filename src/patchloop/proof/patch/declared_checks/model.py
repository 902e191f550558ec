"""Commands, the tasks that group them, and the ways in which they are relaxed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from patchloop.proof.patch.declared_checks.documents import Location

type RelaxationKind = Literal[
    "failure_ignored",
    "never_runs",
    "no_pull_request_trigger",
    "no_automatic_trigger",
    "path_filter",
    "passes_without_tests",
    "updates_snapshots",
    "retries_failures",
    "conditional",  # a condition whose value is unknown
]
# Each with its cause. `None` stands for the command itself.
type Relaxations = Mapping[RelaxationKind, Location | None]


@dataclass(frozen=True, eq=False)
class Command:
    words: tuple[str, ...]
    location: Location
    relaxations: Relaxations = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    directory: str = ""  # relative to the working directory of its task
    callers: tuple[Location, ...] = ()  # outermost first


type Tasks = dict[str, list[Command]]  # the jobs, scripts, targets or sessions of one file

# Pseudo-commands, for the calls that a file format expresses without a shell.
CALL_TASK = "<task>"  # arguments: the path of a file, and a glob of its task names
CALL_EXTERNAL = "<external>"  # argument: an action, workflow or hook in another repository


def relax_commands(commands: Iterable[Command], relaxations: Relaxations) -> list[Command]:
    return [replace(c, relaxations={**relaxations, **c.relaxations}) for c in commands]
