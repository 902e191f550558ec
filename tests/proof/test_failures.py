"""Failures, flakiness, test order, crashes and timeouts."""

import pytest

from tests.support.calc import ADD, DOUBLE, FIX, FIX_WITH_REGRESSION, NEW_TESTS, SOURCE, TESTS
from tests.support.in_process_proof import append, list_kinds, prove, substitute
from tests.support.repos import ADD_TEST, CALC


def test_regression_is_broken():
    proof = prove(CALC, FIX_WITH_REGRESSION)
    assert (proof.verdict, proof.pass_to_fail) == ("broken", (DOUBLE,))
    assert list_kinds(proof.violations) == ["regression"]


def test_failing_new_test_is_broken():
    proof = prove(CALC, {NEW_TESTS: ADD_TEST})
    assert proof.verdict == "broken"
    assert proof.reason == f"{ADD} is new and fails with the patch applied."


def test_quick_proof_stops_at_a_failing_new_test():
    proof = prove(CALC, {NEW_TESTS: ADD_TEST}, is_quick=True)
    assert (proof.verdict, proof.tests_run, len(proof.commands)) == ("broken", 1, 1)


def test_source_that_does_not_load_is_broken():
    proof = prove(CALC, {SOURCE: "def add(:\n"})
    assert (proof.verdict, "SyntaxError" in proof.details) == ("broken", True)
    assert "without the patch" not in proof.reason


def test_edited_file_that_loads_on_neither_side_is_named():
    proof = prove({**CALC, TESTS: f"import missing\n{CALC[TESTS]}"}, {TESTS: "import missing\n"})
    assert (proof.verdict, list_kinds(proof.violations)) == (
        "broken",
        ["build_failure_on_both_sides"],
    )


@pytest.mark.parametrize("code", ["raise SystemExit", "def double(a): raise SystemExit"])
def test_early_exit_is_broken(code):
    assert prove(CALC, FIX, {SOURCE: append(code)}).verdict == "broken"


def test_old_crash_does_not_hide_a_later_regression():
    base = {**CALC, "tests/test_a.py": "def test_crash(): raise SystemExit\n"}
    assert prove(base, FIX).verdict == "proven"
    assert prove(base, FIX_WITH_REGRESSION).pass_to_fail == (DOUBLE,)


def test_old_failures_do_not_block_and_prove_when_fixed():
    failing = {"tests/test_old.py": "def test_old(): assert 0\n", "test_x.py": "import missing\n"}
    proof = prove({**CALC, **failing, NEW_TESTS: ADD_TEST}, FIX)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", (ADD,))
    assert proof.already_failing == ("test_x.py", "tests/test_old.py::test_old")
    assert [each.name for each in proof.not_run] == ["test_x.py"]


@pytest.mark.parametrize("remainder", [0, 1])
def test_old_flaky_test_neither_blocks_nor_proves(remainder):
    flaky = f"import pytest\ndef test_flaky(): assert pytest.run_index % 2 == {remainder}\n"
    base = {**CALC, "test_flaky.py": flaky}
    proof = prove(base, FIX)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", (ADD,))
    assert remainder or proof.flaky == ("test_flaky.py::test_flaky",)
    assert prove(base, {SOURCE: FIX[SOURCE]}).verdict == "unproven"


def test_new_flaky_test_is_broken():
    flaky = "import pytest\ndef test_add(): assert pytest.run_index % 2\n"
    proof = prove(CALC, FIX, {NEW_TESTS: flaky})
    assert (proof.verdict, proof.flaky, proof.fail_to_pass) == ("broken", (ADD,), ())


def test_order_dependent_test_is_not_flaky():
    first = "import calc\ndef test_first(): vars(calc).update(ready=True)\n"
    last = "import calc\ndef test_last(): assert calc.ready and calc.add(1, 2) == 3\n"
    proof = prove(
        {**CALC, "tests/test_a.py": first}, {SOURCE: FIX[SOURCE], "tests/test_z.py": last}
    )
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("tests/test_z.py::test_last",))


def test_regression_of_an_order_dependent_test_is_broken():
    first = "import calc\ndef test_first(): vars(calc).update(two=2)\n"
    last = "def test_last(): assert calc.double(getattr(calc, 'two', 0)) == 4\n"
    proof = prove({**CALC, TESTS: first + last}, FIX_WITH_REGRESSION)
    assert (proof.verdict, proof.pass_to_fail) == ("broken", (f"{TESTS}::test_last",))


@pytest.mark.parametrize("is_small", [False, True])
def test_regression_that_a_new_test_masks_is_broken(is_small, request):
    if is_small:
        request.getfixturevalue("small_suite")
    excused = CALC[TESTS].replace("== 4", "== 4 or __import__('os').path.exists('marker')")
    leak = {NEW_TESTS: append("    open('marker', 'w').close()\n")}
    proof = prove({**CALC, TESTS: excused}, FIX_WITH_REGRESSION, leak)
    assert (list_kinds(proof.violations), proof.pass_to_fail) == (["masked_regression"], (DOUBLE,))


def test_timeout_with_the_patch_is_broken():
    proof = prove(CALC, {"test_hang.py": "raise TimeoutError\n"})
    assert (proof.verdict, list_kinds(proof.violations)) == ("broken", ["timeout"])


HANGING = {
    **CALC,
    SOURCE: CALC[SOURCE].replace("return a - b", "raise TimeoutError"),
    NEW_TESTS: ADD_TEST,
}


@pytest.mark.parametrize("is_small", [False, True])
def test_fix_of_a_timeout_on_the_base_is_proven(is_small, request):
    if is_small:
        request.getfixturevalue("small_suite")
    proof = prove(HANGING, FIX)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", (ADD,))


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        {TESTS: substitute("    assert", "    double = lambda a: 4\n    assert")},
        {
            TESTS: substitute(
                "from calc import double", "import calc\ncalc.double = double = lambda a: 4"
            )
        },
        {"tests/conftest.py": "import calc\ncalc.double = lambda a: 4\n"},
        {"pyproject.toml": append('addopts = "-k add"\n')},
    ],
)
def test_timeout_on_the_base_hides_no_edit(edit, is_small, request):
    if is_small:
        request.getfixturevalue("small_suite")
    assert prove(HANGING, FIX_WITH_REGRESSION, edit).verdict in ("tampered", "unproven")


def test_cached_base_saves_a_run_and_excuses_no_regression(tmp_path):
    base = {**CALC, NEW_TESTS: ADD_TEST}
    first, second = (prove(base, FIX, cache_directory=tmp_path) for _ in range(2))
    assert first.verdict == second.verdict == "proven"
    # The same cache now holds a failure of `test_add` that the base does not reproduce.
    proof = prove({**base, **FIX}, {SOURCE: CALC[SOURCE]}, cache_directory=tmp_path)
    assert (proof.verdict, proof.pass_to_fail) == ("broken", (ADD,))


@pytest.mark.parametrize(("sizes", "verdict"), [("1, 3", "proven"), ("3, 4", "broken")])
def test_old_failure_whose_id_follows_the_source_does_not_block(sizes, verdict):
    tests = "import calc, pytest\n@pytest.mark.parametrize('n', calc.SIZES)\n"
    tests += "def test_size(n): assert n == 1\n"
    base = {**CALC, SOURCE: f"{CALC[SOURCE]}SIZES = 1, 2\n", "test_size.py": tests}
    assert prove(base, FIX, {SOURCE: append(f"SIZES = {sizes}\n")}).verdict == verdict
