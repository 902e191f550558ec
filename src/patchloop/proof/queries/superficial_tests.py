"""Find the tests that fail on the old source only in assertions about the form of the code."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from patchloop.languages.terms import Term
from patchloop.proof.evidence import SuiteEvidence
from patchloop.proof.observations import Test
from patchloop.proof.patch.analysis import PatchAnalysis
from patchloop.proof.patch.traces import Assertion, TestTrace
from patchloop.proof.queries.cross_runs import CrossRun
from patchloop.proof.queries.edited_tests import find_new_traces
from patchloop.proof.queries.instrumentation import create_side_without

_INTROSPECTION = re.compile(
    r"hasattr|callable|getsource(lines)?|signature|getfullargspec|__(doc|code|annotations|all)__"
    r"|dir|get(Declared)?(Method|Field)s?|MethodByName|FieldByName|isfunction|isclass"
)
_REFLECTION_SUPPORT = re.compile(
    r"len|str|list|set|getattr|getClass|(Type|Value)Of|IsValid|count|keys"
)


def list_superficial_tests(suite: SuiteEvidence, tests: Collection[Test]) -> list[Test]:
    superficial, mixed, disabled = [], [], []
    for test in tests:
        assertions = [a for trace in find_new_traces(suite, test) for a in trace.assertions]
        found = [a for a in assertions if _is_superficial(a, suite.patch)]
        if found and len(found) == len(assertions):
            superficial.append(test)
        elif found:
            mixed.append(test)
            disabled += found
    if mixed:
        reduced = CrossRun(suite, create_side_without(suite.patch.change, disabled), mixed)
        superficial += reduced.filter_tests(mixed, "passed")
    return superficial


def _is_superficial(assertion: Assertion, patch: PatchAnalysis) -> bool:
    """Whether it checks that a name exists, reads the source's text or calls its own mock."""
    condition = assertion.condition
    actual = condition.actual
    if _is_introspection(actual):
        return True
    if actual.kind == "call" and actual.name in _list_mocked_names(assertion.trace):
        return True
    strings = {
        PurePosixPath(text[1:]).name for text in actual.collect_literals() if text.startswith('"')
    }
    source_names = {PurePosixPath(each.file.path).name for each in patch.source.functions}
    if strings & source_names and any(
        re.match(r"(?i)read|open|include_str", n) for n in actual.collect_names()
    ):
        return True
    is_type_check = actual.kind == "operator" and actual.text == "typeof"
    subject = actual.children[0] if is_type_check else actual
    is_reference = subject.kind in ("name", "member") and not any(
        t.kind == "call" for t in subject.walk()
    )
    is_exact = condition.is_equality and not is_type_check
    # The value of a new constant is behaviour, but it says nothing about a changed function.
    is_evidence = is_exact and not patch.source.functions
    return is_reference and not is_evidence and subject.name in patch.source.added_words


def _is_introspection(actual: Term) -> bool:
    """Introspection of what the product returns or decorates does check its behaviour."""
    callees = {term.name for term in actual.walk() if term.kind == "call"}
    runs_product = any(
        not _REFLECTION_SUPPORT.fullmatch(name) and not _INTROSPECTION.fullmatch(name)
        for name in callees
    )
    has_local_code = any(term.kind in ("function", "container") for term in actual.walk())
    names = callees | {name for name in actual.collect_names() if name.startswith("__")}
    return any(map(_INTROSPECTION.fullmatch, names)) and not (runs_product or has_local_code)


def _list_mocked_names(trace: TestTrace) -> set[str]:
    mocks = (e for e in trace.effects if e.name in ("patch", "object", "setattr", "stub", "method"))
    strings = (argument.string for mock in mocks for argument in mock.arguments[:2])
    return {string.rpartition(".")[2] for string in strings if string}
