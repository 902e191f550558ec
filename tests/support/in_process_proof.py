"""Prove a patch with the real rules, collector and executor, but with no subprocess."""

import asyncio
import tempfile
from collections import Counter
from pathlib import Path

from patchloop.proof.base_cache import BaseCache
from patchloop.proof.collector import collect_evidence
from patchloop.proof.evidence import Evidence, SuiteEvidence
from patchloop.proof.executor import Executor
from patchloop.proof.observations import EVERYTHING, NOTHING
from patchloop.proof.options import ProofOptions
from patchloop.proof.patch.analysis import analyze_patch
from patchloop.proof.patch.change import BASE, Change, File
from patchloop.proof.patch.file_roles import assign_roles
from patchloop.proof.reach import compute_reach
from patchloop.proof.results import CommandRun
from patchloop.proof.toolchains.python import Python
from patchloop.proof.verdict import create_proof
from patchloop.workspace.snapshot import remove_path
from tests.support.mini_pytest import run_tests
from tests.support.repos import write_files


def substitute(*pairs):
    """Return an edit that replaces each text at an even index of `pairs` by the one after it."""

    def edit_text(text):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in text, f"{old!r} is not in {text!r}"
            text = text.replace(old, new)
        return text

    return edit_text


def append(suffix):
    return lambda text: text + suffix


def apply_layers(files, *layers):
    """A layer maps a path to its text, to an edit of its text, or to `None` for a deletion."""
    files = dict(files)
    for layer in layers:
        files |= {path: new(files[path]) if callable(new) else new for path, new in layer.items()}
    return {path: text for path, text in files.items() if text is not None}


def list_kinds(violations):
    return sorted({violation.kind for violation in violations})


class MiniRunner:
    """Runs `mini_pytest` on one version of a project after another, in `root`."""

    def __init__(self, root):
        self._root, self._files = root, {}

    def __call__(self, files, selection, run_index):
        write_files(self._root, {p: t for p, t in files.items() if self._files.get(p) != t})
        write_files(self._root, dict.fromkeys(self._files.keys() - files.keys()))
        self._files, entries = files, set(self._root.iterdir())
        report = run_tests(self._root, files, selection, run_index)
        for created in set(self._root.iterdir()) - entries:
            remove_path(created)
        return report


class InProcessExecutor(Executor):
    def __init__(self, base, change, cache, directory, runner):
        super().__init__(None, change, cache)
        self._base, self._runner = base, runner
        self._run_counts = Counter()
        self.probe_directory = directory / "probes"
        self.probe_directory.mkdir()

    async def _run_once(self, request, commands):
        is_base = request.side == BASE
        self._run_counts[is_base] += 1
        assert self._run_counts.total() < 200, "The collector does not terminate."
        files = apply_layers(self._base, {p: f and f.data.decode() for p, f in request.side.files})
        report = self._runner(files, request.selection, self._run_counts[is_base])
        for file in self.probe_directory.iterdir():
            report.probe_counts[int(file.name)] = file.stat().st_size
            file.unlink()
        commands.append(
            CommandRun(
                command="pytest",
                side=request.side.label,
                exit_code=int(bool(report.list_tests("failed") or report.unbuilt)),
                passed=True,
                output="",
                duration_seconds=0,
            )
        )
        return report


def analyze_layers(base, layers, listed=()):
    old, new = (
        {path: text.encode() for path, text in files.items()}
        for files in (base, apply_layers(base, *layers))
    )
    paths = sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    change = Change(*({p: File(v[p]) if p in v else None for p in paths} for v in (old, new)))
    return analyze_patch(assign_roles(change, old, listed), old)


def prove(base, *layers, suite=None, runner=None, cache_directory=None, is_quick=False, **options):
    """Prove the patch that `layers` make to `base`. `runner` can replace `MiniRunner`."""
    with tempfile.TemporaryDirectory() as name:
        suite, directory = suite or Python(), Path(name)
        runner = runner or MiniRunner(directory / "project")
        listed = frozenset(runner(base, NOTHING, 0).listed)
        patch = analyze_layers(base, layers, listed)
        cache = BaseCache(cache_directory or directory, {suite: EVERYTHING}, network=False)
        executor = InProcessExecutor(base, patch.change, cache, directory, runner)
        reached = compute_reach(patch.change, suite, patch.base)
        suites = (
            SuiteEvidence(suite, patch, EVERYTHING, reached, listed, cache.has_report(suite)),
        )
        evidence = Evidence(
            patch, ProofOptions(**options), suites, str(executor.probe_directory), is_quick
        )
        return create_proof(*asyncio.run(collect_evidence(evidence, executor.execute_run)))
