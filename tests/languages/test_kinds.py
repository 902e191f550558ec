import pytest

from patchloop.languages.kinds import classify_file, is_dependency_manifest

PATHS_BY_KIND = {
    "test": "tests/x.py a/test_x.py conftest.py x_test.go pkg/testdata/go.mod a/b.golden "
    "pytest.ini tox.ini jest.config.js src/a.spec.tsx src/__snapshots__/a.snap tests/expected.md "
    "src/tests.rs src/test/java/ATest.java tests/logo.png testing/helper.py "
    "a/fixtures/b.json test.js",
    "source": "calc.py contest.py latest/x.go src/click/testing.py numpy/testing/utils.py "
    "spec/a.go pyproject.toml Makefile tests/requirements.txt docs/requirements.txt CMakeLists.txt "
    "src/main/java/org/test/A.java test_helpers.go",
    "docs": "README.md docs/a.txt LICENSE guide.RST",
    "style": "a/b.css",
    "image": "logo.SVG",
}


@pytest.mark.parametrize(
    ("path", "expected_kind"),
    [(path, kind) for kind, paths in PATHS_BY_KIND.items() for path in paths.split()],
)
def test_file_is_classified_by_path(path, expected_kind):
    assert classify_file(path) == expected_kind


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("go.sum", True),
        ("web/package.json", True),
        ("requirements/test.txt", True),
        ("tests/fixtures/package.json", False),
        ("requirements.py", False),
    ],
)
def test_dependency_manifest_is_recognized(path, expected):
    assert is_dependency_manifest(path) == expected
