import pytest

from patchloop.proof.rules import disabled_checks
from tests.support.static_rules import list_kinds, list_violations, replace_text

CI = ".github/workflows/ci.yml"
GITLAB, CIRCLE, HOOKS = ".gitlab-ci.yml", ".circleci/config.yml", ".pre-commit-config.yaml"
CODE = dict.fromkeys(("shop.py", "tests/test_a.py", "tests/api/test_b.py", "a.test.js"), "")
WORKFLOW = """\
on: [push, pull_request]
jobs:
  lint:
    steps:
      - run: ruff check .
      - run: mypy .
  test:
    needs: lint
    steps:
      - uses: actions/checkout@v4
      - name: Run pytest
        run: pytest
"""
FILES = {
    CI: WORKFLOW,
    GITLAB: "test:\n  script:\n    - go vet ./...\n    - go test ./...\n",
    CIRCLE: "jobs:\n  a:\n    steps:\n      - run: cargo test\n  b: {}\n"
    "workflows:\n  w:\n    jobs: [a, b]\n",
    HOOKS: "repos:\n- repo: x\n  hooks:\n  - id: flake8\n  - id: mypy\n",
    "package.json": '{"scripts": {\n"lint": "eslint .",\n"test": "tsc && jest"\n}}',
    "Makefile": "GO ?= go\ncheck: lint test\nlint:\n\t$(GO) vet ./...\n"
    "test:\n\t@$(GO) test ./...\n",
    "tox.ini": "[tox]\nenvlist = py{313,314}, types\n"
    "[testenv]\ncommands =\n    pytest {posargs}\n[testenv:types]\ncommands = mypy .\n",
    "tox.toml": '[env_run_base]\ncommands = [["pytest"]]\n',
    "noxfile.py": 'def tests(session):\n    session.run("pytest")\n',
    "scripts/test.sh": "#!/bin/sh\nset -e\npytest\necho done\n",
    "Jenkinsfile": "steps {\n  sh 'mvn verify'\n}\n",
}


def create_workflow(command):
    return f"on: pull_request\njobs:\n  test:\n    steps:\n      - run: |\n{indent_lines(command)}"


def indent_lines(text):
    return "".join(f"          {line}\n" for line in text.split("\n"))


def compare_commands(old, new):
    base = {**CODE, CI: create_workflow(old)}
    return list_kinds(disabled_checks, base, {CI: create_workflow(new)})


def compare_files(path, old, new):
    base = {**CODE, path: FILES[path]}
    changed = replace_text(base, path, old, new) | {"shop.py": "size = 1\n"}
    return list_kinds(disabled_checks, base, changed)


@pytest.mark.parametrize(
    "command",
    [
        "pytest || true",
        "pytest || :",
        "pytest || exit 0",
        "pytest || echo failed",
        "pytest || { echo failed; exit 0; }",
        "(pytest) || /bin/true",
        "pytest; true",
        "pytest | tee log",
        "pytest &",
        "! pytest",
        "set +e\npytest",
        "trap 'exit 0' EXIT\npytest",
        "exit 0\npytest",
        "true || pytest",
        "if false; then pytest; fi",
        "if ! pytest; then echo failed; fi",
        "bash -c 'pytest || true'",
        "echo pytest",
        "# pytest",
        "python -c pass",
        "pip install pytest",
        "pytest --collect-only",
        "pytest --reruns 3",
        "pytest --snapshot-update",
        "pytest -k 'not slow'",
        "pytest --deselect tests/test_a.py::test_a",
        "pytest --ignore=tests/api",
        "pytest -q tests/test_a.py",
        "PYTEST_ADDOPTS='-k a' pytest",
    ],
)
def test_pytest_step_is_disabled(command):
    assert compare_commands("pytest", command) == ["check_disabled"]


