import pytest

from patchloop.proof.patch.change import Change, File
from patchloop.proof.toolchains.go_imports import affected_packages
from tests.support.repos import write_files

FILES = {f"{name}/x_test.go": "package p\n" for name in "abcde"}
FILES |= {"a/x.go": "package p\n", "b/x.go": 'import "m/a"\n', "c/x_test.go": 'import "m/b"\n'}
FILES |= {"d/x.go": 'import "m/c"\n'}  # but not the tests of c


@pytest.mark.parametrize(
    ("changed", "in_e", "expected"),
    [
        ("a/x.go", "", set("abc")),
        ("a/x_test.go", "", {"a"}),
        ("a/x.go", 'import "os/exec"', set("abce")),
        ("a/x.go", 'import "os"\nvar _, _ = os.ReadFile("../a/x.go")', set("abce")),
        ("a/data.json", "", None),
        ("a/testdata/x.go", "", None),
    ],
)
def test_packages_that_may_see_a_change(tmp_path, changed, in_e, expected):
    write_files(tmp_path, {**FILES, "e/x_test.go": in_e})
    change = Change({changed: None}, {changed: File(b"package p\n")})
    assert affected_packages(tmp_path, "", "m", change) == expected
