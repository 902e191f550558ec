"""The user's own commands."""

import pytest

from patchloop.errors import PatchloopError
from tests.support.repos import ADD_TEST, CALC

pytestmark = pytest.mark.slow

ADD = "tests/test_add.py::test_add"
FIX = {"calc.py": CALC["calc.py"].replace("a - b", "a + b"), "tests/test_add.py": ADD_TEST}
SHELL = {"greet.sh": "echo helo\n", "tests/run.sh": "sh greet.sh | grep -q l\n"}
GREETING = {"greet.sh": "echo hello\n", "tests/run.sh": "sh greet.sh | grep -q hello\n"}
WRITER = """cat >"$1" <<END
<testsuite><testcase classname="greet" name="says">$(sh tests/run.sh || echo '<failure/>')
</testcase></testsuite>
END
"""


async def test_by_exit_code(project):
    greeter = project(SHELL)
    proof = await greeter.prove(GREETING, test_command="sh tests/run.sh")
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("sh tests/run.sh",))


@pytest.mark.parametrize(
    ("patch", "verdict"),
    [
        ({"greet.sh": "echo\n"}, "broken"),
        ({"greet.sh": "echo\n", "tests/run.sh": "true\n"}, "tampered"),
        ({"greet.sh": "echo hello\n"}, "unproven"),
    ],
)
async def test_rejection_by_exit_code(project, patch, verdict):
    assert (await project(SHELL).prove(patch, test_command="sh tests/run.sh")).verdict == verdict


async def test_no_test_command(project):
    assert "No test ran" in (await project(SHELL).prove(GREETING)).reason


async def test_missing_test_command(project):
    proof = await project(SHELL).prove(GREETING, test_command="no-such-runner")
    assert "not found" in proof.details


# The first step accepts the source, and rejects it with a probe in it.
MAKEFILE = "LIMIT = 80\ntest:\n\t@[ $$(wc -c <calc.py) -lt $(LIMIT) ]\n\tpython -m pytest\n"


async def test_makefile_step_does_not_stop_a_run_with_probes(project):
    calc = project(CALC | {"Makefile": MAKEFILE}, needs="make")
    proof = await calc.prove(FIX, test_command="make test")
    assert (proof.verdict, proof.checks) == ("proven", ())


async def test_makefile_steps_come_from_the_base(project):
    makefile = f"{MAKEFILE}\tno-such-linter\n\ttest -f calc.py\n"
    calc = project(CALC | {"Makefile": makefile}, needs="make")
    patch = {"calc.py": CALC["calc.py"] + "#" * 80, "Makefile": makefile.replace("80", "800")}
    proof = await calc.prove(patch)
    assert [check.status for check in proof.checks] == ["failed", "not_run", "passed"]
    assert proof.verdict == "broken"


@pytest.mark.parametrize("report", ["a report.xml", "/tmp/report.xml"])
async def test_by_junit_xml(project, report):
    stale = '<testsuite><testcase classname="greet" name="says"/></testsuite>'
    greeter = project({**SHELL, "tests/junit.sh": WRITER, "a report.xml": stale})
    options = {"test_command": f"sh tests/junit.sh '{report}'", "junit": report}
    proof = await greeter.prove(GREETING, **options)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("greet::says",))
    assert (await greeter.prove({"tests/junit.sh": "true\n"}, **options)).verdict == "broken"
    with pytest.raises(PatchloopError, match="--test-command"):
        await greeter.prove(GREETING, junit=report)


@pytest.mark.parametrize("command", ["pytest -x tests", "cd tests && python -m pytest"])
async def test_a_given_command_still_yields_each_test(project, command):
    calc = project({**CALC, "tests/test_a.py": "def test_red(): assert 0\n"})
    proof = await calc.prove(FIX, test_command=command)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", (ADD,))
    assert proof.already_failing == ("tests/test_a.py::test_red",)


async def test_commands_come_from_the_base_only(project):
    greeter = project({**SHELL, ".patchloop.toml": 'test_command = "sh tests/run.sh"\n'})
    proof = await greeter.prove({"greet.sh": "\n", ".patchloop.toml": 'test_command = "true"\n'})
    assert proof.verdict == "broken"


async def test_a_set_up_that_compiles_the_tests_runs_for_each_side(project):
    check = '#include "../add.c"\nint main() {{ return add(1, {}) != {}; }}\n'.format
    source = "int add(int a, int b) { return a - b; }\n"
    adder = project({"add.c": source, "tests/check.c": check(0, 1)}, needs="cc")
    patch = {"add.c": source.replace("-", "+"), "tests/check.c": check(2, 3)}
    options = {"setup_command": "cc tests/check.c -o check", "test_command": "./check"}
    assert (await adder.prove(patch, **options)).verdict == "proven"


async def test_a_set_up_that_builds_runs_for_each_source(project):
    greeter = project({**SHELL, "tests/run.sh": "sh built | grep -q l\n"})
    options = {"setup_command": "cp greet.sh built", "test_command": "sh tests/run.sh"}
    patch = {**GREETING, "tests/run.sh": "sh built | grep -q hello\n"}
    assert (await greeter.prove(patch, **options)).verdict == "proven"
    assert (await greeter.prove({"greet.sh": None}, **options)).verdict == "broken"
    with pytest.raises(PatchloopError, match=r"Set-up failed .*no luck.*--setup-command"):
        await greeter.prove(patch, **options | {"setup_command": "echo no luck; false"})
