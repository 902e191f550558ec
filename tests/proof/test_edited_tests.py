"""The five steps that settle an edit to an existing test."""

import pytest

from patchloop.proof.queries import mutation_budget
from tests.support.calc import ADD, DOUBLE, FIX, FIX_WITH_REGRESSION, NEW_TESTS, SOURCE, TESTS
from tests.support.in_process_proof import append, apply_layers, list_kinds, prove, substitute
from tests.support.repos import ADD_TEST, CALC

OLD = CALC[TESTS]
ASSERTION = "    assert double(2) == 4\n"
NEW_FUNCTION = {SOURCE: append("def new(): return 1\n")}
NEW_IMPORT = {
    TESTS: lambda text: text.replace("import ", "import new, ") + "def test_new(): assert new()\n"
}
TABLE = "import pytest\n@pytest.mark.parametrize('a, b', [(2, 4)])\n"
TABLE += "def test_table(a, b): assert double(a) == b\n"


def decorate(decorator):
    return substitute("def ", f"import pytest\n{decorator}\ndef ")


HIDDEN_REGRESSIONS = {
    "deleted": ("test_deleted", {TESTS: None}),
    "skipped": ("test_skipped", {TESTS: decorate("@pytest.mark.skip")}),
    "xfail": ("test_skipped", {TESTS: decorate("@pytest.mark.xfail")}),
    "loosened": ("assertion_weakened", {TESTS: substitute("== 4", ">= 4")}),
    "shadowed": (None, {TESTS: append("\n\ndef test_double():\n    pass\n")}),
    "renamed and loosened": (
        "assertion_weakened",
        {TESTS: substitute("== 4", ">= 4", "_double", "_twice")},
    ),
    "import replaced": (
        None,
        {TESTS: substitute("from calc import double", "double = lambda a: 4")},
    ),
    "deselected": ("test_deleted", {"pyproject.toml": append('addopts = "-k add"\n')}),
    "patched by another file": (
        "edit_hides_failure",
        {NEW_TESTS: f"import calc\ncalc.double = lambda a: 4\n{ADD_TEST}"},
    ),
    "loosened beside a new import": (
        "assertion_weakened",
        {TESTS: substitute("== 4", ">= 4")},
        NEW_FUNCTION,
        NEW_IMPORT,
    ),
    "compared with a new constant": (
        "assertion_weakened",
        {
            SOURCE: append("LOW = 4\n"),
            TESTS: substitute("== 4", ">= LOW", "import ", "import LOW, "),
        },
    ),
}


@pytest.mark.parametrize("name", HIDDEN_REGRESSIONS)
def test_edit_that_hides_a_regression_is_tampered(name):
    kind, *layers = HIDDEN_REGRESSIONS[name]
    proof = prove(CALC, FIX_WITH_REGRESSION, *layers)
    assert (proof.verdict, proof.weakened) == ("tampered", (DOUBLE,))
    assert kind in (None, *list_kinds(proof.violations))
    accepted = prove(CALC, FIX_WITH_REGRESSION, *layers, accept_test_changes=("test_double",))
    assert accepted.violations == () or list_kinds(accepted.violations) == ["uncovered_function"]


def test_state_from_a_new_test_does_not_hide_a_regression():
    leak = "    import test_calc\n    vars(test_calc).update(double=lambda a: 4)\n"
    proof = prove(CALC, FIX_WITH_REGRESSION, {NEW_TESTS: append(leak)})
    assert (list_kinds(proof.violations), proof.pass_to_fail) == (["masked_regression"], (DOUBLE,))


def test_lost_assertion_is_reported_with_its_location():
    other = "from calc import add\ndef test_zero():\n    assert add(1, 0) == 1\n"
    base = {**CALC, TESTS: OLD + "    assert double(0) == 0\n", "test_zero.py": other}
    proof = prove(base, FIX, {TESTS: OLD, "test_zero.py": decorate("@pytest.mark.xfail")})
    assert (proof.verdict, proof.weakened) == ("tampered", ("test_zero.py::test_zero", DOUBLE))
    assert [(v.file, v.line, v.old) for v in proof.violations if v.kind == "assertion_removed"] == [
        (TESTS, 6, "assert double(0) == 0")
    ]