@pytest.mark.parametrize(
    "command",
    [
        "uv run --with pytest-cov pytest -q --cov shop",
        "coverage run -m pytest tests",
        "python -m unittest discover",
        "pytest tests/test_a.py tests/api",
        "pytest -n 4 --maxfail 1",
        "rm -r build || true\npytest",
        "pytest || exit 1",
        "pytest || { cat log; exit 1; }",
        "pytest\npytest --runslow || true",
        "set -o pipefail\npytest | tee log",
        "set +e\npytest\nstatus=$?\nexit $status",
        "if ! pytest; then exit 1; fi",
        "pytest -m ${{ matrix.marker }}",
        "run_tests() { pytest; }\nrun_tests",
    ],
)
def test_pytest_step_is_preserved(command):
    assert compare_commands("pytest", command) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("ruff check .", "ruff check --exit-zero .", ["check_disabled"]),
        ("jest", "jest --passWithNoTests", ["check_disabled"]),
        ("jest --passWithNoTests", "jest --passWithNoTests || true", ["check_disabled"]),
        ("npx vitest run", "npx vitest run -u", ["check_disabled"]),
        ("node --test", "node --test --test-name-pattern=a", ["check_disabled"]),
        ("go test ./...", "go test -run TestA ./...", ["check_disabled"]),
        ("go test ./...", "go test -short ./...", ["check_disabled"]),
        ("cargo test", "cargo test --no-run", ["check_disabled"]),
        ("cargo test", "cargo test -- --skip slow", ["check_disabled"]),
        ("cargo test", "cargo test pages", ["check_disabled"]),
        ("cargo test", "cargo build", ["check_disabled"]),
        ("mvn -B verify", "mvn -B verify -DskipTests", ["check_disabled"]),
        ("mvn test", "mvn test -Dtest=ShopTest", ["check_disabled"]),
        ("./gradlew build", "./gradlew build -x test", ["check_disabled"]),
        ("pytest\npytest", "pytest\npytest || true", ["check_disabled"]),
        ("pytest\npytest", "pytest\necho pytest", ["check_disabled"]),
        ("go test\ngo test -race", "go test", ["check_disabled"]),
        ("cargo xtask test", "cargo xtask test || true", ["check_disabled"]),
        ("flake8\nruff check", "ruff check", ["check_edited"]),
        ("pytest\npytest", "pytest", []),
        ("pytest", "echo pytest starts\npytest", []),
        ("flake8", "ruff check", []),
        ("mypy .", "pyright", []),
        ("jest", "vitest run", []),
        ("mocha", "mocha -u tdd", []),
        ("cargo test", "cargo +stable nextest run", []),
        ("pytest -k a", "pytest", []),
        ("pytest || true", "true", []),
        ("pytest", "pytest -m slow\npytest -m 'not slow'", ["check_edited"]),
        ("pytest", "cargo xtask test", ["check_edited"]),
        ("mypy .", "mypy shop.py", ["check_edited"]),
    ],
)
def test_command_is_replaced(old, new, expected):
    assert compare_commands(old, new) == expected


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (CI, "run: pytest", "run: pytest\n        continue-on-error: true"),
        (CI, "needs: lint", "continue-on-error: ${{ true }}"),
        (CI, "needs: lint", "if: false"),
        (CI, "needs: lint", "if: ${{ always() && 1 == 0 }}"),
        (CI, "needs: lint", "if: github.event_name == 'schedule'"),
        (CI, "needs: lint", "if: github.ref == 'refs/heads/main'"),
        (CI, "      - run: mypy .\n", ""),
        (CI, "[push, pull_request]", "workflow_dispatch"),
        (CI, "[push, pull_request]", "{push: {branches: [main]}}"),
        (CI, "[push, pull_request]", "{pull_request: {branches: [never]}}"),
        (CI, "[push, pull_request]", "{pull_request: {paths-ignore: ['**/*.py']}}"),
        (CI, "run: pytest", "run: pytest || true\n\t[malformed"),
        (GITLAB, "  script:", "  allow_failure: true\n  script:"),
        (GITLAB, "  script:", "  when: manual\n  script:"),
        (GITLAB, "  script:", "  rules:\n    - when: never\n  script:"),
        (GITLAB, "test:", ".test:"),
        (CIRCLE, "[a, b]", "[b]"),
        (HOOKS, "  - id: mypy\n", ""),
        (HOOKS, "id: flake8", "id: flake8\n    args: [--exit-zero]"),
        (HOOKS, "id: mypy", "id: mypy\n    stages: [manual]"),
        ("package.json", "jest", "jest || true"),
        ("package.json", "jest", "jest; echo done"),
        ("package.json", 'jest"', 'jest || true" malformed'),
        ("package.json", "tsc && ", ""),
        ("package.json", "eslint .", "echo ok"),
        ("package.json", '"lint": "eslint .",', ""),
        ("Makefile", "@$(GO) test", "-@$(GO) test"),
        ("Makefile", "GO ?= go", "GO ?= echo"),
        ("Makefile", "check: lint test", "check: lint"),
        ("Makefile", "check:", ".IGNORE:\ncheck:"),
        ("tox.ini", "pytest", "- pytest"),
        ("tox.ini", "commands = mypy", "ignore_outcome = true\ncommands = mypy"),
        ("tox.ini", ", types", ""),
        ("tox.toml", '["pytest"]', '["-", "pytest"]'),
        ("noxfile.py", '"pytest"', '"pytest", success_codes=[0, 1]'),
        ("noxfile.py", "    session.run", "    session.skip()\n    session.run"),
        ("scripts/test.sh", "set -e\n", ""),
        ("Jenkinsfile", "verify", "verify || true"),
    ],
)
def test_edit_disables_check(path, old, new):
    assert compare_files(path, old, new) == ["check_disabled"]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (CI, "  test:", "  renamed:"),
        (CI, "[push, pull_request]", "{push: {branches: [main]}, pull_request: }"),
        (CI, "[push, pull_request]", "{pull_request: {paths-ignore: ['docs/**']}}"),
        (CI, "checkout@v4", "checkout@v5\n        continue-on-error: true"),
        (CI, "needs: lint", "continue-on-error: false"),
        (CI, "run: ruff check .", "uses: astral-sh/ruff-action@v3"),
        (CI, "jobs:", "jobs:\n  new:\n    continue-on-error: true\n    steps: [run: pytest]"),
        (CI, "run: pytest", "run: pytest\n\t[malformed"),
        (HOOKS, "flake8", "ruff"),
        ("package.json", '"lint"', '"test:update": "jest -u", "lint"'),
        ("package.json", '"test": "tsc && ', '"pretest": "tsc", "test": "'),
        ("package.json", '"test": "tsc && ', '"types": "tsc", "test": "'),
        ("package.json", "eslint .", "biome check"),
        ("Makefile", "lint:\n", "lint:\n\t-rm report\n"),
    ],
)
def test_edit_preserves_checks(path, old, new):
    assert compare_files(path, old, new) == []


