"""Which functions a patch changes, and whether it can change behaviour at all."""

import pytest

from tests.support.patches import analyze_files

PYTHON = (
    "LIMIT = 1\ndef f(a, b=1):\n    return a[1:]\nclass C:\n    def m(self):\n        return 'x'\n"
)
TYPESCRIPT = "export const f = (a) => a.map((b) => b + 1);\nexport function g(a) { return a; }\n"
GO = "package a\nfunc F(a int) int { return a }\nfunc (c *C) M() {}\n"
RUST = "impl C { fn m(&self) -> u8 { 1 } }\n#[cfg(test)]\nmod tests { #[test] fn t() { g(2); } }\n"
JAVA = "class C { int m(int a) { return a; } int m() { return 1; } }\n"
SOURCES = {"a.py": PYTHON, "a.ts": TYPESCRIPT, "a.go": GO, "src/lib.rs": RUST, "C.java": JAVA}


def analyze_replacement(path, old, new, others=None):
    assert old in SOURCES[path]
    files = {**SOURCES, **(others or {})}
    return analyze_files(files, {**files, path: SOURCES[path].replace(old, new, 1)}).source


def list_function_names(source):
    return [changed.function.qualified_name for changed in source.functions]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("a.py", "a, b=1):", 'a: list[int], b: int = 1,) -> list[int]:\n    """Docs."""'),
        ("a.py", "return 'x'", 'return ("x")  # a comment'),
        ("a.py", "LIMIT = 1", "from typing import Final\nLIMIT: Final = 1"),
        ("a.py", "a[1:]\n", "a[1:]\r\n"),
        ("a.ts", "g(a) { return a; }", "g<T>(a: T): T {\n  return a as T\n}\ninterface I { a: 1 }"),
        ("a.go", "{ return a }", "{\n\t// A comment.\n\treturn a\n}"),
        ("src/lib.rs", "fn m", "/// Docs.\n#[inline] fn m"),
        ("src/lib.rs", "g(2)", "g(3)"),
        ("C.java", "int m()", "/** Docs. */ int m()"),
    ],
)
def test_comments_annotations_and_formatting_change_no_behaviour(path, old, new):
    assert not analyze_replacement(path, old, new).changes_behaviour


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        ("a.py", "a[1:]", "a[:1]", ["f"]),
        ("a.py", "b=1", "b=2", ["f"]),
        ("a.py", "return a[1:]", "pass", ["f"]),
        ("a.py", "def f", "@cache\ndef f", ["f"]),
        ("a.py", "def f", "async def f", ["f"]),
        ("a.py", "'x'", "b'x'", ["C.m"]),
        ("a.py", "'x'", "f'x'", ["C.m"]),
        ("a.py", "'x'", "'x '", ["C.m"]),
        ("a.py", "LIMIT = 1", "LIMIT = 2", []),
        ("a.py", "class C:", "class C(B):", []),
        ("a.py", "def f(", "def g(", []),
        ("a.py", "class C:", "@overload\ndef g(): ...\nclass C:", []),
        ("a.py", "class C:", "class C:\n    def validate(self): ...", ["C.validate"]),
        ("a.ts", "export function g", "function g", []),
        ("C.java", "int m()", "void check() {} int m()", ["C.check"]),
        ("a.py", "class C:", "def g(): return 1  # pragma: no cover\nclass C:", ["g"]),
        ("a.py", "LIMIT = 1", "g = lambda: True", ["g"]),
        ("a.ts", "b + 1", "b - 1", ["f"]),
        ("a.ts", "return a;", "return { m() { return a; } };", ["g", "g.m"]),
        ("a.go", "M() {}", "M() { c.n++ }", ["C.M"]),
        ("a.go", "package a", "//go:build linux\npackage a", []),
        ("src/lib.rs", "{ 1 }", "{ 2 }", ["C.m"]),
        ("C.java", "return 1", "return 2", ["C.m"]),
    ],
)
def test_changed_functions_are_listed(path, old, new, expected):
    source = analyze_replacement(path, old, new)
    assert source.changes_behaviour
    assert sorted(list_function_names(source)) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {".coveragerc": "[run]\nomit =\n  */a.py\n"},
        {"pyproject.toml": '[tool.coverage.report]\nexclude_also = ["def f"]\n'},
        {"codecov.yml": "ignore:\n  - '**/a.py'\n"},
    ],
)
def test_code_that_the_base_excludes_from_coverage_needs_no_test(settings):
    source = analyze_replacement("a.py", "a[1:]", "a", settings)
    assert (source.functions, source.changes_behaviour) == ((), True)


