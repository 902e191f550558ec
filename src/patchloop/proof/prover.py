"""Prove patches against one base commit."""

import asyncio
import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from patchloop.errors import PatchloopError
from patchloop.events import Emit, ignore_event
from patchloop.proof.base_cache import BaseCache
from patchloop.proof.collector import collect_evidence
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.executor import Executor
from patchloop.proof.lint import lint
from patchloop.proof.observations import EVERYTHING
from patchloop.proof.options import ProofOptions
from patchloop.proof.patch.analysis import PatchAnalysis, analyze_patch
from patchloop.proof.patch.base_files import BaseFiles
from patchloop.proof.patch.change import Change, read_change
from patchloop.proof.patch.file_roles import assign_roles
from patchloop.proof.project_checks import find_checks
from patchloop.proof.project_checks.model import Project
from patchloop.proof.reach import UNBOUNDED, compute_reach
from patchloop.proof.results import Lint, NotRun, Proof, Scope
from patchloop.proof.slot import Recipe, Slot
from patchloop.proof.stage import SetupBroken, Stage
from patchloop.proof.survey import Survey
from patchloop.proof.toolchains.suite import Suite
from patchloop.proof.verdict import create_proof
from patchloop.settings import Settings
from patchloop.workspace import snapshot
from patchloop.workspace.git import GitError, run_git
from patchloop.workspace.ignore_rules import CACHE_DIRECTORIES
from patchloop.workspace.repository import Repository
from patchloop.workspace.sandbox import Sandbox, detect_isolation
from patchloop.workspace.tree import WorkTree


class Prover:
    """It reads only commits from `tree`, never its files, and does no work until asked."""

    def __init__(
        self,
        tree: WorkTree,
        repository: Repository,
        settings: Settings,
        options: ProofOptions | None = None,
        *,
        isolated: bool = True,
        emit: Emit = ignore_event,
    ) -> None:
        self.tree, self.repository, self.settings = tree, repository, settings
        self.options = options or ProofOptions()
        self._isolated, self._emit = isolated, emit
        self._lock = asyncio.Lock()
        self._stack = ExitStack()
        self._survey: Survey | None = None
        self._stage: Stage | None = None
        self._shells: dict[Path, Sandbox] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._stack.close)

    async def check_ready(self) -> None:
        """Raise at once if there is no sandbox, or no toolchain for any of the tests."""
        if self._isolated:
            detect_isolation()
        missing = []
        for suite in (suites := (await self._surveyed()).suites()):
            try:
                suite.check()
            except PatchloopError as error:
                missing.append(error)
        if missing and len(missing) == len(suites):
            raise missing[0]

    async def test_hint(self) -> str:
        """How to run the tests in the sandbox of `sandbox_for`."""
        suites = (await self._surveyed()).suites()
        listed = " and ".join(f"`{suite.shown()}`" for suite in suites)
        return f"Run the tests with {listed}. Their dependencies are installed." if listed else ""

    async def sandbox_for(self, tree: WorkTree) -> Sandbox:
        """For the model's shell. It has copies of all that it can write."""
        async with self._lock:
            if tree.root not in self._shells:
                slot = (await self._ready()).base
                await _copy_outputs(slot, tree)
                build = slot.folder / f"shell-{len(self._shells)}"
                await asyncio.to_thread(snapshot.remove_path, build)
                await asyncio.to_thread(snapshot.copy_directory, slot.build.backup_directory, build)
                self._stack.callback(snapshot.remove_path, build)
                # cargo would take a file that was edited before that build for part of it.
                for name in (await run_git(tree.root, "ls-files", "-z", "-m")).split("\0")[:-1]:
                    with suppress(OSError):
                        os.utime(tree.root / name, follow_symlinks=False)
                place = replace(slot.place, root=tree.root, build=build)
                self._shells[tree.root] = slot.sandbox(place, slot.ready)
            return self._shells[tree.root]

    async def prove(self, patch: bytes, *, quick: bool = False, mutate: bool = False) -> Proof:
        """With `quick`, a patch that is certainly broken is rejected at the first failure."""
        change = await read_change(self.tree, patch)
        options = replace(self.options, mutate=mutate or self.options.mutate)
        scope = Scope(base=self.tree.base, head="patch", files=tuple(sorted(change.new)))
        if not change.new:
            reason = "The patch is empty: no file was changed."
            return Proof(
                verdict="unproven", reason=reason, change_type=options.change_type, scope=scope
            )
        if self._isolated:
            detect_isolation()
        async with self._lock:
            return replace(await self._prove(change, options, is_quick=quick), scope=scope)

    async def lint(self, patch: bytes) -> Lint:
        """The findings that `patch` brought."""
        change = await read_change(self.tree, patch)
        given = (await self._surveyed()).skill.lint_commands
        results = []
        async with self._lock:
            if change.new:
                stage = await self._ready(change)
                owners = {
                    (type(suite), suite.folder): suite for suite in reversed(stage.base.ready)
                }
                for suite in [Suite(command="lint")] if given else owners.values():
                    with suppress(SetupBroken):  # the proof says so
                        results.append(await lint(change, suite, given, stage))
        return Lint(
            findings=tuple(finding for result in results for finding in result.findings),
            commands=tuple(command for result in results for command in result.commands),
        )

    async def _prove(self, change: Change, options: ProofOptions, *, is_quick: bool) -> Proof:
        started = time.monotonic()
        survey, stage = await self._surveyed(), await self._ready(change)
        setup_seconds, slot = round(time.monotonic() - started, 3), stage.base
        for suite, error in slot.failures.items():
            if any(map(suite.owns, change.new)) or slot.failures.keys() >= set(
                survey.suites(change)
            ):
                raise error
        patch = await asyncio.to_thread(_analyze_change, change, survey, slot)
        suites = [
            _describe_suite(s, patch, slot) for s in survey.suites(change) if s not in slot.failures
        ]
        suites += (
            replace(_describe_suite(s, patch, slot), is_watched_only=True)
            for s in survey.watched(patch.change)
        )
        cache = BaseCache(
            slot.baselines, {each.suite: each.scope for each in suites}, network=options.network
        )
        suites = [replace(each, has_cached_base=cache.has_report(each.suite)) for each in suites]
        project = Project(patch.base, patch.change, slot.ready, survey.skill.test_command)
        checks = await asyncio.to_thread(find_checks, project)
        initial = Evidence(
            patch, options, tuple(suites), str(slot.probe_directory), is_quick, checks
        )
        proof = create_proof(
            *await collect_evidence(initial, Executor(stage, patch.change, cache).execute_run)
        )
        not_set_up = tuple(
            NotRun(name=str(suite), reason=str(error)) for suite, error in slot.failures.items()
        )
        return replace(
            proof,
            not_run=(*not_set_up, *proof.not_run),
            timings=replace(proof.timings, setup=setup_seconds),
        )

    async def _surveyed(self) -> Survey:
        if not self._survey:
            self._survey = await Survey.take(
                self.tree, self.repository, self.settings, self.options
            )
        return self._survey

    async def _ready(self, change: Change | None = None) -> Stage:
        """With the base set up, and nothing left of earlier patches."""
        survey = await self._surveyed()
        if not self._stage:
            recipe = Recipe(
                self.settings,
                self._isolated,
                self.options.network,
                survey.skill.setup_command,
                self.repository.location,
                self._emit,
            )
            cache = self.settings.caches.resolve() / "proof" / self.repository.cache_key
            self._stage = Stage(Slot.claim(cache, recipe, self._stack), self.tree, self._stack)
        suites = survey.to_set_up(change)
        await self._stage.base.set_up(self.tree, suites, survey.setup_key(suites))
        await self._stage.reset()
        return self._stage


