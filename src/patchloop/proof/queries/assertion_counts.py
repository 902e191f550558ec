"""Count the executions of assertions, with a probe before each of their statements."""

from collections import Counter
from collections.abc import Iterable

from patchloop.proof.evidence import SuiteEvidence
from patchloop.proof.observations import Selection, Test
from patchloop.proof.patch.traces import Assertion, Site
from patchloop.proof.queries.instrumentation import ProbeSet


class AssertionCounter:
    def __init__(
        self,
        suite: SuiteEvidence,
        probe_directory: str,
        assertions: Iterable[Assertion],
        tests: list[Test],
        *,
        new_tests: bool,
        new_source: bool,
    ) -> None:
        probes = ProbeSet(probe_directory)
        sites = dict.fromkeys(assertion.site for assertion in assertions)
        self._identifiers = {site: probes.add_statement(site, is_counter=True) for site in sites}
        self._suite, self._tests, self._selection = suite, tests, Selection.of(tests)
        self._side = suite.patch.change.create_side(
            new_tests=new_tests,
            new_source=new_source,
            test_edits=probes.list_edits(),
            purpose="with probes",
        )
        self._counts: dict[int, Counter[int] | None] = {}  # by attempt

    def count_executions(self, assertions: Iterable[Assertion], attempt: int) -> int | None:
        """Return `None` if a statement cannot hold a probe, or if the run is incomplete."""
        # A statement such as `assert a == 1 and b == 2` counts once for each of its conditions.
        weights = Counter[Site]()
        executions = Counter((a.site, a.trace, a.call, a.row, a.state) for a in set(assertions))
        for key, count in executions.items():
            weights[key[0]] = max(count, weights[key[0]])
        probes = [
            (i, n) for site, n in weights.items() if (i := self._identifiers[site]) is not None
        ]
        if len(probes) < len(weights) or not self._tests:
            return None
        if attempt not in self._counts:
            self._counts[attempt] = self._get_probe_counts(attempt)
        counts = self._counts[attempt]
        return None if counts is None else sum(counts[i] * weight for i, weight in probes)

    def _get_probe_counts(self, attempt: int) -> Counter[int] | None:
        report = self._suite.get_report(self._side, self._selection, attempt=attempt)
        is_unbuilt = any(report.get_outcome(test).status == "unbuilt" for test in self._tests)
        return None if report.timed_out or is_unbuilt else report.probe_counts
