"""Build sides with probes, or with some assertions disabled."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from patchloop.languages.model import Edit, Function, ParsedFile, Probe
from patchloop.languages.nodes import delete_list_item
from patchloop.proof.evidence import Evidence
from patchloop.proof.patch.change import Change, FileEdits, Side
from patchloop.proof.patch.source_changes import ChangedFunction
from patchloop.proof.patch.traces import Assertion, Site


@dataclass
class ProbeSet:
    """Numbers the probes of one side, and collects their edits."""

    directory: str
    _edits: dict[ParsedFile, list[Edit]] = field(default_factory=lambda: defaultdict(list))
    _probes: dict[ParsedFile, list[Probe]] = field(default_factory=lambda: defaultdict(list))
    _count: int = 0

    def add_function(self, file: ParsedFile, function: Function) -> int | None:
        """Return the probe's identifier, or `None` if the code cannot hold a probe."""
        probe = Probe(self.directory, self._count, is_counter=False)
        return self._add(file, probe, file.language.probe_function(function, probe))

    def add_statement(self, site: Site, *, is_counter: bool) -> int | None:
        probe = Probe(self.directory, self._count, is_counter)
        return self._add(site.file, probe, site.file.language.probe_statement(site.node, probe))

    def _add(self, file: ParsedFile, probe: Probe, edits: list[Edit]) -> int | None:
        if not edits:
            return None
        self._edits[file] += edits
        self._probes[file].append(probe)
        self._count += 1
        return probe.identifier

    def list_edits(self) -> FileEdits:
        return {
            file: [*file.language.declare_probes(file, self._probes[file]), *edits]
            for file, edits in self._edits.items()
        }


@dataclass(frozen=True)
class CoverageProbes:
    side: Side
    functions: dict[ChangedFunction, int]  # omits those that cannot hold a probe
    lines: dict[int, tuple[ChangedFunction, int]]  # by identifier


def create_coverage_probes(evidence: Evidence, *, with_lines: bool = True) -> CoverageProbes:
    functions = evidence.patch.source.functions
    return _create_coverage_probes(
        evidence.patch.change, functions, evidence.probe_directory, with_lines
    )


@functools.lru_cache(maxsize=2)
def _create_coverage_probes(
    change: Change, functions: tuple[ChangedFunction, ...], directory: str, with_lines: bool
) -> CoverageProbes:
    probes, function_ids, line_ids = ProbeSet(directory), {}, {}
    for changed in functions:
        if (identifier := probes.add_function(changed.file, changed.function)) is None:
            continue
        function_ids[changed] = identifier
        for node in changed.file.language.list_statements(changed.function) if with_lines else ():
            site = Site(changed.file, node)
            if (
                site.line in changed.lines
                and (identifier := probes.add_statement(site, is_counter=False)) is not None
            ):
                line_ids[identifier] = changed, site.line
    side = change.create_side(
        new_tests=True, new_source=True, source_edits=probes.list_edits(), purpose="with probes"
    )
    return CoverageProbes(side, function_ids, line_ids)


def create_side_without(
    change: Change, disabled: Iterable[Assertion], *, new_tests: bool = True
) -> Side:
    """Create one version of the tests on the other source, with `disabled` removed."""
    excluded = dict.fromkeys(disabled)
    traces = {assertion.trace for assertion in excluded}
    kept = (a for trace in traces for a in trace.assertions if a not in excluded)
    untouchable = {site for assertion in kept for site in (assertion.row, assertion.call)}
    edits: dict[ParsedFile, list[Edit]] = defaultdict(list)
    for assertion in excluded:
        if (row := assertion.row) and row not in untouchable:
            edits[row.file].append(delete_list_item(row.node))
            untouchable.add(row)
        elif (call := assertion.call) not in untouchable and not assertion.is_implicit:
            edits[call.file] += call.file.language.disable_statement(call.node)
            untouchable.add(call)
    return change.create_side(
        new_tests=new_tests,
        new_source=not new_tests,
        test_edits=edits,
        purpose="with assertions disabled" if edits else "",
    )