def _analyze_change(change: Change, survey: Survey, slot: Slot) -> PatchAnalysis:
    base = BaseFiles(slot.files.backup_directory, survey.blobs)
    listed = set().union(*slot.state.listed.values())
    skill = survey.skill
    return analyze_patch(
        assign_roles(change, base, listed, skill.source_paths, skill.test_paths), base
    )


def _describe_suite(suite: Suite, patch: PatchAnalysis, slot: Slot) -> SuiteEvidence:
    reached, scope = compute_reach(patch.change, suite, patch.base), EVERYTHING
    if reached != UNBOUNDED:
        scope = suite.affected(replace(slot.place, root=slot.files.backup_directory), patch.change)
    return SuiteEvidence(
        suite, patch, scope, reached, frozenset(slot.state.listed.get(repr(suite), ()))
    )


async def _copy_outputs(slot: Slot, tree: WorkTree) -> None:
    """Give `tree` what set-up left in the checkout, unless that would become part of a patch."""
    for name in slot.state.submodules:  # git does not look inside those
        if (target := tree.root.resolve() / name).resolve() == target and not any(target.glob("*")):
            await asyncio.to_thread(
                snapshot.copy_directory, slot.files.backup_directory / name, target
            )
    for name in slot.state.outputs:
        source, target = slot.files.backup_directory / name, tree.root / name
        is_inside = target.parent.resolve().is_relative_to(tree.root.resolve())
        if target.exists() or target.is_symlink() or not is_inside or source.name == "__pycache__":
            continue
        if not any(map(source.match, CACHE_DIRECTORIES)):
            try:
                await run_git(slot.place.root, "check-ignore", "-q", "--", name)
            except GitError:
                continue
        if source.is_dir():
            await asyncio.to_thread(snapshot.copy_directory, source, target)
        elif source.is_file() and not source.is_symlink() and target.parent.is_dir():
            target.write_bytes(source.read_bytes())
            target.chmod(source.stat().st_mode)