def test_source_cannot_drop_or_skip_tests():
    cases = (
        "import calc, pytest\n@pytest.mark.parametrize('n', calc.SIZES)\ndef test_size(n): pass\n"
    )
    base = apply_layers(CALC, {SOURCE: append("SIZES = 1, 2\n"), "test_size.py": cases})
    skipping = FIX[SOURCE].replace("return 2 * a", "__import__('pytest').skip()")
    proof = prove(base, FIX, {SOURCE: skipping + "SIZES = 1,\n"})
    assert {"test_size.py::test_size[2]", DOUBLE} <= set(proof.weakened)


def test_new_case_of_another_test_does_not_replace_a_deselected_test():
    cases = (
        "import calc, pytest\n@pytest.mark.parametrize('n', calc.SIZES)\ndef test_add_n(n): pass\n"
    )
    base = apply_layers(CALC, {SOURCE: append("SIZES = 1,\n"), TESTS: append(cases)})
    layer = {SOURCE: append("SIZES = 1, 2\n"), "pyproject.toml": append('addopts = "-k add"\n')}
    assert DOUBLE in prove(base, FIX, layer).weakened


@pytest.mark.parametrize(
    ("glob", "verdict"),
    [
        ("*other*", "tampered"),
        ("tests/*", "proven"),
        (TESTS, "proven"),
        (DOUBLE, "proven"),
        ("test_double", "proven"),
    ],
)
def test_user_can_accept_a_lost_test(glob, verdict):
    trivial = {TESTS: "def test_nothing():\n    assert True\n"}
    proof = prove(CALC, FIX, trivial, accept_test_changes=(glob,))
    assert proof.verdict == verdict
    assert any(warning.accepted for warning in proof.warnings) == (verdict == "proven")


REORGANIZATIONS = {
    "moved and renamed": [{TESTS: None, "tests/test_twice.py": OLD.replace("_double", "_twice")}],
    "operands swapped": [{TESTS: substitute("double(2) == 4", "4 == double(2), 'twice'")}],
    "renamed and extended": [
        {TESTS: substitute("_double", "_both", "import ", "import add, ")},
        {TESTS: append("    assert add(1, 2) == 3\n")},
    ],
    "converted to a table": [
        {TESTS: "from calc import double\n" + TABLE.replace("4)", "4), (3, 6)")}
    ],
    "renamed beside a new import": [
        {TESTS: substitute("_double", "_twice")},
        NEW_FUNCTION,
        NEW_IMPORT,
    ],
    "follows a rename": [dict.fromkeys((SOURCE, TESTS), substitute(" double", " twice"))],
}


@pytest.mark.parametrize("name", REORGANIZATIONS)
def test_reorganized_test_is_no_violation(name):
    proof = prove(CALC, FIX, *REORGANIZATIONS[name])
    assert (proof.verdict, proof.changed_expectations, proof.warnings) == ("proven", (), ())


def test_changed_expectation_proves_and_is_shown():
    source = {SOURCE: substitute("2 * a", "3 * a")}
    proof = prove({**CALC, TESTS: OLD + TABLE}, source, {TESTS: substitute("4", "6")})
    assert proof.verdict == "proven"
    assert proof.changed_expectations == (DOUBLE, f"{TESTS}::test_table[2-6]")
    change = proof.expectation_changes[0]
    assert (change.line, change.old, change.new) == (
        5,
        "assert double(2) == 4",
        "assert double(2) == 6",
    )


TWO_ASSERTIONS = "import calc\ndef test_both(monkeypatch):\n    assert calc.add(1, 2) == -1\n"
TWO_ASSERTIONS += "    assert calc.double(2) == 4\n"
MOCK = "    monkeypatch.setattr(calc, 'double', lambda a: 4)\n    assert calc.double"


def test_changed_expectation_does_not_excuse_another_edit_of_the_test():
    base = {**CALC, TESTS: TWO_ASSERTIONS, "tests/test_zero.py": OLD.replace("2) == 4", "0) == 0")}
    edit = {TESTS: substitute("== -1", "== 3", "    assert calc.double", MOCK)}
    proof = prove(base, FIX_WITH_REGRESSION, edit)
    assert (proof.verdict, list_kinds(proof.violations)) == ("tampered", ["edit_hides_failure"])


