"""A checkout at a fixed path with its dependencies installed, kept warm between runs.

Only the set-up of a base is ever saved. Whatever a patch or its tests write is undone.
"""

import asyncio
import hashlib
import itertools
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from shlex import quote

import msgspec

from patchloop.errors import Interruption, PatchloopError
from patchloop.events import Emit, Notice
from patchloop.proof import submodules
from patchloop.proof.observations import Test
from patchloop.proof.patch.change import SUBMODULE, Files
from patchloop.proof.toolchains.suite import Place, Suite
from patchloop.settings import Settings
from patchloop.text import strip_ansi
from patchloop.workspace import snapshot
from patchloop.workspace.git import run_git, strip_credentials
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES
from patchloop.workspace.locks import hold_cache_lock, try_lock
from patchloop.workspace.process import ProcessResult, truncate_middle
from patchloop.workspace.registries import create_setup_sandbox
from patchloop.workspace.sandbox import Sandbox, ScratchDirectories
from patchloop.workspace.tree import WorkTree, clone_without_checkout

FORMAT = 3
_NOT_BUILT = (*CACHE_DIRECTORIES, "*venv", "*.lock", "*lock.json", "*lock.yaml")
_OFFLINE = re.compile(
    r"Could(n't| not) resolve host|failure in name resolution|Network is unreachable|dial tcp"
    r"|Connection refused|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|ECONNREFUSED"
)


@dataclass(frozen=True)
class Recipe:
    """How to set a repository up, and where its commands may go."""

    settings: Settings
    isolated: bool
    network: bool
    setup_command: str | None
    location: str  # of the repository
    emit: Emit


@dataclass
class _State:
    format: int = FORMAT
    base: str = ""
    dependencies: str = ""
    seal: str = ""  # of the installed tools, which nothing but set-up may change
    listed: dict[str, set[Test]] = field(default_factory=dict)  # for each suite that is ready
    installed: set[str] = field(default_factory=set)
    toolchains: dict[str, str] = field(default_factory=dict)  # `identify_toolchain`, by suite
    outputs: list[str] = field(default_factory=list)  # what set-up left in the checkout
    submodules: list[str] = field(default_factory=list)  # those whose files are there


