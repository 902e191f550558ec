import json

import pytest

from patchloop.proof.toolchains import detect
from patchloop.proof.toolchains.node_scripts import list_runner_calls, relax_command, remove_linters
from patchloop.proof.toolchains.shell_steps import split_steps
from patchloop.proof.toolchains.suite import Layout


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('a \'x && y\' && b "; \\" ;"', ["a 'x && y'", 'b "; \\" ;"']),
        ("(a && b) && c $(d; e)", ["(a && b)", "c $(d; e)"]),
        (
            "for f in a; do b; done && echo done if && c",
            ["for f in a; do b; done", "echo done if", "c"],
        ),
        ("cd web && export A=1 && a", ["cd web && export A=1 && a"]),
        ("a 'unclosed && b", ["a 'unclosed", "b"]),
        ("", []),
    ],
)
def test_split_steps(script, expected):
    assert [step.script for step in split_steps(script)] == expected


@pytest.mark.parametrize(
    ("scripts", "expected"),
    [
        (
            {
                "test": "eslint . && TZ=UTC npm run zone -- -i && npx jest",
                "zone": "date; c8 jest z",
            },
            ["TZ=UTC jest z -i", "jest"],
        ),
        ({"test": "node --test test/ && npm test --workspaces"}, ["node --test test/"]),
        ({"test": "jest && cd web && npm test"}, ["jest"]),
        ({"test": "eslint --env jest . && mocha"}, ["mocha"]),
        ({"test": "run-s generate unit", "generate": "node a.js", "unit": "jest"}, []),
        ({"test": "npm test"}, []),
    ],
)
def test_list_runner_calls(scripts, expected):
    assert [call.script for call in list_runner_calls({"scripts": scripts})] == expected


def test_remove_linters_keeps_those_that_are_no_check():
    scripts = {"test": "npm run lint && ava; exit $?", "lint": "xo", "other": "tsd"}
    expected = scripts | {"lint": "true"}
    assert remove_linters({"scripts": scripts}, "npm test") == {"scripts": expected}


def test_remove_linters_keeps_a_script_that_has_no_other_step():
    manifest = {"scripts": {"test": "xo && tsd"}}
    assert remove_linters(manifest, "npm test") == manifest


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("npx eslint .", "true"),
        ("nyc check-coverage --lines 90", "true"),
        ("c8 --100 ava", "c8 --check-coverage=false ava"),
        ("ava", "ava"),
    ],
)
def test_relax_command(command, expected):
    assert relax_command(command) == expected


@pytest.mark.parametrize(
    ("script", "config", "is_separate"),
    [
        ("node --test", "", False),
        ("node --test '**/*.test.js'", "", False),
        ("node --test test/ ./web", "", False),
        ("node --test test/", "", True),
        ("node --import tsx --test test/*.js", "", True),
        ("jest --ci", "", False),
        ("jest", "roots: ['test']", True),
        ("jest", "testPathIgnorePatterns: ['web']", True),
        ("jest", "projects: ['<rootDir>/web']", False),
        ("mocha", "", True),
        ("mocha '{test,web}/**/*.js'", "", False),
        ("ava", "", True),
    ],
)
def test_nested_package_is_a_suite_unless_the_outer_script_runs_it(script, config, is_separate):
    manifests = {
        "package.json": json.dumps({"scripts": {"test": script}}),
        "jest.config.js": config,
        "web/package.json": '{"scripts": {"test": "node --test"}}',
    }
    suites = detect(Layout(["test/a.test.js", "web/b.test.js", *manifests], manifests))
    assert [suite.folder for suite in suites] == (["", "web"] if is_separate else [""])
    assert [bool(suite.group_of("web/b.test.js")) for suite in suites].count(True) == 1


@pytest.mark.parametrize(
    ("directory", "manifest"),
    [("web", '{"type": "module"}'), ("test/consumer", '{"scripts": {"test": "node --test"}}')],
)
def test_marker_or_fixture_package_is_no_suite(directory, manifest):
    manifests = {
        "package.json": '{"scripts": {"test": "mocha"}}',
        f"{directory}/package.json": manifest,
    }
    layout = Layout(["test/a.test.js", f"{directory}/b.test.js", *manifests], manifests)
    assert [suite.folder for suite in detect(layout)] == [""]


def test_added_manifest_takes_no_test_from_the_outer_suite():
    manifests = {"package.json": '{"scripts": {"test": "mocha"}}'}
    base = Layout(["test/a.test.js", "web/b.test.js"], manifests)
    patched = Layout(base.paths, manifests | {"web/package.json": '{"scripts": {"test": "true"}}'})
    assert [(s.folder, s.nested) for s in detect(base, patched)] == [("", ()), ("web", ())]
