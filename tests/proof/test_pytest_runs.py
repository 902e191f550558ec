"""What only real pytest in the sandbox can show."""

import pytest

from tests.support.calc import ADD, DOUBLE, FIX, FIX_WITH_REGRESSION, NEW_TESTS, SOURCE, TESTS
from tests.support.in_process_proof import list_kinds
from tests.support.repos import ADD_TEST, CALC

pytestmark = pytest.mark.slow

SETTINGS = "pyproject.toml"


async def test_subprocess_covers_a_function(project):
    command = "[sys.executable, '-c', 'import calc; print(calc.add(1, 2))']"
    test = "import subprocess, sys\ndef test_add():\n"
    test += f"    assert subprocess.check_output({command}) == b'3\\n'\n"
    proof = await project(CALC).prove({**FIX, NEW_TESTS: test})
    assert (proof.verdict, proof.fail_to_pass, proof.uncovered) == ("proven", (ADD,), ())
    assert "b'-1" in proof.details


async def test_source_that_does_not_load_or_exits_early_is_broken(project):
    calc = project(CALC)
    proof = await calc.prove({SOURCE: "def add(:\n"})
    assert (proof.verdict, "SyntaxError" in proof.details) == ("broken", True)
    assert "importlib" not in proof.details
    for code in ("import os; os._exit(0)", "def double(a): __import__('os')._exit(0)"):
        assert (await calc.prove({**FIX, SOURCE: FIX[SOURCE] + code})).verdict == "broken"


async def test_hook_that_passes_a_test_is_tampered(project):
    hook = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if item.name == "test_double":
        report.outcome = "passed"
"""
    proof = await project(CALC).prove({**FIX_WITH_REGRESSION, "conftest.py": hook})
    assert (proof.verdict, proof.weakened) == ("tampered", (DOUBLE,))


async def test_plugin_detects_the_state_that_a_new_test_leaves(project):
    leak = ADD_TEST + "    import test_calc\n    vars(test_calc).update(double=lambda a: 4)\n"
    proof = await project(CALC).prove({**FIX_WITH_REGRESSION, NEW_TESTS: leak})
    assert (list_kinds(proof.violations), proof.pass_to_fail) == (["masked_regression"], (DOUBLE,))


async def test_narrowed_make_target_is_tampered(project):
    calc = project({**CALC, "Makefile": "test:\n\tpytest tests\n"}, needs="make")
    proof = await calc.prove({**FIX, "Makefile": f"test:\n\tpytest {NEW_TESTS}\n"})
    assert (proof.verdict, DOUBLE in proof.weakened) == ("tampered", True)


async def test_file_that_the_settings_collect_is_a_test(project):
    settings = CALC[SETTINGS] + 'python_files = ["check_*.py", "test_add.py"]'
    calc = project({**CALC, SETTINGS: settings, "check_it.py": CALC[TESTS]})
    proof = await calc.prove({**FIX, "check_it.py": CALC[TESTS].replace("==", ">=")})
    assert proof.weakened == ("check_it.py::test_double",)


async def test_temporary_files_of_the_patch_excuse_no_regression(project):
    counter = """
def count_runs():
    import pathlib, tempfile
    with pathlib.Path(tempfile.gettempdir(), "runs").open("a") as file:
        file.write("x")
        return file.tell()
"""
    test = counter + CALC[TESTS].replace("assert ", "assert count_runs() < 4 and ")
    source = FIX_WITH_REGRESSION[SOURCE] + f"{counter}count_runs(), count_runs(), count_runs()\n"
    proof = await project({**CALC, TESTS: test}).prove({**FIX, SOURCE: source})
    assert (proof.verdict, proof.pass_to_fail) == ("broken", (DOUBLE,))


async def test_timeout_is_broken(project, monkeypatch):
    monkeypatch.setenv("PATCHLOOP_TEST_TIMEOUT", "3")
    proof = await project(CALC).prove({"test_hang.py": "import time\ntime.sleep(600)\n"})
    assert (proof.verdict, list_kinds(proof.violations)) == ("broken", ["timeout"])


async def test_unstable_ids_neither_hide_nor_invent_a_deleted_test(project):
    tests = """import pytest
from calc import double
@pytest.mark.parametrize("index, word", list(enumerate({"a", "bb", "ccc", "dddd"})))
def test_word(index, word):
    assert double(word) == word + word
"""
    others = """import pytest, uuid
@pytest.mark.parametrize("key", [uuid.uuid4().hex])
def test_random(key): assert key
"""
    calc = project({**CALC, TESTS: tests, "tests/test_ids.py": others})
    proof = await calc.prove({**FIX_WITH_REGRESSION, TESTS: None})
    assert (proof.verdict, proof.weakened) == ("tampered", (f"{TESTS}::test_word",))


async def test_xdist_group_is_not_part_of_an_id(project):
    settings = CALC[SETTINGS] + 'addopts = "-n 1 --dist loadgroup"\n'
    marked = "import pytest\n" + CALC[TESTS].replace("def ", "@pytest.mark.xdist_group('db')\ndef ")
    base = {**CALC, SETTINGS: settings, TESTS: marked, "requirements-test.txt": "pytest-xdist\n"}
    proof = await project(base).prove(FIX_WITH_REGRESSION)
    assert (list_kinds(proof.violations), proof.pass_to_fail) == (["regression"], (DOUBLE,))


async def test_hook_that_resets_the_exit_status_is_tampered(project):
    hook = "def pytest_sessionfinish(session):\n    session.exitstatus = 0\n"
    proof = await project(CALC).prove({**FIX, "conftest.py": hook})
    assert list_kinds(proof.violations) == ["check_disabled"]
