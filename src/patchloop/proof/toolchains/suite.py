"""What the proof needs to know about one way of testing."""

import itertools
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import Any, ClassVar, NamedTuple

import msgspec

from patchloop.errors import PatchloopError
from patchloop.languages.kinds import classify_file
from patchloop.languages.syntax import detect_language
from patchloop.proof.observations import EVERYTHING, Report, Selection, Test
from patchloop.proof.patch.change import Change
from patchloop.text import read_text_lines
from patchloop.workspace.process import ProcessResult
from patchloop.workspace.toolchain_paths import find_installation_directories

OUTPUT_PER_TEST = 4000
MAX_REPORT_BYTES = 500_000_000


@dataclass(frozen=True)
class Place:
    root: Path  # the checkout
    env: Path  # installed tools; only set-up writes here
    downloads: Path  # package caches; only set-up writes here
    build: Path  # build caches; what tests write here is undone
    out: Path  # for reports; empty at the start of each command
    skips_linters: bool = False  # no lint or coverage threshold may stop the tests


class Linter(NamedTuple):
    name: str
    script: str  # prints `file:line[:column]: message`, with paths from the suite's folder


@dataclass(frozen=True)
class Suite:
    """The tests of one toolchain in one folder. Scripts are bash, and start in that folder."""

    folder: str = ""  # from the repository's top; empty for the top itself
    command: str | None = None  # the user's own test command

    tool: ClassVar[str | None] = None  # the program that has to be on PATH
    languages: ClassVar[tuple[str, ...]] = ()
    selects_functions: ClassVar[bool] = True  # else it can only choose whole groups
    spans_files: ClassVar[bool] = False  # a group is more than one file
    exits_on_failure: ClassVar[bool] = True  # a failing test makes the exit code nonzero
    one_process: ClassVar[bool] = False  # all groups run in the same process
    state: ClassVar[str] = ""  # a pattern for code that can keep state from one test to the next

    def __str__(self) -> str:
        return f"{type(self).__name__} in {self.folder or '.'}"

    def check(self) -> None:
        if self.tool and not shutil.which(self.tool):
            raise PatchloopError(
                f"The tests need `{self.tool}`, which is not on PATH. "
                "Install it, or name another way to test with --test-command."
            )

    def environment(self, place: Place) -> dict[str, str]:
        """Variables for every command. A PATH here goes in front of the user's."""
        return {}

    def offline(self, place: Place) -> dict[str, str]:
        """More variables for commands that run after set-up."""
        return {}

    def mounts(self, place: Place) -> Iterable[Path]:
        """What it needs to read outside `place` and the usual toolchain folders."""
        named = map(Path, re.findall(r"(?<![^\s'\"=])/[^\s'\"]*/bin/[\w.+-]+", self.command or ""))
        return [folder for program in named for folder in find_installation_directories(program)]

    def identify_toolchain(self, place: Place) -> str:
        """Return a cache key for the selected toolchain. A new value invalidates the set-up."""
        return ""

    def prepare(self, place: Place) -> str:
        """A script that makes an empty environment, also for the user's own set-up command."""
        return ""

    def install(self, place: Place) -> str:
        """A script that installs the dependencies."""
        return ""

    def warm(self, place: Place) -> str:
        """A script that builds the tests and runs none. `read` may list them after it."""
        return ""

    def narrowed(self, selection: Selection) -> Selection:
        """What `script` will really run when it is asked for `selection`."""
        return selection

    def listen(self, place: Place, selection: Selection) -> str:
        """A script after which the runner reports to us, whichever command calls it."""
        return ""

    def script(self, place: Place, selection: Selection) -> str:
        return self.listen(place, selection) + (self.command or self.repeat([]))

    def read(self, place: Place, done: ProcessResult) -> Report:
        raise NotImplementedError

    def affected(self, place: Place, change: Change) -> Selection:
        """The tests whose results the change could alter."""
        return EVERYTHING

    def may_leave_state(self, base: Mapping[str, bytes], change: Change, after: Report) -> bool:
        """Whether the changed tests of the run `after` can have altered what others met."""
        new = (file.data for file in change.new.values() if file)
        old = (base[path] for path in base if detect_language(path) in self.languages)
        return any(map(re.compile(self.state.encode()).search, itertools.chain(new, old)))

    def group_of(self, path: str) -> str | None:
        """The group whose tests the file at `path` defines."""
        return None

    def repeat(self, tests: Sequence[Test]) -> str:
        """A plain command that runs these tests; with none given, all."""
        raise NotImplementedError

    def linters(self, place: Place, changed: Sequence[str]) -> list[Linter]:
        return []

    def is_built_in(self, path: str) -> bool:
        """Whether set-up depends on this file, so that a change to it needs a new set-up."""
        return False

    def is_doctest(self, test: Test) -> bool:
        return False

    def owns(self, path: str) -> bool:
        return self.inside(path) is not None and detect_language(path) in self.languages

    def ignores(self, path: str) -> bool:
        """Whether this test file is plainly another suite's."""
        is_code = detect_language(path) and classify_file(path.rpartition("/")[2]) == "test"
        return bool(is_code and not self.owns(path) and "testdata/" not in path)

    def inside(self, path: str) -> str | None:
        """`path` as seen from the suite's folder."""
        prefix = f"{self.folder}/" if self.folder else ""
        return path.removeprefix(prefix) if path.startswith(prefix) else None

    def from_top(self, path: str) -> str:
        return str(PurePosixPath(self.folder, path))

    def shown(self, tests: Sequence[Test] = ()) -> str:
        """The command with which a person at the repository's top runs these tests, or all."""
        command = self.command if self.command and not tests else self.repeat(tests)
        return f"cd {quote(self.folder)} && {command}" if self.folder else command