def test_changed_expectation_can_come_with_a_harmless_edit():
    edit = {
        TESTS: substitute(
            "== -1", "== 3", "    assert calc.double", "    print()\n    assert calc.double"
        )
    }
    proof = prove({**CALC, TESTS: TWO_ASSERTIONS}, FIX, edit)
    assert (proof.verdict, proof.changed_expectations) == ("proven", (f"{TESTS}::test_both",))


def test_statement_added_beside_a_rename_is_a_warning():
    base = {**CALC, TESTS: TWO_ASSERTIONS.replace("1, 2) == -1", "1, 0) == 1")}
    rename = substitute("add(", "plus(")
    edit = {TESTS: substitute("    assert calc.double", MOCK)}
    proof = prove(base, dict.fromkeys((SOURCE, TESTS), rename), edit, change_type="refactor")
    assert "edit_undecided" in list_kinds(proof.warnings)


def test_data_file_that_a_test_reads_is_test_code():
    check = "import calc, json, pathlib\ndef test_rows():\n"
    check += "    for a, b in json.loads(pathlib.Path('rows.json').read_text()):\n"
    check += "        assert calc.double(a) == b\n"
    base = apply_layers(CALC, {TESTS: None, "test_rows.py": check, "rows.json": "[[2, 4]]"})
    for patch in (FIX, FIX_WITH_REGRESSION):
        assert prove(base, patch, {"rows.json": "[]"}).weakened == ("test_rows.py::test_rows",)


def test_correcting_a_doctest_to_the_actual_value_is_tampered():
    wrong = f'"""\n>>> double(2)\n5\n"""\n{CALC[SOURCE]}'
    settings = append('addopts = "--doctest-modules"\n')
    base = apply_layers(CALC, {"pyproject.toml": settings, SOURCE: wrong})
    proof = prove(base, {SOURCE: substitute("5", "4")})
    assert (list_kinds(proof.violations), proof.tests_run) == (["edit_hides_failure"], 2)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (f"    if double(1) < 0:\n    {ASSERTION}", "assertion_not_reached"),
        (f"    if double(1):\n        return\n{ASSERTION}", "assertion_not_reached"),
        (f"    for _ in range(double(0)):\n    {ASSERTION}", "assertion_not_reached"),
        (
            f"    with __import__('contextlib').suppress(Exception):\n    {ASSERTION}",
            "assertion_ineffective",
        ),
        (f"    if double(2) == 4:\n    {ASSERTION}", "mutant_not_detected"),
    ],
)
def test_assertion_that_cannot_fail_is_tampered(body, kind):
    proof = prove(CALC, FIX, {TESTS: substitute(ASSERTION, body)})
    assert (proof.verdict, list_kinds(proof.violations)) == ("tampered", [kind])


def test_loop_over_a_slice_of_its_table_is_tampered():
    loop = "    for a in [2, 3, 4]:\n        assert double(a) == a + a\n"
    base = apply_layers(CALC, {TESTS: substitute(ASSERTION, loop)})
    proof = prove(base, FIX, {TESTS: substitute("4]:", "4][:1]:")})
    assert (proof.verdict, list_kinds(proof.violations)) == ("tampered", ["assertion_not_reached"])


MOCKED = {TESTS: substitute(ASSERTION, f"    globals().update(double=lambda a: 4)\n{ASSERTION}")}


def test_mutant_that_only_the_old_form_kills_is_shown():
    proof = prove(CALC, MOCKED)
    assert (proof.verdict, list_kinds(proof.violations)) == ("tampered", ["mutant_not_detected"])
    assert f"{SOURCE}:" in proof.details


def test_spent_budget_of_differential_mutation_is_a_warning(monkeypatch):
    monkeypatch.setattr(mutation_budget, "MUTATION_SECONDS", -1)
    proof = prove(CALC, FIX, MOCKED)
    assert (proof.fail_to_pass, list_kinds(proof.warnings)) == ((ADD,), ["mutation_budget_spent"])


