"""Whichever tests the collector selects, the verdict is consistent with four whole runs."""

import tempfile
import types
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from patchloop.proof import observations
from patchloop.proof.observations import EVERYTHING, Outcome, Report
from tests.support.in_process_proof import prove

INDEPENDENT_BODIES = [
    *(f"assert calc.{name} {test}" for name in "ab" for test in ("== 0", "== 1", ">= 0")),
    "raise StopIteration",  # a skip
]
STATEFUL_BODIES = [
    "calc.ready.add(1)",
    "assert calc.ready or calc.a == 0",
    "assert calc.ready and calc.b < 1",
]
BLOCKING = {"broken", "tampered"}


def generate_patches(bodies):
    """For the old and the new side: the source, and the body of each test or `None`."""
    body = st.sampled_from([None, *bodies])
    test = body.map(lambda both: (both, both)) | st.tuples(body, body)
    source = st.tuples(st.integers(0, 1), st.integers(0, 1))
    return st.tuples(st.tuples(source, source), st.lists(test, min_size=1, max_size=4))


def create_files(source, bodies):
    tests = "".join(f"def test_{n}(): {body}\n" for n, body in enumerate(bodies) if body)
    calc = "a, b, ready = {}, {}, set()\n".format(*source)
    return {"calc.py": calc, "test_calc.py": f"import calc\n{tests}"}


def run_files(files, selection=EVERYTHING, run_index=0):
    calc, functions, report = types.ModuleType("calc"), {}, Report()
    exec(files["calc.py"], vars(calc))
    exec(files["test_calc.py"].replace("import calc", ""), functions)
    functions["calc"] = calc
    for name in (name for name in list(functions) if name.startswith("test_")):
        report.listed.add(test := observations.Test(f"test_calc.py::{name}", "test_calc.py", name))
        if test in selection:
            state, status = set(calc.ready), "passed"
            try:
                functions[name]()
            except (AssertionError, StopIteration) as error:
                status = "failed" if isinstance(error, AssertionError) else "skipped"
            report.add(test, Outcome(status))
            report.left_state |= calc.ready != state and test in (selection.watched or ())
    return report


def list_allowed_verdicts(sources, tests):
    base, old_forms, new_forms, patched = (
        {t.name: o.status for t, o in run_files(create_files(source, bodies)).outcomes.items()}
        for bodies in zip(*tests, strict=True)
        for source in sources
    )
    if any(patched[name] == "failed" != base.get(name) for name in patched):
        return {"broken"}
    executed = [name for name in base if base[name] != "skipped"]
    lost = [name for name in executed if patched.get(name, "skipped") == "skipped"]
    outdated = [n for n in executed if old_forms[n] == "failed" != patched.get(n)]
    is_edited = any(old and old != new for old, new in tests)
    # An assertion that another test now holds has moved, whatever became of its old test.
    may_move = any(old != new and old in [body for _, body in tests] for old, new in tests if old)
    is_hidden = any(name in lost or new_forms[name] != "failed" for name in outdated)
    if (is_hidden or any(name in patched for name in lost)) and not may_move:
        return BLOCKING
    has_proof = any(patched[n] == "passed" and new_forms[n] == "failed" for n in patched)
    is_same_source = sources[0] == sources[1]
    has_executed_test = any(status != "skipped" for status in patched.values())
    is_preserved = is_same_source and (has_executed_test or all(old == new for old, new in tests))
    allowed = {"proven" if has_proof else "preserved" if is_preserved else "unproven"}
    # Whether an edited test keeps its assertion depends on its text.
    return allowed | {"tampered", "unproven"} if is_edited else allowed


def list_verdicts(sources, tests):
    """Prove the patch with no cached run of the base, and then with one."""
    old, new = map(create_files, sources, zip(*tests, strict=True), strict=True)
    with tempfile.TemporaryDirectory() as name:
        return [
            prove(old, new, runner=run_files, cache_directory=Path(name)).verdict for _ in range(2)
        ]


FEW_EXAMPLES = settings(max_examples=60, suppress_health_check=list(HealthCheck))


@FEW_EXAMPLES
@given(generate_patches(INDEPENDENT_BODIES))
def test_independent_tests_get_the_verdict_of_whole_runs(case):
    uncached, cached = list_verdicts(*case)
    assert uncached == cached in list_allowed_verdicts(*case)


@FEW_EXAMPLES
@given(generate_patches(INDEPENDENT_BODIES + 2 * STATEFUL_BODIES))
def test_shared_state_hides_no_regression(case):
    if list_allowed_verdicts(*case) <= BLOCKING:
        assert set(list_verdicts(*case)) <= BLOCKING