class Slot:
    def __init__(
        self, folder: Path, downloads: Path, probe_directory: Path, recipe: Recipe
    ) -> None:
        self.folder, self.probe_directory, self.recipe = folder, probe_directory, recipe
        self.place = Place(
            folder / "repo", folder / "env", downloads, folder / "build", folder / "out"
        )
        self.baselines = folder / "baselines"  # what the tests did since the last set-up
        self.failures: dict[Suite, PatchloopError] = {}
        self.suites: Sequence[Suite] = ()
        self.state = _State()
        self.files = snapshot.DirectorySnapshot(self.place.root, folder / "saved/repo")
        self.build = snapshot.DirectorySnapshot(self.place.build, folder / "saved/build")
        # What patched code leaves in /tmp must not make a test fail on the base.
        self._scratch: dict[bool, ScratchDirectories] = defaultdict(ScratchDirectories)
        self._is_patched = False

    @classmethod
    def claim(cls, cache: Path, recipe: Recipe, stack: ExitStack) -> Slot:
        """The first slot of a repository that no other run holds, until `stack` closes."""
        for number in itertools.count():
            if stack.enter_context(try_lock(lock_file := cache / f"{number}.lock")):
                lock_file.touch()  # `prune` reads the mtime as the cache's last use
                break
        return cls(cache / str(number), cache / "downloads", cache / str(number) / "probes", recipe)

    async def set_up(
        self, tree: WorkTree, suites: Sequence[Suite], dependencies: str, files: Files | None = None
    ) -> None:
        """Bring the slot to the base of `tree`, plus `files`. What is still valid is kept."""
        record = self.folder / "state.json"
        state = _State()
        with suppress(OSError, msgspec.DecodeError):
            state = msgspec.json.decode(record.read_bytes(), type=_State)
        is_whole = (self.place.root / ".git").is_dir() and self.files.backup_directory.is_dir()
        if state.format != FORMAT or not state.base or not is_whole:  # as after a kill
            for folder in (self.place.root, self.place.build, self.folder / "saved"):
                await asyncio.to_thread(snapshot.remove_path, folder)
            await clone_without_checkout(tree.root, self.place.root)
            state = _State()
        else:
            await self.reset()
        is_stale = (state.dependencies, state.seal) != (dependencies, self._seal())
        toolchains = await asyncio.to_thread(self._identify_toolchains, suites, state.installed)
        if not toolchains.items() <= state.toolchains.items():
            is_stale = True
        if state.base != tree.base and self.builds(state):
            is_stale = True
        self.state, self.suites = state, suites
        is_warm = all(repr(suite) in state.listed for suite in self.ready)
        if is_warm and not is_stale and state.base == tree.base:
            return
        record.unlink(missing_ok=True)
        snapshot.remove_path(self.baselines)
        if is_stale or state.base != tree.base:
            await self._check_out(tree, clean=is_stale)
            state.listed.clear()
        self.write(files or {})
        if is_stale:
            await asyncio.to_thread(snapshot.remove_path, self.place.env)
            state.installed.clear()
        for path in (self.place.env, self.place.downloads, self.place.build):
            path.mkdir(parents=True, exist_ok=True)
        if is_stale:
            await self._add_submodules(tree, files or {})
        await self._install([suite for suite in self.ready if repr(suite) not in state.installed])
        for suite in self.ready:
            if repr(suite) not in state.listed:
                state.listed[repr(suite)] = await self._warm(suite)
        state.toolchains |= await asyncio.to_thread(
            self._identify_toolchains, suites, state.installed
        )
        self._scratch.clear()
        await asyncio.to_thread(self.files.save_files)
        await asyncio.to_thread(self.build.save_files)
        state.base, state.dependencies, state.seal = tree.base, dependencies, self._seal()
        record.write_bytes(msgspec.json.encode(state))

    @property
    def ready(self) -> list[Suite]:
        return [suite for suite in self.suites if suite not in self.failures]

    def builds(self, state: _State | None = None) -> bool:
        """Whether the user's set-up command seems to make something of the source."""
        outputs = (Path(name) for name in (state or self.state).outputs)
        made = [path for path in outputs if not any(map(path.match, _NOT_BUILT))]
        return bool(self.recipe.setup_command and made)

    async def reset(self) -> None:
        """Undo all that was done since set-up."""
        self._scratch.clear()
        await asyncio.to_thread(self.files.restore_files)
        await asyncio.to_thread(self.build.restore_files)

    async def show(self, files: Files) -> None:
        """Make the checkout the saved one plus `files`. Build caches keep what they have learnt."""
        await asyncio.to_thread(self.files.restore_and_touch_files)
        self.write(files)
        self._is_patched = bool(files)

    def write(self, files: Files) -> None:
        for name, file in sorted(files.items(), key=lambda item: item[1] is not None):
            if file and file.mode == SUBMODULE:  # set-up's business
                continue
            path, saved = self.place.root / name, self.files.backup_directory / name
            for parent in reversed(Path(name).parents[:-1]):
                if (folder := self.place.root / parent).is_symlink() or folder.is_file():
                    folder.unlink()  # never write through a link
            snapshot.remove_path(path)
            if not file:
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISLNK(file.mode):
                path.symlink_to(os.fsdecode(file.data))
                continue
            path.write_bytes(file.data)
            path.chmod(stat.S_IMODE(file.mode))
            # Python takes a file of the same size and second for the one that it has compiled.
            if saved.is_file() and int(then := saved.stat().st_mtime) == int(time.time()):
                os.utime(path, (then + 1, then + 1))

    async def run(self, suite: Suite, script: str, timeout: float) -> ProcessResult:
        """Run a script that `suite` made after `clear()`."""
        box = self.sandbox(self.place, self._involved(suite))
        scratch = self._scratch[self._is_patched]
        box = replace(box, writable=(*box.writable, self.place.out), scratch=scratch)
        return await self._run(box, suite, script, timeout)

    def clear(self) -> Place:
        snapshot.remove_path(self.place.out)
        self.place.out.mkdir(parents=True)
        return self.place

    def sandbox(self, place: Place, suites: Sequence[Suite], *, setup: bool = False) -> Sandbox:
        recipe = self.recipe
        box = Sandbox.create_default(place.root, recipe.settings, isolated=recipe.isolated)
        env = {"PATH": box.build_env()["PATH"]}
        for suite in reversed(suites):
            own = suite.environment(place) | ({} if setup else suite.offline(place))
            env |= own | {"PATH": os.pathsep.join(filter(None, [own.get("PATH"), env["PATH"]]))}
        mounts = [path for suite in suites for path in suite.mounts(self.place)]
        installed = (place.env, place.downloads)
        box = replace(
            box,
            env={**box.env, **env},
            readable=(*box.readable, *mounts, *installed),
            writable=(place.build, *((place.out, *installed) if setup else ())),
            network=recipe.network,
        )
        return create_setup_sandbox(box, recipe.settings) if setup else box

    def _involved(self, suite: Suite) -> list[Suite]:
        """A user's command may call any toolchain of the repository."""
        return [suite, *(other for other in self.ready if suite.command and other != suite)]

    async def _run(self, box: Sandbox, suite: Suite, script: str, timeout: float) -> ProcessResult:
        file = self.place.out / "script.sh"
        start = f"unset NO_COLOR; cd ./{quote(suite.folder)} || exit"  # tests may be about colour
        file.write_bytes(os.fsencode(f"{start}\n{script}\n"))
        self.probe_directory.mkdir(exist_ok=True)
        box = replace(box, writable=(*box.writable, self.probe_directory))
        done = await box.run_command(["bash", str(file)], timeout=timeout)
        if "No space left on device" in done.output and os.statvfs(file).f_bavail < 10_000:
            raise Interruption(f"The disk that holds {self.folder} is full. Free some space.")
        return replace(done, output=self.tidy(done.output))

    def tidy(self, output: str) -> str:
        """Without secrets or colour, and with paths as the repository has them."""
        output = strip_ansi(output)
        output = output.replace(f"{self.place.root}/", "").replace(f"{self.place.out}/", "")
        return self.recipe.settings.redact_secrets(strip_credentials(output))

    async def _check_out(self, tree: WorkTree, *, clean: bool) -> None:
        root = self.place.root
        if self.state.base:
            fetch = (
                "fetch",
                "-q",
                "--force",
                "--tags",
                "--update-shallow",
                "--no-recurse-submodules",
            )
            await run_git(root, *fetch, "--", tree.root, tree.base)
        await WorkTree.checkout_base(root, tree.base)
        if clean:
            await run_git(root, "clean", "-ffdxq")

    async def _add_submodules(self, tree: WorkTree, files: Files) -> None:
        root, store = self.place.root, self.place.downloads / "submodules.git"
        self.state.submodules = []
        if not (commits := await submodules.pointers(root, tree.base, files)):
            return
        address = await submodules.borrow(root, self.recipe.location, commits)
        async with hold_cache_lock(self.place.downloads.with_suffix(".lock")):
            for path, commit in commits.items():
                box = self.sandbox(self.clear(), [], setup=True)
                script = submodules.script(store, address, path, commit)
                done = await self._run(box, Suite(), script, self.recipe.settings.setup_timeout)
                cause = truncate_middle(done.output.strip(), 300)
                problem = f"The submodule {path} cannot be fetched ({cause})."
                if done.ok:
                    self.state.submodules.append(path)
                elif path in files:  # else the patch would be proven without that part of it
                    raise PatchloopError(f"{problem} Push its commit, or check it out.")
                else:
                    self.recipe.emit(Notice(f"{problem} The tests run without it."))

    async def _install(self, suites: Sequence[Suite]) -> None:
        given = self.recipe.setup_command
        async with hold_cache_lock(self.place.downloads.with_suffix(".lock")):
            for suite in suites:
                try:
                    suite.check()
                    script = await asyncio.to_thread(suite.prepare, self.clear())
                    await self._set_up(suite, [suite], script)
                    if not given:
                        await self._set_up(suite, [suite], suite.install(self.clear()), loud=True)
                except Interruption:
                    raise
                except PatchloopError as error:
                    self.failures[suite] = error
            if given and suites:
                self.clear()
                await self._set_up(Suite(), self.ready, given, loud=True)
        self.state.installed |= set(map(repr, self.ready))
        if suites:
            others = await run_git(self.place.root, "ls-files", "-z", "--others", "--directory")
            self.state.outputs = [name.rstrip("/") for name in others.split("\0") if name]

    async def _set_up(
        self, suite: Suite, involved: Sequence[Suite], script: str, *, loud: bool = False
    ) -> None:
        if not script:
            return
        if loud:
            self.recipe.emit(Notice(f"Installing dependencies in {suite.folder or '.'}"))
        box, limit = (
            self.sandbox(self.place, involved, setup=True),
            self.recipe.settings.setup_timeout,
        )
        done = await self._run(box, suite, f"set -e\n{script}", limit)
        if done.timed_out:
            raise PatchloopError(f"Set-up took over {limit:g} s. Raise PATCHLOOP_SETUP_TIMEOUT.")
        if done.ok:
            return
        output_excerpt = truncate_middle(" ".join(done.output[-3000:].split()), 700)
        failed = f"Set-up failed in {suite.folder or 'the repository'} ({output_excerpt})."
        if _OFFLINE.search(done.output):
            raise Interruption(f"{failed} Check the network and try again.")
        raise PatchloopError(f"{failed} Give a command that works with --setup-command.")

    async def _warm(self, suite: Suite) -> set[Test]:
        if not (script := suite.warm(self.clear())):
            return set()
        done = await self.run(suite, script, self.recipe.settings.setup_timeout)
        return suite.read(self.place, done).listed

    def _identify_toolchains(self, suites: Sequence[Suite], installed: set[str]) -> dict[str, str]:
        toolchains = {}
        for suite in suites:
            if repr(suite) in installed:
                try:
                    toolchains[repr(suite)] = suite.identify_toolchain(self.place)
                except PatchloopError:  # it was uninstalled; the new set-up reports that
                    toolchains[repr(suite)] = "missing"
        return toolchains

    def _seal(self) -> str:
        stamps: Mapping[bytes, snapshot.Stamp] = snapshot.scan_directory(self.place.env)
        return hashlib.sha256(msgspec.msgpack.encode(sorted(stamps.items()))).hexdigest()
