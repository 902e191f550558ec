"""Search for a fix that passes independently generated tests.

A small model's test is as likely to be wrong as its fix, so neither is trusted on its own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, cycle

from patchloop.loop.artifacts import SaveArtifact
from patchloop.loop.coders.small_model.definitions import is_equivalent_code
from patchloop.loop.coders.small_model.editor import TreeEditor
from patchloop.loop.coders.small_model.generator import CodeGenerator
from patchloop.loop.coders.small_model.prompt_files import FileContents
from patchloop.loop.coders.small_model.suspects import (
    SuspectFunction,
    cycle_suspects,
    find_changed_function,
)
from patchloop.loop.proving import (
    JournaledProver,
    is_broken,
    is_proven_or_exempt,
    is_regression_free,
)
from patchloop.proof.results import Proof

_MAX_ATTEMPTS_PER_ROUND = 8
_MAX_CONFIRMATIONS = 4  # extra attempts, per function, to confirm a fix that passes a test
_MAX_TESTS = 8
_REQUIRED_AGREEMENT = 2  # the search ends with this many passed tests and passing fixes
# Whether each successive test targets the changed function. A test of the whole issue often
# expects a wrong detail; a test of one function rarely does.
_TARGETED_TEST_SCHEDULE = (False, True, False, True, True)


@dataclass
class CandidateFix:
    """A source change that breaks no existing test."""

    files: FileContents
    summary: str = ""
    changed_function: SuspectFunction | None = None
    changed_char_count: int = 0
    generation_count: int = 1  # how many replies contained this fix
    passed_tests: list[FileContents] = field(default_factory=list)

    @property
    def rank(self) -> tuple[int, int, int]:
        """A sort key that is higher for a better fix."""
        return len(self.passed_tests), self.generation_count, -self.changed_char_count

    @property
    def is_confirmed(self) -> bool:
        """One passed test is not enough: a wrong test and a wrong fix can agree by chance."""
        return bool(self.passed_tests) and len(self.passed_tests) + self.generation_count > 2

    @property
    def patch_files(self) -> FileContents:
        """The fix, plus one test if it is confirmed. Without a test, the patch is unproven."""
        return self.files | (self.passed_tests[0] if self.is_confirmed else {})


class FixSearch:
    """Keeps its fixes, tests and proofs from one round to the next."""

    def __init__(
        self,
        *,
        generator: CodeGenerator,
        editor: TreeEditor,
        prover: JournaledProver,
        sources: FileContents,
        suspects: Sequence[SuspectFunction],
        needs_test: bool,
        save_artifact: SaveArtifact,
    ) -> None:
        self._generator = generator
        self._editor = editor
        self._prover = prover
        self._sources = sources
        self._suspects = cycle_suspects(suspects)
        self._needs_test = needs_test
        self._save_artifact = save_artifact
        self._fixes: list[CandidateFix] = []
        self._best_fix = CandidateFix({})
        self._tests: list[FileContents] = []  # each fails on the old source; duplicates count
        self._proof_cache: dict[frozenset[tuple[str, str]], Proof | None] = {}
        self._confirmation_counts: Counter[SuspectFunction | None] = Counter()
        self._targeted_test_flags = cycle(_TARGETED_TEST_SCHEDULE)

    async def run_round(self, problem_message: str | None) -> str:
        """Leave the best fix so far in the tree, and return its summary."""
        # If the best fix lacks only a test, the problem says nothing about the fix itself.
        feedback = problem_message if self._best_fix.is_confirmed or not self._needs_test else None
        if feedback:  # lint or the reviewer rejected the fix, so the same fix would fail again
            self._fixes.clear()
            self._confirmation_counts.clear()
        try:
            await self._search_fixes(feedback)
        finally:  # otherwise an exceeded budget would leave the last attempt in the tree
            await self._editor.reset_to_files(self._best_fix.patch_files)
        return self._best_fix.summary

    async def _search_fixes(self, feedback: str | None) -> None:
        for attempt_index in count():
            best = self._best_fix
            function = best.changed_function
            if best.passed_tests and self._confirmation_counts[function] < _MAX_CONFIRMATIONS:
                self._confirmation_counts[function] += 1
                if len(best.passed_tests) < _REQUIRED_AGREEMENT:
                    await self._add_test()
                if self._passing_fix_count < _REQUIRED_AGREEMENT:
                    await self._add_fix(function, feedback)
            elif attempt_index >= _MAX_ATTEMPTS_PER_ROUND or (
                best.is_confirmed and best in self._fixes
            ):
                return
            else:
                if self._needs_test and (attempt_index % 2 == 0 or best.generation_count > 1):
                    await self._add_test()
                await self._add_fix(next(self._suspects), feedback)
            if await self._update_best_fix() and self._has_enough_evidence:
                return

    @property
    def _passing_fix_count(self) -> int:
        """How many replies contained a fix that passes a test."""
        return sum(fix.generation_count for fix in self._fixes if fix.passed_tests)

    @property
    def _has_enough_evidence(self) -> bool:
        agreement = min(len(self._best_fix.passed_tests), self._passing_fix_count)
        return not self._needs_test or agreement >= _REQUIRED_AGREEMENT

    async def _update_best_fix(self) -> bool:
        """Run every test against every fix. Return whether a best fix was selected and saved."""
        for fix in self._fixes:
            fix.passed_tests = [
                test
                for test in self._tests
                if is_proven_or_exempt(await self._prove_files(fix.files | test))
            ]
        best = max(self._fixes, key=lambda fix: fix.rank, default=None)
        if best is None or (self._best_fix.is_confirmed and not best.passed_tests):
            return False
        self._best_fix = best
        self._save_artifact("proposed.patch", await self._editor.reset_to_files(best.patch_files))
        return True

    async def _add_fix(self, suspect: SuspectFunction | None, feedback: str | None) -> None:
        files, summary = await self._generator.generate_fix(suspect, feedback)
        for fix in self._fixes:
            if _are_equivalent_files(fix.files, files):
                fix.generation_count += 1
                return
        proof = await self._prove_files(files)
        if not is_regression_free(proof):
            return
        function = find_changed_function(self._sources, files)
        char_count = _count_changed_chars(self._sources, files)
        self._fixes.append(CandidateFix(files, summary, function, char_count))
        if is_proven_or_exempt(proof):  # no new test is needed, so empty ones stand in
            self._tests = [{} for _ in range(_REQUIRED_AGREEMENT)]

    async def _add_test(self) -> None:
        """Keep the shortest version of a new test that fails on the old source."""
        target = self._best_fix.changed_function if next(self._targeted_test_flags) else None
        for test in await self._generator.generate_test(target):
            if is_broken(await self._prove_files(test)):
                self._tests.append(test)
                break
        if len(self._tests) > _MAX_TESTS:  # preferably drop one that the best fix fails
            self._tests.remove(min(self._tests, key=self._best_fix.passed_tests.count))

    async def _prove_files(self, files: FileContents) -> Proof | None:
        """Return None if `files` changes nothing or a write is refused."""
        key = frozenset(files.items())
        if key not in self._proof_cache:
            patch = await self._editor.reset_to_files(files)
            has_changes = patch != self._editor.start_patch
            proof = await self._prover.prove_patch(patch, quick=True) if has_changes else None
            self._proof_cache[key] = proof
        return self._proof_cache[key]


def _are_equivalent_files(files: FileContents, other_files: FileContents) -> bool:
    return files.keys() == other_files.keys() and all(
        is_equivalent_code(text, other_files[path]) for path, text in files.items()
    )


def _count_changed_chars(sources: FileContents, changed_files: FileContents) -> int:
    """Return the total length of the added and removed lines."""
    old_lines = {line for path in changed_files for line in sources[path].split("\n")}
    new_lines = {line for text in changed_files.values() for line in text.split("\n")}
    return sum(len(line.strip()) for line in old_lines ^ new_lines)
