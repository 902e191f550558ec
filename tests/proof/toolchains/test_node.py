import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RUNNERS = {
    "node": ("node --test", {}, 'const { describe, it } = require("node:test");'),
    "jest": ("jest --bail", {"jest": "30.5.0"}, ""),
    "vitest": ("vitest --globals", {"vitest": "3.2.4"}, ""),
    "mocha": ("mocha", {"mocha": "10.8.2"}, ""),
}
SOURCE = "exports.add = (a, b) => a - b;\nexports.double = (a) => 2 * a;\n"
BY_YARN = 'require("fs").statSync("node_modules/.yarn-state.yml");\n'
FIXED = SOURCE.replace("a - b", "a + b")


def format_tests(runner, title, assertion):
    return (
        f'{RUNNERS[runner][2]}\nconst assert = require("assert");\n'
        f'const calc = require("../calc.js");\n{BY_YARN if runner == "mocha" else ""}'
        f'describe("calc", () => {{\n  it("{title}", () => assert.{assertion});\n}});\n'
    )


def create_files(runner, **scripts):
    command, dependencies, _ = RUNNERS[runner]
    package = {"scripts": {"test": "echo lint && npm run unit", "unit": command, **scripts}}
    package |= {"devDependencies": dependencies} if dependencies else {}
    files = {
        "calc.js": SOURCE,
        "test/double.test.js": format_tests(runner, "doubles", "equal(calc.double(2), 4)"),
    }
    if runner == "mocha":  # one runner is installed by Yarn 4
        package["packageManager"] = "yarn@4.5.0"
        files["yarn.lock"] = "\n__metadata:\n  version: 8\n"
    return files | {"package.json": json.dumps(package)}


def create_fix(runner):
    tests = format_tests(runner, "adds", "equal(calc.add(1, 2), 3)")
    return {"calc.js": FIXED, "test/add.test.js": tests}


@pytest.fixture(scope="module", params=RUNNERS)
def runner(request):
    return request.param


@pytest.fixture(scope="module")
def calc(create_warm_project, runner):
    return create_warm_project(create_files(runner), "npm")


async def test_runner_reports_each_test(calc, runner):
    proof = await calc.prove_patch(create_fix(runner))
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("test/add.test.js::calc > adds",))
    assert proof.tests_run == 2


async def test_runner_reports_a_skipped_test(calc, runner):
    path = "test/double.test.js"
    proof = await calc.prove_patch({path: create_files(runner)[path].replace("it(", "it.skip(")})
    assert (proof.verdict, proof.weakened) == ("tampered", (f"{path}::calc > doubles",))


async def test_runner_reports_a_load_error(calc):
    proof = await calc.prove_patch({"calc.js": 'require("./missing");\n'})
    assert proof.verdict == "broken"
    assert "./missing" in proof.details


async def test_other_steps_and_syntax_are_checked(project):
    test_script = "node --test && node -e \"require('./cli.js')\" && no-such-linter && npm publish"
    calc = project(create_files("node", test=test_script) | {"cli.js": "\n"}, needs="npm")
    proof = await calc.prove({"cli.js": "export const a = (;\n"})
    assert [check.status for check in proof.checks] == ["failed", "failed", "not_run", "not_run"]
    assert [v.kind for v in proof.violations] == ["syntax_error", "check_failure"]


async def test_linter_does_not_stop_a_script_that_is_judged_by_exit_code(project):
    linter = 'process.exit(+(require("fs").statSync("calc.js").size > 80));\n'
    files = create_files("node", test="node bin/eslint.js && node test/double.test.js")
    calc = project(files | {"bin/eslint.js": linter}, needs="npm")
    assertion = 'it("adds", () => assert.equal(calc.add(1, 2), 3));\n'
    path = "test/double.test.js"
    proof = await calc.prove({"calc.js": FIXED, path: files[path] + assertion})
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("npm test",))
    assert [(c.name, c.status) for c in proof.checks] == [("node bin/eslint.js", "passed")]
