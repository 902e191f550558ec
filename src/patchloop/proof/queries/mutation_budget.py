"""Run mutants until a time budget is spent."""

from collections.abc import Collection
from dataclasses import dataclass, field

from patchloop.languages.model import Mutant, ParsedFile
from patchloop.proof.evidence import RunRequest, SuiteEvidence, TestRun
from patchloop.proof.observations import Report, Selection, Test

MUTATION_SECONDS = 60.0  # for each of the two rules that mutate


@dataclass
class MutationBudget:
    """It adds up recorded durations, so the same evidence always ends it at the same mutant."""

    _seconds: dict[RunRequest, float] = field(default_factory=dict)

    @property
    def is_spent(self) -> bool:
        return sum(self._seconds.values()) > MUTATION_SECONDS

    def add_run(self, run: TestRun) -> None:
        self._seconds[run.request] = run.seconds

    def run_mutant(
        self,
        suite: SuiteEvidence,
        file: ParsedFile,
        mutant: Mutant,
        tests: Collection[Test],
        *,
        new_tests: bool,
        attempt: int = 1,
    ) -> Report:
        if not tests:
            return Report()
        side = suite.patch.change.create_side(
            new_tests=new_tests,
            new_source=True,
            source_edits={file: mutant.edits},
            purpose="with a mutant",
        )
        run = suite.get_run(side, Selection.of(tests), phase="mutation", attempt=attempt)
        self.add_run(run)
        return run.report
