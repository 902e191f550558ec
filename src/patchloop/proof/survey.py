"""What a base commit says about how to set it up and test it."""

import asyncio
import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from patchloop.errors import PatchloopError
from patchloop.languages.kinds import is_dependency_manifest
from patchloop.proof import toolchains
from patchloop.proof.options import ProofOptions
from patchloop.proof.patch.change import Change, read_blobs
from patchloop.proof.toolchains.node_packages import RUNNER_CONFIG
from patchloop.proof.toolchains.suite import Layout, Suite
from patchloop.settings import Settings
from patchloop.skills import Skill, load_skill
from patchloop.text import decode_text
from patchloop.workspace.git import run_git
from patchloop.workspace.repository import Repository
from patchloop.workspace.tree import WorkTree


@dataclass(frozen=True)
class Survey:
    skill: Skill  # with the user's own commands in it
    blobs: Mapping[str, str]  # the id of each file
    submodules: Mapping[str, bool]  # whether the user has checked each one out
    layout: Layout

    @classmethod
    async def take(
        cls, tree: WorkTree, repository: Repository, settings: Settings, given: ProofOptions
    ) -> Survey:
        skill, listing = await asyncio.gather(
            load_skill(repository, tree, settings),
            run_git(tree.root, "ls-tree", "-r", "-z", tree.base),
        )
        skill = replace(
            skill,
            setup_command=given.setup_command or skill.setup_command,
            test_command=given.test_command or skill.test_command,
            junit=given.junit or (None if given.test_command else skill.junit),
        )
        if skill.junit and not skill.test_command:
            raise PatchloopError("--junit needs the --test-command that writes that file.")
        rows = [row.split("\t", 1) for row in listing.split("\0") if row]
        submodules = {
            path: repository.is_local and Path(repository.location, path, ".git").exists()
            for info, path in rows
            if " commit " in info
        }
        blobs = {path: info.split()[2] for info, path in rows}
        manifest_blobs = {path: blob for path, blob in blobs.items() if _is_manifest(path)}
        texts = await read_blobs(tree, set(manifest_blobs.values()))
        manifests = {
            path: decode_text(texts.get(blob, b"")) for path, blob in manifest_blobs.items()
        }
        return cls(skill, blobs, submodules, Layout(list(blobs), manifests))

    def suites(self, change: Change | None = None) -> list[Suite]:
        """The suites to run. A patch can bring new ones, and take none away."""
        detected = self._detected(change)
        if command := self.skill.test_command:
            return [toolchains.for_command(command, self.skill.junit, detected)]
        return detected or toolchains.from_makefile(self.layout)

    def to_set_up(self, change: Change | None = None) -> list[Suite]:
        suites = self.suites(change)
        if self.skill.test_command:
            return [*toolchains.needed_for(suites[0], self._detected(change)), *suites]
        return suites

    def watched(self, change: Change) -> list[Suite]:
        """We call the runners ourselves, but a narrowed `make test` loses tests all the same."""
        suites = self.suites(change)
        if "Makefile" not in change.test_paths or any(suite.command for suite in suites):
            return []
        return toolchains.from_makefile(self.layout, suites)

    def setup_key(self, suites: Sequence[Suite]) -> str:
        """Equal for bases whose set-up is the same."""
        inputs = [item for item in self.blobs.items() if feeds_setup(item[0], suites)]
        modules = [
            (path, self.blobs[path], is_at_hand) for path, is_at_hand in self.submodules.items()
        ]
        key = inputs, modules, self.skill.setup_command, sys.prefix, sys.version
        return hashlib.sha256(repr(key).encode()).hexdigest()

    def _detected(self, change: Change | None) -> list[Suite]:
        new = {path: file for path, file in change.new.items() if file} if change else {}
        if new.keys() <= self.blobs.keys():
            return toolchains.detect(self.layout)
        texts = {path: decode_text(file.data) for path, file in new.items() if _is_manifest(path)}
        patched = Layout([*self.layout.paths, *new], {**texts, **self.layout.manifests})
        return toolchains.detect(self.layout, patched)


def feeds_setup(path: str, suites: Sequence[Suite]) -> bool:
    return is_dependency_manifest(path) or any(suite.is_built_in(path) for suite in suites)


def _is_manifest(path: str) -> bool:
    is_lock = "lock" in PurePosixPath(path).name
    is_config = path == "Makefile" or bool(RUNNER_CONFIG.search(path))
    return is_config or (is_dependency_manifest(path) and not is_lock)
