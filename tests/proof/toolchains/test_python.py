"""Proofs on the interpreters that are really installed."""

import sys

import pytest

from patchloop.errors import PatchloopError
from patchloop.proof.toolchains.python_interpreters import iter_installed_interpreters
from tests.support.repos import ADD_TEST, CALC

pytestmark = pytest.mark.slow

FIX = {"calc.py": CALC["calc.py"].replace("a - b", "a + b"), "tests/test_add.py": ADD_TEST}
VERSION_TEST = "test_version.py::test_version"


def require_interpreter(minor_version):
    interpreter = next(iter_installed_interpreters(minor_version), None)
    return interpreter or pytest.skip(f"Python 3.{minor_version} is not installed")


def create_version_test(minor_version):
    assertion = f"assert sys.version_info[:2] == (3, {minor_version})"
    return {"test_version.py": f"import sys\ndef test_version(): {assertion}\n"}


@pytest.mark.parametrize("minor_version", [9, 11, 15])
async def test_proof_and_plugin_run_on_the_pinned_version(project, minor_version):
    require_interpreter(minor_version)
    pin = {".python-version": f"3.{minor_version}\n"}
    proof = await project(CALC | pin | create_version_test(minor_version)).prove(FIX)
    assert (proof.verdict, proof.fail_to_pass) == ("proven", ("tests/test_add.py::test_add",))
    assert (proof.tests_run, proof.already_failing) == (3, ())


async def test_patched_version_file_gets_its_own_environment(project):
    require_interpreter(11)
    minor_version = sys.version_info.minor
    repository = project({".python-version": "3.11\n", **create_version_test(11)})
    proof = await repository.prove({".python-version": f"3.{minor_version}\n"})
    assert (proof.verdict, proof.pass_to_fail) == ("broken", (VERSION_TEST,))


async def test_new_default_interpreter_invalidates_the_environment(project, tmp_path, monkeypatch):
    repository = project(create_version_test(11))
    failing_tests = []
    for minor_version in (11, 15):
        directory = tmp_path / f"bin-{minor_version}"
        directory.mkdir()
        (directory / "python3").symlink_to(require_interpreter(minor_version).executable)
        monkeypatch.setenv("PATH", str(directory), prepend=":")
        failing_tests.append((await repository.prove({"README.md": "Hello\n"})).already_failing)
    assert failing_tests == [(), (VERSION_TEST,)]


async def test_missing_version_is_a_setup_error(project):
    with pytest.raises(PatchloopError, match=r"needs Python 3\.99 \(\.python-version\)"):
        await project(CALC | {".python-version": "3.99\n"}).prove(FIX)
