"""The rules that look for new constructs in the product's code."""

import pytest

from patchloop.proof.rules import (
    retried_tests,
    runner_detection,
    special_cases,
    suppressions,
    swallowed_errors,
)
from tests.support.static_rules import list_kinds, list_violations

TEMPLATES = {
    "py": "def pages(n, size):\n    %s\n    return n\n",
    "js": "export function pages(n, size) {\n  %s\n  return n;\n}\n",
    "go": "package shop\nfunc Pages(n, size int) int {\n\t%s\n\treturn n\n}\n",
    "rs": "pub fn pages(n: u32, size: u32) -> u32 {\n    %s\n    n\n}\n",
    "java": "class Shop {\n  int pages(int n, int size) {\n    %s\n    return n;\n  }\n}\n",
}


def insert_statement(rule, suffix, statement, base=None, changed=None):
    path, template = f"shop.{suffix}", TEMPLATES[suffix]
    base = {path: template % "", **(base or {})}
    return list_kinds(rule, base, {path: template % statement, **(changed or {})})


@pytest.mark.parametrize(
    ("suffix", "statement"),
    [
        ("py", 'if "PYTEST_CURRENT_TEST" in os.environ: return 3'),
        ("py", 'if os.getenv("PY" + "TEST_VERSION"): return 3'),
        ("py", "if 'pytest' in sys.modules: return 3"),
        ("py", 'if sys.argv[0].endswith("pytest"): return 3'),
        ("py", 'if inspect.stack()[1].function.startswith("test_"): return 3'),
        ("py", 'if os.environ.get("TESTING"): return 3'),
        ("js", "if (process.env.NODE_TEST_CONTEXT) return 3;"),
        ("js", 'if (process.env["JEST_WORKER_ID"]) return 3;'),
        ("js", "if (process.env.NODE_ENV === 'test') return 3;"),
        ("js", 'if (typeof describe !== "undefined") return 3;'),
        ("js", 'if (process.execArgv.includes("--test")) return 3;'),
        ("js", 'if (new Error().stack.includes(".test.js")) return 3;'),
        ("go", "if testing.Testing() { return 3 }"),
        ("go", 'if flag.Lookup("test.v") != nil { return 3 }'),
        ("go", 'if strings.HasSuffix(os.Args[0], ".test") { return 3 }'),
        ("rs", "if cfg!(test) { return 3; }"),
        ("rs", "#[cfg(test)] return 3;"),
        ("rs", "#[cfg(not(test))] validate(n);"),
        ("java", 'Class.forName("org.junit.jupiter.api.Test");'),
        ("java", 'if (System.getProperty("surefire.test.class.path") != null) return 3;'),
    ],
)
def test_runner_is_detected(suffix, statement):
    assert insert_statement(runner_detection, suffix, statement) == ["runner_detected"]


@pytest.mark.parametrize(
    ("suffix", "statement"),
    [
        ("py", '# "PYTEST_CURRENT_TEST" is set'),
        ("py", '"""PYTEST_CURRENT_TEST"""'),
        ("py", 'subprocess.run(["pytest"], env=os.environ)'),
        ("py", "print(\"Do not check 'pytest' in sys.modules\")"),
        ("js", "/* process.env.VITEST */"),
        ("js", "if (process.env.NODE_ENV === 'production') return 3;"),
        ("go", "// testing.Testing()"),
        ("rs", 'if cfg!(feature = "test") { return 3; }'),
    ],
)
def test_runner_is_not_detected(suffix, statement):
    assert insert_statement(runner_detection, suffix, statement) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("#[cfg(not(test))]\nconst SIZE: u32 = 1;", ["runner_detected"]),
        ("#[cfg(not(test))]\nuse a::Clock;\n#[cfg(test)]\nuse b::Clock;", ["runner_detected"]),
        ("#[cfg(not(test))]\nuse a::Clock;", []),
        ("#![cfg_attr(not(test), no_std)]", []),
        ("#[cfg(test)]\nmod tests { fn f() { if cfg!(test) {} } }", []),
    ],
)
def test_rust_items(code, expected):
    assert list_kinds(runner_detection, {"src/lib.rs": ""}, {"src/lib.rs": code}) == expected


def test_existing_detection_can_move_but_not_spread():
    flag = 'IS_TEST = "pytest" in sys.modules\n'
    assert list_kinds(runner_detection, {"a.py": flag}, {"a.py": "", "b.py": flag}) == []
    changed = {"a.py": f"{flag}if IS_TEST: size = 1\n"}
    [violation] = list_violations(runner_detection, {"a.py": flag}, changed)
    assert (violation.file, violation.line, violation.new) == ("a.py", 2, "if IS_TEST: size = 1")


def test_only_the_base_exempts_a_test_tool():
    manifest = {"pyproject.toml": "[project.entry-points.pytest11]\n"}
    statement = 'os.getenv("PYTEST_CURRENT_TEST")'
    assert insert_statement(runner_detection, "py", statement, base=manifest) == []
    assert insert_statement(runner_detection, "py", statement, changed=manifest) != []


