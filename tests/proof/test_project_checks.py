"""Which checks a project has, and what their runs mean. No test here starts a process."""

import json

import pytest

from patchloop.proof.collector import collect_evidence
from patchloop.proof.evidence import Evidence
from patchloop.proof.patch.analysis import analyze_patch
from patchloop.proof.patch.change import BASE, Change, File
from patchloop.proof.project_checks import find_checks
from patchloop.proof.project_checks.model import Check, CheckRun, Project
from patchloop.proof.rules import RULES, check_failures, data_syntax
from patchloop.proof.toolchains import Go, Node, Python, for_command

TIMEOUT = -1


def create_change(base, patch):
    def create_file(text):
        return None if text is None else File(text.encode())

    return Change(
        {path: create_file(base.get(path)) for path in patch},
        {path: create_file(text) for path, text in patch.items()},
    )


def list_checks(base, suites, patch=None, test_command=None):
    change = create_change(base, patch or {"a.txt": ""})
    files = {path: text.encode() for path, text in base.items()}
    return find_checks(Project(files, change, suites, test_command))


def list_names(checks):
    return [check.name for check in checks]


def format_package(**scripts):
    return json.dumps({"scripts": scripts})


def list_script_checks(**scripts):
    return list_checks({"package.json": format_package(**scripts)}, [Node()])


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        ({"test": "jest"}, []),
        ({"pretest": "xo", "test": "jest", "posttest": "node a.js"}, ["xo", "node a.js"]),
        ({"test": "pnpm lint && jest", "prelint": "tsd", "lint": "xo"}, ["tsd", "xo"]),
        ({"test": "npm run lint -- src && jest", "lint": "eslint"}, ["eslint src"]),
        ({"test": "rimraf dist && mkdir dist && tsc && echo ok && jest"}, []),
        ({"test": "jest && cd e2e && ./run"}, ["cd e2e && ./run"]),
        ({"test": "jest && npm test --workspaces"}, ["npm test --workspaces"]),
        ({"test": "xo; jest"}, []),  # the script ignores the exit code
        ({"test": "jest && npm run lint || true", "lint": "xo && tsd"}, []),
        # With no known runner, the suite runs all steps other than the linters.
        ({"test": "xo && c8 ava && tsd"}, ["xo", "tsd"]),
        ({"test": "run-s test:*", "test:lint": "xo", "test:unit": "ava"}, ["xo"]),
        ({"test": "tsc --noEmit"}, []),
    ],
)
def test_steps_of_the_test_script(scripts, expected):
    assert list_names(list_script_checks(**scripts)) == expected


@pytest.mark.parametrize(
    ("reason", "commands"),
    [
        ("publishes", ["npm publish", "codecov", "cat lcov.info | coveralls", "git push"]),
        ("publishes", ["./scripts/deploy.sh", "node scripts/release.js", "firebase deploy"]),
        (
            "installs",
            ["npm ci", "pip install -e .", "docker run a", "tox -e py", "go mod download"],
        ),
        ("rewrites_files", ["eslint --fix .", "prettier -w .", "black .", "go fmt ./..."]),
        ("rewrites_files", ["gofmt -l -w .", "ruff format", "cargo fmt --all", "go mod tidy"]),
        ("needs_test_output", ["nyc check-coverage", "coverage report"]),
        ("needs_commit", ["git diff --exit-code", 'test -z "$(git status --porcelain)"']),
        (None, ["black --check .", "cargo fmt -- --check", "eslint --fix-dry-run .", "gofmt -l ."]),
        (None, ["go mod tidy -diff", "mypy deploy", "eslint deploy.js", "node upload-test.js"]),
    ],
)
def test_steps_that_never_run(reason, commands):
    checks = list_script_checks(test=" && ".join(["jest", *commands, "last"]))
    assert [(c.name, c.skip_reason) for c in checks[:-1]] == [(c, reason) for c in commands]
    assert not reason or checks[-1].script == "last"


def test_script_that_compares_with_the_commit_never_runs():
    base = {"package.json": format_package(test="jest && sh a.sh"), "a.sh": "git diff --quiet"}
    assert [check.skip_reason for check in list_checks(base, [Node()])] == ["needs_commit"]