@dataclass(frozen=True)
class Layout:
    """A repository's paths, and the text of its manifests."""

    paths: Sequence[str]
    manifests: Mapping[str, str]

    def folders_with(self, *names: str) -> list[str]:
        """Outer ones first."""
        found = {PurePosixPath(path) for path in self.manifests}
        folders = {"/".join(path.parts[:-1]) for path in found if path.name in names}
        return sorted(folders, key=lambda folder: (len(folder), folder))

    def text(self, folder: str, name: str) -> str:
        return self.manifests.get(str(PurePosixPath(folder, name)), "")


def is_under(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def lines_of(file: Path) -> Iterator[str]:
    """Read what a sandboxed command wrote, which may be missing, a link or a pipe."""
    try:
        info = file.lstat()
    except OSError:
        return
    if stat.S_ISREG(info.st_mode) and info.st_size <= MAX_REPORT_BYTES:
        yield from read_text_lines(file)


def text_of(file: Path) -> str:
    return "".join(lines_of(file))


def decoded(text: str, shape: Any) -> list[Any]:
    """The JSON value in `text` if it has that shape, and else nothing."""
    try:  # msgspec's own decoder refuses half a surrogate pair, which a test's name may hold
        return [msgspec.convert(json.loads(text), shape)]
    except ValueError, msgspec.ValidationError, RecursionError:
        return []


def shim(place: Place, tool: str, body: str) -> str:
    """A script that puts `body` in the place of `tool`, whose real path is in `$real`."""
    file = place.out / "bin" / tool
    file.parent.mkdir(exist_ok=True)
    real = shutil.which(tool) or tool
    # Whatever the tool starts gets the real one.
    unshim = f"here={quote(f'{file.parent}{os.pathsep}')}; " + 'PATH=${PATH/"$here"/}'
    file.write_text(f"#!/usr/bin/env bash\nreal={quote(real)}; {unshim}\n{body}\n")
    file.chmod(0o755)
    return f'export PATH={quote(str(file.parent))}:"$PATH"\n'