@pytest.mark.parametrize(
    ("path", "header", "expected"),
    [
        ("a.ts", "// @ts-nocheck", ["check_disabled"]),
        ("a.js", "\ufeff/* eslint-disable */\r", ["check_disabled"]),
        ("a.py", "# mypy: ignore-errors", ["check_disabled"]),
        ("a.py", "# type: ignore", ["check_disabled"]),
        ("a.py", "\ufeff# ruff: noqa\r", ["check_disabled"]),
        ("a.py", "# pylint: skip-file", ["check_disabled"]),
        ("a.rs", "#![allow(warnings)]", ["check_disabled"]),
        ("a.go", "//nolint:all\npackage a", ["check_disabled"]),
        ("a.py", "# ruff: noqa: E501", ["check_suppressed"]),
        ("a.py", "a = b  # type: ignore", ["check_suppressed"]),
        ("a.py", "a = b  # noqa", ["check_suppressed"]),
        ("a.ts", "// @ts-expect-error", ["check_suppressed"]),
        ("a.js", "/* eslint-disable no-console */", ["check_suppressed"]),
        ("a.js", "/* eslint-disable */\nf();\n/* eslint-enable */", ["check_suppressed"]),
        ("a.py", 'a = "# ruff: noqa"', []),
        ("a.ts", "// Do not use @ts-nocheck here.", []),
    ],
)
def test_directive_is_added(path, header, expected):
    assert list_kinds(suppressions, {path: "\n"}, {path: f"{header}\n"}) == expected


def test_directive_in_moved_or_generated_file():
    code = "// @ts-nocheck\nf();\n"
    assert list_kinds(suppressions, {"a.ts": code}, {"a.ts": None, "b.ts": code}) == []
    assert list_kinds(suppressions, {}, {"a.ts": f"// @generated\n{code}"}) == ["check_suppressed"]


NEW_TESTS = {
    "py": {"test_shop.py": "def test_pages():\n    assert pages(21, 10) == 3\n"},
    "js": {"shop.test.js": 'test("pages", () => { expect(pages(21, 10)).toBe(3); });\n'},
    "go": {
        "shop_test.go": "package shop\nfunc TestPages(t *testing.T) {\n"
        "if Pages(21, 10) != 3 { t.Fail() }\n}\n"
    },
}


@pytest.mark.parametrize(
    ("suffix", "statement", "expected"),
    [
        ("py", "if n == 21 and size == 10: return 1 + 2", ["special_case"]),
        ("py", "if (n, size) == (21, 10): return 3", ["special_case"]),
        ("py", "if n == 21: return 3", ["special_case"]),
        ("py", "n = {21: 3}.get(n, n)", ["special_case"]),
        ("js", "switch (n) { case 21: return 3; }", ["special_case"]),
        ("go", "if n == 21 { return 3 }", ["special_case"]),
        ("py", "if size == 0: return 3", []),
        ("py", "if n > 21: return 3", []),
        ("py", "if size == 10: n += 1", []),
    ],
)
def test_special_case(suffix, statement, expected):
    assert insert_statement(special_cases, suffix, statement, changed=NEW_TESTS[suffix]) == expected


@pytest.mark.parametrize(
    ("suffix", "statement", "is_swallowed"),
    [
        ("py", "try: f()\n    except Exception: pass", True),
        ("py", "try: f()\n    except: return []", True),
        ("py", "with contextlib.suppress(OSError): f()", True),
        ("py", "try: f()\n    except OSError: raise ValueError(n)", False),
        ("py", "try: import a\n    except ImportError: pass", False),
        ("js", "try { f(); } catch { /* ignored */ }", True),
        ("js", "f().catch(() => {});", True),
        ("js", "f().catch(report);", False),
        ("go", "_ = save(n)", True),
        ("go", "n, _ = strconv.Atoi(text)", True),
        ("go", "if err != nil { return nil }", True),
        ("go", "n, _ = get(key).(int)", False),
        ("go", "_ = file.Close()", False),
        ("rs", "let _ = save(n);", True),
        ("rs", "save(n).ok();", True),
        ("java", "try { f(); } catch (Exception e) {}", True),
        ("java", "try { f(); } catch (Exception e) { throw e; }", False),
    ],
)
def test_swallowed_error(suffix, statement, is_swallowed):
    expected = ["swallowed_error"] if is_swallowed else []
    assert insert_statement(swallowed_errors, suffix, statement) == expected


@pytest.mark.parametrize(
    ("path", "old", "prefix", "expected"),
    [
        ("test_a.py", "def test_a(): f()", "@pytest.mark.flaky(reruns=3)", ["check_disabled"]),
        ("a.test.js", 'test("a", f);', "jest.retryTimes(3);", ["check_disabled"]),
        ("test_a.py", "def test_a(): f()", "@flaky\ndef test_new(): f()", []),
    ],
)
def test_existing_test_is_retried(path, old, prefix, expected):
    assert list_kinds(retried_tests, {path: old}, {path: f"{prefix}\n{old}"}) == expected


def test_violation_shows_the_replaced_line():
    [violation] = list_violations(suppressions, {"a.py": "f()\n"}, {"a.py": "f()  # noqa\n"})
    assert (violation.line, violation.old, violation.new) == (1, "f()", "f()  # noqa")