def test_check_runs_after_the_build_but_not_after_other_linters():
    _, smoke = list_script_checks(test="xo && npm run build && jest && node a.js", build="tsup")
    assert "npm run build" in smoke.script
    assert "xo" not in smoke.script


def test_workspaces_that_are_suites_do_not_run_again():
    root = {"workspaces": ["a"], "scripts": {"test": "tsc -b && npm test --workspaces"}}
    base = {"package.json": json.dumps(root), "a/package.json": format_package(test="xo && jest")}
    assert list_names(list_checks(base, [Node("a")])) == ["tsc -b", "cd a && xo"]


def test_steps_come_from_the_base():
    base = {"package.json": format_package(test="xo && jest")}
    (check,) = list_checks(base, [Node()], {"package.json": format_package(test="tsd && jest")})
    assert (check.name, check.replacement) == ("xo", None)


def test_step_follows_a_moved_file():
    base = {"package.json": format_package(test="jest && node a.js"), "a.js": ""}
    patch = {"package.json": format_package(test="jest && node b.js"), "a.js": None, "b.js": ""}
    (check,) = list_checks(base, [Node()], patch)
    assert (check.name, check.replacement.name) == ("node a.js", "node b.js")


@pytest.mark.parametrize(("command", "expected"), [("npm test", ["xo"]), ("npx jest", [])])
def test_test_command_replaces_the_scripts(command, expected):
    base = {"package.json": format_package(test="xo && jest"), "Makefile": "test:\n\tmypy\n"}
    suite = for_command(command, None, [Node()])
    assert list_names(list_checks(base, [suite], test_command=command)) == expected


@pytest.mark.parametrize(
    ("makefile", "expected"),
    [
        ("test:\n\t@mypy . && \\\n\t  pytest\n\t-flake8\n\t# note\n", ["mypy ."]),
        ("PY ?= python\nRUN = $(PY) -m\ntest:\n\t$(RUN) pytest\n\t$(RUN) mypy", ["python -m mypy"]),
        ("test: lint install\nlint:\n\truff check\ninstall:\n\tcp a /b\n\t./b\n", ["ruff check"]),
        ("check:\n\t$(MAKE) lint check\nlint: ; ruff check\n", ["ruff check"]),
        ("test:\n\t$(info hi)\n\tgo clean -testcache && go test -race ./...\n", []),
        ("deploy:\n\t./push\nlint:\n\truff check\n", []),
        ("define a\ntest:\n\tmypy\nendef\n", []),
    ],
)
def test_steps_of_the_makefile(makefile, expected):
    assert list_names(list_checks({"Makefile": makefile}, [Python()])) == expected


def test_conditional_step_of_the_makefile_never_runs():
    base = {"Makefile": "test:\nifdef CI\n\tmypy\nendif\n\truff check\n"}
    assert [check.skip_reason for check in list_checks(base, [Python()])] == ["conditional", None]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a.go", "b/b_test.go"], ["go build ./...", "go vet . ./b"]),
        (["testdata/a.go", "tool/a.go", "_old/a.go"], ["go build ./..."]),
        (["README.md"], []),
    ],
)
def test_go_packages(paths, expected):
    base = {"go.mod": "", "tool/go.mod": ""}
    assert list_names(list_checks(base, [Go()], dict.fromkeys(paths, "package a\n"))) == expected


@pytest.mark.parametrize(
    ("path", "text", "is_checked"),
    [
        ("a.py", "f(", True),
        ("a.py", "f()", False),
        ("tests/test_a.py", "f(", True),
        ("tests/cases/invalid.py", "f(", False),
        ("templates/a.py", "f(", False),
        ("a.js", "f(", True),
        ("flow/a.js", "f(", False),
        ("a.go", "f(", False),  # no Go toolchain is set up
    ],
)
def test_files_whose_syntax_is_checked(path, text, is_checked):
    checks = list_checks({"flow/.flowconfig": ""}, [Python(), Node()], {path: text})
    assert [check.parsed_file for check in checks] == ([path] if is_checked else [])