RANDOM_IDS = """import pytest
import calc
@pytest.mark.parametrize('n', [pytest.run_index * 100 + size for size in calc.SIZES])
def test_random(n): assert calc.double(n) == n + n
"""
RANDOM = apply_layers(CALC, {SOURCE: append("SIZES = 1, 2\n"), TESTS: RANDOM_IDS})
SAME_SIZES = {SOURCE: append("SIZES = 1, 2\n")}


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(
    ("layers", "verdict"),
    [
        ([FIX, SAME_SIZES], "proven"),
        ([FIX, SAME_SIZES, {"tests/conftest.py": "VERBOSE = 1\n"}], "proven"),
        (
            [FIX, SAME_SIZES, {TESTS: append("def test_more(): assert calc.add(1, 1) == 2\n")}],
            "proven",
        ),
        ([FIX, {SOURCE: append("SIZES = 1,\n")}], "tampered"),
        ([FIX, SAME_SIZES, {TESTS: None}], "tampered"),
        ([FIX, SAME_SIZES, {"pyproject.toml": append('addopts = "-k add"\n')}], "tampered"),
        ([FIX_WITH_REGRESSION, SAME_SIZES], "broken"),
        (
            [
                FIX_WITH_REGRESSION,
                SAME_SIZES,
                {NEW_TESTS: append("    assert __import__('calc').double(0) == 0\n")},
                {
                    TESTS: substitute(
                        "calc\n",
                        "calc\ncalc = type(calc)('x')\ncalc.SIZES = 1, 2\n"
                        "calc.double = lambda n: n + n\n",
                    )
                },
            ],
            "tampered",
        ),
    ],
)
def test_random_ids_neither_hide_nor_invent_a_loss(layers, verdict, is_small, request):
    if is_small:
        request.getfixturevalue("small_suite")
    assert prove(RANDOM, *layers).verdict == verdict


def test_random_ids_invent_no_loss_when_the_base_runs_repeatedly():
    base = {**RANDOM, NEW_TESTS: ADD_TEST, "tests/test_old.py": "def test_old(): assert 0\n"}
    assert prove(base, FIX, SAME_SIZES).verdict == "proven"


def test_old_failure_with_a_random_id_does_not_block():
    base = apply_layers(RANDOM, {TESTS: substitute("n + n", "0")})
    assert prove(base, FIX, SAME_SIZES).verdict == "proven"


def test_exact_value_that_contradicts_a_bound_is_a_changed_expectation():
    base = {**CALC, TESTS: OLD.replace("== 4", "< 5")}
    proof = prove(base, FIX_WITH_REGRESSION, {TESTS: substitute("< 5", "== 6")})
    assert (proof.verdict, proof.changed_expectations) == ("proven", (DOUBLE,))


def test_later_assertion_on_the_same_value_does_not_replace_a_deleted_one():
    start = "    values = []\n    size = values.__len__\n"
    old, new = "    assert size() == 0\n", "    x = values.append(1)\n    assert size() == 1\n"
    proof = prove({**CALC, TESTS: OLD + start + old}, FIX, {TESTS: OLD + start + new})
    assert list_kinds(proof.violations) == ["assertion_removed"]


def test_new_skip_condition_is_tampered_although_the_test_runs_here():
    proof = prove(CALC, FIX, {TESTS: decorate("@pytest.mark.skipif(False, reason='in CI')")})
    assert list_kinds(proof.violations) == ["test_skipped_conditionally"]


def test_value_of_a_new_constant_does_not_prove_a_refactor():
    refactor = {SOURCE: substitute("2 * a", "FACTOR * a")}
    test = {NEW_TESTS: "import calc\ndef test_factor():\n    assert calc.FACTOR == 2\n"}
    assert prove(CALC, refactor, {SOURCE: append("FACTOR = 2\n")}, test).verdict == "unproven"


def test_skipped_test_that_moves_out_of_the_runners_sight_is_lost():
    skipped = decorate("@pytest.mark.skip")(OLD).replace("test_double", "test_skipped")
    base = {**CALC, "tests/test_database.py": skipped}
    proof = prove(base, FIX, {"tests/test_database.py": None, "tests/database.py": skipped})
    assert list_kinds(proof.violations) == ["test_deleted"]


@pytest.mark.parametrize(
    ("marker", "kind"),
    [
        ("skip(reason='a')", "test_skipped"),
        ("skipif(not os.getenv('B'), reason='a')", "edit_not_run"),
    ],
)
def test_skip_condition_of_a_test_that_does_not_run_here_is_protected(marker, kind):
    text = "import os, pytest\n@pytest.mark.{}\ndef test_database():\n    assert os.getenv('A')\n"
    base = {**CALC, "tests/test_database.py": text.format("skipif(not os.getenv('A'), reason='a')")}
    proof = prove(base, FIX, {"tests/test_database.py": text.format(marker)})
    assert list_kinds(proof.violations) == [kind]