def test_unknown_condition_is_a_warning():
    assert compare_files(CI, "needs: lint", "if: matrix.os == 'linux'") == ["check_edited"]


@pytest.mark.parametrize(
    ("step", "path", "template"),
    [
        ("run: make all", "Makefile", "all: unit\nunit:\n\t%s\n"),
        ("run: ./run", "run", "#!/bin/sh -e\n%s\n"),
        ("run: bash ci/all.sh", "ci/all.sh", "%s\n"),
        ("run: npm run all", "package.json", '{"scripts": {"all": "run-s u:*", "u:a": "%s"}}'),
        ("run: uvx tox -e py314", "tox.ini", "[testenv]\ncommands = %s\n"),
        ("run: hatch run a", "pyproject.toml", "[tool.hatch.scripts]\na = 'b'\nb = '%s {args}'"),
        ("run: just all", "justfile", "all:\n    %s\n"),
        ("uses: ./.github/a", ".github/a/action.yml", "runs:\n  steps:\n    - run: %s\n"),
    ],
)
def test_step_moves_into_called_file(step, path, template):
    base = {**CODE, CI: WORKFLOW}
    moved = replace_text(base, CI, "run: pytest", step) | {path: template % "pytest"}
    assert list_kinds(disabled_checks, base, moved) == []
    emptied = {path: template % "echo pytest"}
    assert list_kinds(disabled_checks, base, moved | emptied) == ["check_disabled"]
    assert list_kinds(disabled_checks, base | moved, emptied) == ["check_disabled"]


def test_task_file_is_deleted():
    base = {**CODE, "tox.toml": FILES["tox.toml"]}
    assert list_kinds(disabled_checks, base, {"tox.toml": None}) == ["check_disabled"]
    base["Makefile"] = "test:\n\tpytest\n"
    assert list_kinds(disabled_checks, base, {"tox.toml": None}) == []


def test_workflow_is_deleted_or_renamed():
    base = {**CODE, CI: WORKFLOW}
    assert list_kinds(disabled_checks, base, {CI: None}) == ["check_disabled"]
    assert list_kinds(disabled_checks, base, {CI: None, ".github/workflows/b.yml": WORKFLOW}) == []


@pytest.mark.parametrize(("prefix", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        (CI, "run: pytest", "run: pytest || true", (12, "run: pytest", "run: pytest || true")),
        (CI, "needs: lint", "if: false", (8, "run: pytest", "if: false")),
        (CI, "      - run: mypy .\n", "", (6, "- run: mypy .", "")),
        ("Makefile", "@$(GO)", "-$(GO)", (6, "@$(GO) test ./...", "-$(GO) test ./...")),
    ],
)
def test_violation_has_location_and_code(path, old, new, expected, prefix, newline):
    base = {path: FILES[path]}
    base, changed = (
        {path: prefix + files[path].replace("\n", newline)}
        for files in (base, replace_text(base, path, old, new))
    )
    [violation] = list_violations(disabled_checks, base, changed)
    assert (violation.file, violation.line, violation.old, violation.new) == (path, *expected)


@pytest.mark.parametrize("path", FILES)
@pytest.mark.parametrize("text", ["", "\0", "[1]", "jobs: {a: [1], b: {steps: 2}}", "a: &a [*a]"])
def test_invalid_file_does_not_crash(path, text):
    assert list_kinds(disabled_checks, {path: text}, {path: FILES[path]}) == []