async def evaluate_check(check, patched_result, base_result=None):
    """A result is an exit code and an output. With no `base_result`, the base must not run."""

    async def execute_run(request):
        exit_code, output = base_result if request.side == BASE else patched_result
        if request.check.replacement and request.side != BASE:
            exit_code = 1
        return CheckRun(request, exit_code, output, 1.0, timed_out=exit_code == TIMEOUT)

    evidence = Evidence(analyze_patch(create_change({}, {"a.go": ""}), {}), checks=(check,))
    rules = [rule for rule in RULES if rule.evaluate is check_failures.evaluate_evidence]
    return (await collect_evidence(evidence, execute_run, rules))[1]


@pytest.mark.parametrize(
    ("patched_result", "base_result", "status"),
    [
        ((0, ""), None, "passed"),
        ((1, "error"), (0, ""), "failed"),
        ((1, "a.go:1: new"), (1, "a.go:1: old"), "already_failing"),
        ((127, ""), (127, ""), "not_run"),
        ((127, "smoke.sh: not found"), (0, ""), "failed"),
        ((TIMEOUT, ""), (TIMEOUT, ""), "not_run"),
        ((TIMEOUT, "checking"), (0, ""), "failed"),
        ((1, ""), (TIMEOUT, ""), "not_run"),
        ((1, ""), (127, ""), "not_run"),
        ((1, "python: No module named mypy"), (1, ""), "not_run"),
        ((1, "python: No module named shop"), (0, ""), "failed"),
    ],
)
async def test_status_of_a_check(patched_result, base_result, status):
    findings = await evaluate_check(Check("lint", Go(), ""), patched_result, base_result)
    assert [check.status for check in findings.checks] == [status]
    assert [v.kind for v in findings.violations] == ["check_failure"] * (status == "failed")
    assert status == "passed" or findings.checks[0].output


async def test_skipped_check_does_not_run():
    findings = await evaluate_check(Check("npm publish", Node(), "", "publishes"), None)
    assert [check.status for check in findings.checks] == ["not_run"]


async def test_replacement_passes_with_a_warning():
    check = Check("node a.js", Node(), "", replacement=Check("node b.js", Node(), ""))
    findings = await evaluate_check(check, (0, ""))
    assert [(c.name, c.status) for c in findings.checks] == [("node b.js", "passed")]
    assert [v.severity for v in findings.violations] == ["warning"]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("./a.go:9:2: unreachable code", []),
        ("b.go:1:1: unreachable code\n./a.go:7:2: self-assignment of x", [("a.go", 7)]),
        ("b.go:1:1: unreachable code\n./a.go:8:2: unreachable code", [("a.go", 8)]),
    ],
)
async def test_only_new_diagnostics_count(output, expected):
    check = Check("go vet", Go(), "", compares_diagnostics=True)
    findings = await evaluate_check(check, (1, output), (1, "b.go:1:1: unreachable code"))
    assert [(v.file, v.line) for v in findings.violations] == expected


@pytest.mark.parametrize(
    ("path", "old", "new", "line"),
    [
        ("rates.json", "{}", '{\n"a": }', 2),
        ("rates.json", "{}", '{"a": 1,}', 1),
        ("rates.json", "{}", '\ufeff{"a": 1}', None),
        ("rates.json", "{", "{{", None),
        ("rates.json", None, "{", None),
        ("tests/rates.json", "{}", "{", None),
        ("src/fixtures/rates.json", "{}", "{", None),
        ("tsconfig.json", "{}", '{"a": "//", /* b */ "c": [1,], // d\n}', None),
        ("tsconfig.json", "{}", '{"a": 1', 1),
        ("app.toml", "", "a = 1\nb = ", 2),
        ("app.toml", "", "a = {\n  b = 1,\n}", None),
        ("app.yaml", "", "a: 1\nb: c: d", 2),
        ("app.yaml", "", "a: !Ref b\n---\nc: 1", None),
        ("app.yaml", "", "{% if a %}\nb: 1\n{% endif %}", None),
    ],
)
def test_data_file_that_no_longer_parses(path, old, new, line):
    evidence = Evidence(analyze_patch(create_change({path: old}, {path: new}), {}))
    violations = data_syntax.evaluate_evidence(evidence).violations
    assert [(v.kind, v.line) for v in violations] == ([("syntax_error", line)] if line else [])
