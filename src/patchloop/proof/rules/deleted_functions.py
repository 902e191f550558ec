"""A deleted function that other code still calls, or whose calls now reach a base class."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from patchloop.languages.registry import find_language
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.analysis import PatchAnalysis
from patchloop.proof.patch.source_changes import ChangedFunction
from patchloop.proof.queries.instrumentation import ProbeSet
from patchloop.proof.violations import Violation


def evaluate_evidence(evidence: Evidence) -> Findings:
    return Findings(
        violations=(
            *_list_dangling_references(evidence.patch),
            *_list_uncovered_overrides(evidence),
        )
    )


def _iterate_source(patch: PatchAnalysis, function: ChangedFunction) -> Iterator[tuple[str, bytes]]:
    """Yield the patched product's files in the language of `function`."""
    for path in sorted({*patch.base, *patch.change.new}):
        if (
            find_language(path) == function.file.language
            and patch.change.get_role(path) == "source"
        ):
            if file := patch.change.new.get(path):
                yield path, file.data
            elif path not in patch.change.new:
                yield path, patch.base[path]


def _list_dangling_references(patch: PatchAnalysis) -> Iterator[Violation]:
    """A compiler finds these itself, but Python and JavaScript fail only when the code runs."""
    for deleted in patch.source.deleted_functions:
        file, name = patch.change.new[deleted.file.path], deleted.function.qualified_name
        if deleted.file.language.shares_directory_scope or not name.isidentifier():
            continue
        if file and re.search(rf"\b{name}\b".encode(), file.data):
            continue  # the module can import or assign the name now
        module = re.escape(PurePosixPath(deleted.file.path).stem)
        reference = re.compile(
            rf"\b{module}\.{name}\(|^\s*from [\w.]*\b{module} import (\([^)]*|.*)\b{name}\b"
            rf"|\{{[^}}]*\b{name}\b[^}}]*\}} from ['\"][^'\"]*/{module}[.'\"]".encode(),
            re.MULTILINE,
        )
        for path, source in _iterate_source(patch, deleted):
            if name.encode() in source and (match := reference.search(source)):
                line = source.count(b"\n", 0, match.end()) + 1
                yield Violation(kind="dangling_reference", subject=name, file=path, line=line)


def _list_uncovered_overrides(evidence: Evidence) -> Iterator[Violation]:
    patch, probes = evidence.patch, ProbeSet(evidence.probe_directory)
    overrides = [each for each in patch.source.deleted_functions if _is_override(patch, each)]
    unexecuted = {each: probes.add_function(each.file, each.function) for each in overrides}
    for new_tests in (True, False):  # the new tests may not build on the old source
        for suite in evidence.main_suites:
            if unexecuted and suite.scope:
                side = patch.change.create_side(
                    new_tests=new_tests,
                    new_source=False,
                    source_edits=probes.list_edits(),
                    purpose="with probes",
                )
                counts = suite.get_report(side, suite.scope, attempt=1).probe_counts
                unexecuted = {
                    each: i for each, i in unexecuted.items() if i is None or not counts[i]
                }
    return (
        Violation(
            kind="uncovered_override",
            subject=each.function.qualified_name,
            file=each.file.path,
            line=each.function.lines[0],
        )
        for each in unexecuted
    )


def _is_override(patch: PatchAnalysis, method: ChangedFunction) -> bool:
    """Whether its class remains and has a base class, and the source still defines its name."""
    owner, name = map(re.escape, f".{method.function.qualified_name}".split(".")[-2:])
    subclass = rf"class {owner}\b(\(\w|[^{{:\n]* extends )".encode()
    file = patch.change.new[method.file.path]
    if not (owner and file and re.search(subclass, file.data)):
        return False
    definition = re.compile(rf"def {name}\(|(?<![.\w]){name}\([^;\n]*\{{".encode())
    return any(definition.search(source) for _, source in _iterate_source(patch, method))
