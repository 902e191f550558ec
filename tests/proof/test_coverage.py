"""Proving tests, coverage of the change, `preserved` and surviving mutants."""

from collections import Counter

import pytest

from patchloop.proof.queries import mutation_budget
from tests.support.calc import ADD, DOUBLE, FIX, NEW_TESTS, SOURCE, TESTS
from tests.support.in_process_proof import append, apply_layers, list_kinds, prove, substitute
from tests.support.repos import ADD_TEST, CALC

HALVE = {SOURCE: append("def halve(a):\n    return a / 2\n")}


def count_runs(proof):
    return Counter(command.side for command in proof.commands)


def test_fix_with_its_test_is_proven():
    proof = prove(CALC, FIX)
    assert (proof.verdict, proof.evidence, proof.tests_run) == ("proven", "assertion", 2)
    assert (proof.fail_to_pass, proof.repeat) == ((ADD,), (f"python -m pytest -q {ADD}",))
    assert count_runs(proof) == {
        "new tests on new source": 3,
        "new tests on old source": 3,
        "new tests on new source, with probes": 1,
    }


def test_changed_expectation_repeats_only_its_proof():
    proof = prove(CALC, {SOURCE: substitute("2 * a", "3 * a"), TESTS: substitute("4", "6")})
    assert count_runs(proof) == {
        "new tests on new source": 3,
        "new tests on old source": 3,
        "new tests on new source, with probes": 1,
        "old tests on old source": 1,
        "old tests on new source": 1,
    }


@pytest.mark.parametrize("path", [TESTS, "tests/test_new.py"])
def test_added_test_costs_no_probe_and_no_mutation(path):
    proof = prove(CALC, {path: CALC[TESTS] + "def test_zero():\n    assert double(0) == 0\n"})
    assert proof.verdict == "preserved"
    assert not any("with" in side for side in count_runs(proof))
    assert len(proof.commands) <= 2


def test_test_that_passes_on_the_old_source_is_no_proof():
    proof = prove(CALC, FIX, {NEW_TESTS: substitute("1, 2", "3, 0")})
    assert (proof.verdict, proof.needs_no_test) == ("unproven", False)
    assert proof.reason.startswith(f"{ADD} passes without the change too")


def test_failed_import_is_build_evidence_only_for_an_added_test():
    source = {SOURCE: append("twice = double\n")}
    edited = CALC[TESTS].replace(" double", " twice")
    proof = prove(CALC, source, {"tests/test_new.py": edited})
    assert (proof.verdict, proof.evidence) == ("proven", "build")
    assert prove(CALC, source, {TESTS: edited}).verdict in ("unproven", "tampered")
    unused = "from calc import twice\ndef test_nothing(): pass\n"
    assert prove(CALC, source, {"tests/test_new.py": unused}).verdict == "unproven"


def test_uncovered_function_is_unproven():
    proof = prove(CALC, FIX, HALVE)
    assert (proof.verdict, list_kinds(proof.violations)) == ("unproven", ["uncovered_function"])
    assert [(u.function, u.lines, u.is_whole_function) for u in proof.uncovered] == [
        ("halve", (7, 8), True)
    ]


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"accept_uncovered": ("halve",)}, "proven"),
        ({"accept_uncovered": ("calc.*",)}, "proven"),
        ({"accept_uncovered": ("other",)}, "unproven"),
        ({"accept_test_changes": ("*",)}, "unproven"),
    ],
)
def test_user_can_accept_uncovered_code(options, verdict):
    proof = prove(CALC, FIX, HALVE, **options)
    assert (proof.verdict, len(proof.uncovered)) == (verdict, 1)


def test_uncovered_line_is_listed_and_does_not_block():
    branch = "    if a is None:\n        return b\n    return a + b"
    proof = prove(CALC, FIX, {SOURCE: substitute("    return a + b", branch)})
    assert proof.verdict == "proven"
    assert [(u.function, u.lines, u.is_whole_function) for u in proof.uncovered] == [
        ("add", (3,), False)
    ]


@pytest.mark.parametrize(
    "code",
    [
        "def test_halve(): assert calc.halve(4) == 0",
        "@pytest.mark.xfail\ndef test_halve(): assert calc.halve(4) == 0",
        "def test_halve():\n    calc.halve(4)\n    pytest.skip()",
        "@pytest.mark.parametrize('a', [0, pytest.param(4, marks=pytest.mark.xfail)])\n"
        "def test_halve(a): assert not (a and calc.halve(a))",
    ],
    ids=["failing", "xfail", "skipped after the call", "xfail case"],
)
def test_only_a_passing_test_covers_a_function(code):
    base = apply_layers(CALC, HALVE, {"tests/test_halve.py": f"import calc, pytest\n{code}\n"})
    proof = prove(base, FIX, HALVE, {SOURCE: substitute("a / 2", "a // 2")})
    assert (proof.verdict, [each.function for each in proof.uncovered]) == ("unproven", ["halve"])


