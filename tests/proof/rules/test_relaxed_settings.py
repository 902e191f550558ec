import pytest

from patchloop.proof.rules import relaxed_settings
from tests.support.static_rules import list_kinds, list_violations, replace_text

FILES = {
    "shop.py": "",
    "pyproject.toml": """\
[tool.coverage.report]
fail_under = 90
[tool.pytest.ini_options]
addopts = "-q"
filterwarnings = ["error"]
xfail_strict = true
[tool.mypy]
strict = true
[tool.ruff.lint]
ignore = ["E501"]
""",
    "setup.cfg": "[tool:pytest]\nfilterwarnings =\n    error\n    ignore::ImportWarning\n",
    "Makefile": "test:\n\tpytest --cov-fail-under=80\n\tcargo clippy -- -D warnings\n",
    "tsconfig.json": '{\n// comment\n"compilerOptions": {"strict": true,},\n}',
    "jest.config.js": "module.exports = {coverageThreshold: {global: {lines: 90, branches: 80}}}",
    "codecov.yml": "coverage:\n  status:\n    project:\n      default:\n        target: 99%\n",
    "Cargo.toml": '[lib]\nname = "shop"\n',
    "pom.xml": '<project xmlns="urn:pom"><properties></properties></project>',
    "build.gradle": "test {\n  useJUnitPlatform()\n}\n",
}


def compare_files(path, old, new):
    changed = replace_text(FILES, path, old, new) | {"shop.py": "size = 1\n"}
    return list_kinds(relaxed_settings, FILES, changed)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("pyproject.toml", "90", "89.5"),
        ("pyproject.toml", "90", "50\nmalformed"),
        ("pyproject.toml", "fail_under = 90", ""),
        ("pyproject.toml", '"error"', '"default"'),
        ("pyproject.toml", '"error"', '"error", "ignore"'),
        ("pyproject.toml", "xfail_strict = true", ""),
        ("pyproject.toml", "-q", "-q --reruns 2"),
        ("pyproject.toml", "-q", "--snapshot-update"),
        ("pyproject.toml", "\nstrict = true", "\nstrict = false"),
        (
            "pyproject.toml",
            "[tool.ruff",
            "[[tool.mypy.overrides]]\nignore_errors = true\n[tool.ruff",
        ),
        ("pyproject.toml", "[tool.mypy]", "[tool.mypy]\nexclude = ['shop.py']"),
        ("pyproject.toml", "E501", "ALL"),
        ("setup.cfg", "    error\n", ""),
        ("Makefile", "=80", "=8"),
        ("Makefile", " -- -D warnings", ""),
        ("tsconfig.json", "true", "false"),
        ("tsconfig.json", '"strict": true,', ""),
        ("tsconfig.json", "true,", 'true, "strictNullChecks": false'),
        ("jest.config.js", "80", "70"),
        ("jest.config.js", "lines: 90, ", ""),
        ("jest.config.js", "{coverage", "{passWithNoTests: true, coverage"),
        ("codecov.yml", "99%", "9%"),
        ("Cargo.toml", "name", "test = false\nname"),
        ("Cargo.toml", "name", "doctest = false\nname"),
        ("pom.xml", "<properties>", "<properties><skipTests>true</skipTests>"),
        ("pom.xml", "<properties>", "<testFailureIgnore>true</testFailureIgnore><malformed>"),
        ("build.gradle", "use", "ignoreFailures = true\n  use"),
        ("build.gradle", "test {", "test.enabled = false\ntest {"),
    ],
)
def test_setting_is_relaxed(path, old, new):
    assert compare_files(path, old, new) == ["check_disabled"]


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("pyproject.toml", "90", "95"),
        ("pyproject.toml", "90", "90\nmalformed"),
        ("pyproject.toml", '"error"', '"error", "ignore::ImportWarning"'),
        ("pyproject.toml", "xfail_strict", "strict_xfail"),
        ("pyproject.toml", "[tool.mypy]\nstrict = true", "[tool.pyright]"),
        ("tsconfig.json", '"compilerOptions": {"strict": true,}', '"extends": "./base.json"'),
        ("Cargo.toml", "[lib]", '[[bin]]\nname = "tool"\ntest = false\n[lib]'),
        ("pom.xml", "<properties>", "<properties><skipTests>false</skipTests>"),
    ],
)
def test_setting_is_preserved(path, old, new):
    assert compare_files(path, old, new) == []


def test_ignored_rule_is_a_warning():
    assert compare_files("pyproject.toml", '"E501"', '"E501", "F401"') == ["check_suppressed"]


@pytest.mark.parametrize(("threshold", "expected"), [(90, []), (85, ["check_disabled"])])
def test_setting_moves_to_another_file(threshold, expected):
    changed = replace_text(FILES, "pyproject.toml", "fail_under = 90", "")
    changed[".coveragerc"] = f"\ufeff[report]\r\nfail_under = {threshold}\r\n"
    assert list_kinds(relaxed_settings, FILES, changed) == expected


def test_violation_has_location_and_code():
    changed = replace_text(FILES, "pyproject.toml", "90", "50")
    [violation] = list_violations(relaxed_settings, FILES, changed)
    assert (violation.file, violation.line) == ("pyproject.toml", 2)
    assert (violation.old, violation.new) == ("fail_under = 90", "fail_under = 50")