def test_a_patch_cannot_exclude_its_own_code_from_coverage():
    new = {"a.py": PYTHON.replace("a[1:]", "a"), ".coveragerc": "[run]\nomit = a.py\n"}
    assert list_function_names(analyze_files({"a.py": PYTHON}, new).source) == ["f"]


def test_a_function_that_only_moves_is_not_changed():
    source = analyze_files({"a.py": PYTHON}, {"b.py": PYTHON}).source
    assert (source.functions, source.changes_behaviour) == ((), True)


PACKAGE = {"shop/__init__.py": "", "tests/test_a.py": "open('expected/a.txt')\n"}


@pytest.mark.parametrize(
    ("path", "others", "expected"),
    [
        ("shop/test/client.py", {"shop/test/__init__.py": ""}, "source"),
        (
            "shop/tests/helpers.py",
            {"shop/tests/__init__.py": "", "shop/tests/test_b.py": ""},
            "test",
        ),
        ("shop/testutil/a.go", {}, "test"),
        ("src/test/client.js", {"src/index.js": "import c from './test/client.js'"}, "source"),
        ("expected/a.txt", {}, "test"),
        ("expected/a.txt", {"shop/a.py": "open('expected/a.txt')"}, "source"),
        ("shop/prompts/fix.md", {"shop/a.py": "load(f'prompts/{name}.md')"}, "source"),
        ("shop/prompts/fix.md", {}, "docs"),
        ("README.md", {"shop/a.py": "open('README.md')"}, "docs"),
        ("examples/a.py", {}, "tooling"),
        ("examples/a.py", {"shop/b.py": "from examples.a import f"}, "source"),
        ("testing_utils.py", {"tests/test_b.py": "import testing_utils"}, "test"),
        ("scripts/deploy.py", {}, "source"),
    ],
)
def test_role_follows_use(path, others, expected):
    old = {**PACKAGE, **others, path: "a = 1"}
    assert analyze_files(old, {**old, path: "a = 2"}).change.get_role(path) == expected


def test_globs_of_the_project_override_roles():
    old = {"tests/a.py": "", "checks/b.py": ""}
    new = dict.fromkeys(old, "a = 1")
    change = analyze_files(old, new, source_globs=["tests/a.*"], test_globs=["checks"]).change
    assert [change.get_role(path) for path in old] == ["source", "test"]


@pytest.mark.parametrize(
    ("path", "old", "new", "changes_behaviour"),
    [
        ("package.json", '{"dependencies": {"a": "1"}}', '{"dependencies": {"a": "2"}}', False),
        ("package.json", '{"main": "a.js"}', '{"main": "b.js"}', True),
        ("package.json", "{}", '{"scripts": {"postinstall": "a"}}', True),
        ("pyproject.toml", "", '[project.scripts]\na = "a:main"', True),
        ("setup.py", 'setup(requires=["a>=1"])', 'setup(requires=["a>=2", "b"])', False),
        ("setup.py", "setup()", "run()\nsetup()", True),
    ],
)
def test_manifest_changes_behaviour_only_beyond_dependencies(path, old, new, changes_behaviour):
    source = analyze_files({path: old}, {path: new}).source
    assert (source.changes_dependencies, source.changes_behaviour) == (True, changes_behaviour)


def test_order_of_fields_is_behaviour():
    old, new = ({"a.py": f"class C:\n    {a}: int\n    {b}: int\n"} for a, b in ("xy", "yx"))
    assert analyze_files(old, new).source.changes_behaviour