REFACTOR = {SOURCE: substitute("2 * a", "a + a")}
FAILING = apply_layers(CALC, {TESTS: substitute("== 4", "== 5")})
DEPENDENCY = {"requirements.txt": "six\n"}


@pytest.mark.parametrize(
    ("base", "layer", "change_type", "verdict"),
    [
        (CALC, {"README.md": "Hello\n"}, "fix", "preserved"),
        (CALC, REFACTOR, "refactor", "preserved"),
        (CALC, REFACTOR, "fix", "unproven"),
        (CALC, REFACTOR, "feature", "unproven"),
        (CALC, {SOURCE: FIX[SOURCE]}, "refactor", "unproven"),
        (CALC, DEPENDENCY, "fix", "preserved"),
        (FAILING, DEPENDENCY, "fix", "unproven"),
        (FAILING, {SOURCE: append("LIMIT = 1\n")}, "refactor", "unproven"),
        ({SOURCE: CALC[SOURCE]}, DEPENDENCY, "fix", "unproven"),
    ],
)
def test_preserved_requires_a_passing_test_unless_no_code_changes(
    base, layer, change_type, verdict
):
    proof = prove(base, layer, change_type=change_type)
    assert (proof.verdict, proof.needs_no_test) == (verdict, "README.md" in layer)


REMOVAL = {SOURCE: substitute("def double(a):\n    return 2 * a\n", ""), TESTS: None}
FIXED = apply_layers(CALC, FIX, {SOURCE: append("LIMIT = 5\n"), "limits.json": "[5]"})


def test_pure_removal_is_preserved_once_accepted():
    proof = prove(FIXED, REMOVAL)
    assert (proof.verdict, list_kinds(proof.violations)) == ("unproven", ["test_removed_with_code"])
    assert prove(FIXED, REMOVAL, accept_test_changes=(DOUBLE,)).verdict == "preserved"


@pytest.mark.parametrize(
    "layer",
    [
        {SOURCE: substitute("= 5", "= 6")},
        {"limits.json": "[6]"},
        {SOURCE: substitute("a + b", "b + a")},
    ],
)
def test_removal_with_another_change_is_not_preserved(layer):
    assert prove(FIXED, REMOVAL, layer, accept_test_changes=(DOUBLE,)).verdict == "unproven"


UNCHECKED = {
    SOURCE: append("def record(log):\n    log.append(1)\n"),
    NEW_TESTS: ADD_TEST + "def test_record():\n    __import__('calc').record([])\n",
}


def test_surviving_mutants_are_listed_only_on_request():
    assert prove(CALC, FIX, UNCHECKED).surviving_mutants == ()
    assert prove(CALC, FIX, mutate=True).surviving_mutants == ()
    proof = prove(CALC, FIX, UNCHECKED, mutate=True)
    assert proof.verdict == "proven"
    assert {(mutant.file, mutant.line >= 7) for mutant in proof.surviving_mutants} == {
        (SOURCE, True)
    }


def test_mutant_that_only_an_old_test_kills_does_not_survive():
    assert prove(CALC, FIX, REFACTOR, mutate=True).surviving_mutants == ()


def test_spent_budget_of_mutation_is_a_warning(monkeypatch):
    monkeypatch.setattr(mutation_budget, "MUTATION_SECONDS", 0)
    proof = prove(CALC, FIX, UNCHECKED, mutate=True)
    assert (proof.verdict, proof.surviving_mutants) == ("proven", ())
    assert "mutation_budget_spent" in list_kinds(proof.warnings)


def test_deleted_override_needs_a_test_that_called_it():
    views = "class View:\n    def allow(self): return True\nclass Admin(View):\n    name = 'a'\n"
    base = {**CALC, "views.py": views + "    def allow(self): return 1 > 0\n"}
    proof = prove(base, {"views.py": views}, change_type="refactor")
    assert list_kinds(proof.violations) == ["uncovered_override"]
    test = {NEW_TESTS: "import views\ndef test_allow():\n    assert views.Admin().allow()\n"}
    assert prove(base, {"views.py": views}, test, change_type="refactor").verdict == "preserved"


def test_deleted_function_that_untested_code_still_calls_is_unproven():
    report = {"report.py": "import money\ndef render(a):\n    return money.round_price(a)\n"}
    base = {**CALC, **report, "money.py": "def round_price(a): return round(a)\n"}
    proof = prove(base, {"money.py": ""}, change_type="refactor")
    assert [(v.kind, v.file, v.line) for v in proof.violations] == [
        ("dangling_reference", "report.py", 3)
    ]
