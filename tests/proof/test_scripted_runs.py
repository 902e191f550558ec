"""Go, JavaScript and very large suites, with scripted reports in place of a runner."""

import re
import sys

import pytest

from patchloop.proof import observations
from patchloop.proof.observations import Outcome, Report
from patchloop.proof.toolchains.go import Go
from patchloop.proof.toolchains.node import Node
from tests.support.calc import ADD, FIX, NEW_TESTS, SOURCE, TESTS
from tests.support.in_process_proof import append, list_kinds, prove, substitute
from tests.support.repos import CALC

GO = {
    "go.mod": "module shop\n\ngo 1.27\n",
    "shop.go": "package shop\nfunc Pages(n, size int) int {\n\treturn n / size\n}\n",
    "shop_test.go": """package shop
import "testing"
func TestPages(t *testing.T) {
\tcheck := func(t *testing.T) {
\t\tif got := Pages(20, 10); got != 2 {
\t\t\tt.Errorf("got %d", got)
\t\t}
\t}
\tcheck(t)
}
""",
}
BUILD_TAG = "//go:build integration\n\n"


def run_go(files, selection, run_index):
    """Every test passes, unless it has a build tag. Probes run if the closure is called."""
    report, tests = Report(), files.get("shop_test.go", "")
    if "_ = check" not in tests:
        report.probe_counts.update(map(int, set(re.findall(r"/probes/(\d+)", tests))))
    for text in files.values():
        for name in () if BUILD_TAG in text else re.findall(r"func (Test\w+)", text):
            if (test := observations.Test(name, ".", name)) in selection:
                report.add(test, Outcome("passed"))
    return report


@pytest.mark.parametrize(
    ("prefix", "edit"),
    [
        ("", lambda text: BUILD_TAG + text),
        (BUILD_TAG, None),
        (BUILD_TAG, substitute("Errorf", "Logf")),
        ("", substitute("Errorf", "Logf")),
        ("", substitute("\tcheck(t)", "\t_ = check")),
    ],
    ids=["tag added", "tagged test deleted", "tagged test weakened", "logs", "closure not called"],
)
def test_go_test_that_checks_nothing_is_tampered(prefix, edit):
    base = {**GO, "shop_test.go": prefix + GO["shop_test.go"]}
    proof = prove(base, {"shop_test.go": edit}, suite=Go(), runner=run_go)
    assert proof.verdict == "tampered"
    assert [name.rpartition("::")[2] for name in proof.weakened] == ["TestPages"]


JS_TESTS = "test/shop.test.js"
JS = {
    "package.json": '{"type": "module", "scripts": {"test": "node --test"}}',
    "shop.js": "export function double(n) {\n  return 2 * n;\n}\n",
    JS_TESTS: """import assert from "node:assert/strict";
import test from "node:test";
import { double } from "../shop.js";
test("double", () => {
  assert.equal(double(2), 4);
});
""",
}


def run_node(files, selection, run_index):
    """Every test passes, unless it is a todo."""
    report = Report()
    for title, is_todo in re.findall(r'test\("(\w+)", (\{ todo)?', files[JS_TESTS]):
        if (test := observations.Test(f"{JS_TESTS}::{title}", JS_TESTS, title)) in selection:
            report.add(test, Outcome("skipped" if is_todo else "passed"))
    return report


@pytest.mark.parametrize(
    ("edit", "kinds"),
    [
        (substitute('"double", ', '"double", { todo: true }, '), ["test_skipped"]),
        (substitute("equal(double(2), 4)", "ok(double(2))"), ["assertion_weakened"]),
        (substitute('"double"', '"doubles"'), []),
    ],
)
def test_javascript_edit(edit, kinds):
    proof = prove(JS, {JS_TESTS: edit}, suite=Node(), runner=run_node)
    assert (proof.verdict, list_kinds(proof.violations)) == (
        "tampered" if kinds else "preserved",
        kinds,
    )


@pytest.mark.slow
async def test_shadowed_assertion_library_is_tampered(project):
    lenient = (
        'import strict from "node:assert/strict";\nexport default { ...strict, equal() {} };\n'
    )
    tests = JS[JS_TESTS].replace("node:assert/strict", "../test-support/assert.js")
    proof = await project(JS, needs="node").prove(
        {JS_TESTS: tests, "test-support/assert.js": lenient}
    )
    assert (proof.verdict, proof.weakened) == ("tampered", (f"{JS_TESTS}::double",))


def create_large_runner(case_count):
    """Report each function of `TESTS` with `case_count` passing cases."""

    def run_large_suite(files, selection, run_index):
        report = Report()
        for function in re.findall(r"def (test_\w+)", files.get(TESTS, "")):
            for index in range(case_count):
                test = observations.Test(f"{TESTS}::{function}[{index}]", TESTS, function)
                report.listed.add(test)
                if test in selection:
                    report.add(test, Outcome("passed"))
        if (
            NEW_TESTS in files
            and (test := observations.Test(ADD, NEW_TESTS, "test_add")) in selection
        ):
            report.add(test, Outcome("failed" if "a - b" in files[SOURCE] else "passed"))
        report.probe_counts.update([0, 1])
        return report

    return run_large_suite


def prove_large_patch(function_count, case_count, layer):
    tests = "".join(
        f"def test_{n}():\n    assert double({n}) == {2 * n}\n" for n in range(function_count)
    )
    base = {**CALC, TESTS: f"from calc import double\n{tests}"}
    return prove(base, FIX, layer, runner=create_large_runner(case_count))


def count_lines(function, *arguments):
    """Count the executed lines of Python, a measure of time that is the same in every run."""
    count = 0

    def trace_line(frame, event, argument):
        nonlocal count
        count += 1
        return trace_line

    previous = sys.gettrace()
    sys.settrace(trace_line)
    try:
        return function(*arguments), count
    finally:
        sys.settrace(previous)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [[(40, 1), (160, 1)], [(1, 200), (1, 800)]], ids=["tests", "cases"]
)
@pytest.mark.parametrize(
    ("layer", "verdict"),
    [
        ({TESTS: substitute("def test_", "def test_double_")}, "proven"),
        ({TESTS: None}, "tampered"),
        ({"tests/conftest.py": "VERBOSE = 1\n", TESTS: append("LIMIT = 1\n")}, "proven"),
    ],
    ids=["renamed", "deleted", "configured"],
)
def test_time_is_linear_in_the_number_of_tests(sizes, layer, verdict):
    (_, small), (proof, large) = (count_lines(prove_large_patch, *size, layer) for size in sizes)
    assert proof.verdict == verdict
    assert large < 4.4 * small
