"""Set-up, and what the model's shell and a patch's tests can and cannot leave behind."""

import pytest

from patchloop.errors import PatchloopError
from patchloop.proof import Prover, verify
from patchloop.workspace.repository import Repository, clone_repository
from tests.support.calc import ADD, DOUBLE, FIX, FIX_WITH_REGRESSION, TESTS
from tests.support.repos import CALC, commit_files, make_repo, run_git, write_files

pytestmark = pytest.mark.slow


@pytest.fixture
def create_prover(tmp_path, settings):
    async def create(files, **options):
        repository = Repository(str(make_repo(tmp_path / "origin", files)))
        tree = await clone_repository(repository, tmp_path / "tree", settings)
        return Prover(tree, repository, settings, **options)

    return create


async def create_patch(prover, files):
    await prover.tree.reset_to_patch(b"")
    write_files(prover.tree.root, files)
    return await prover.tree.create_patch()


@pytest.mark.parametrize("isolated", [True, False])
async def test_the_proof_ignores_what_the_shell_wrote(create_prover, isolated):
    async with await create_prover(CALC, isolated=isolated) as prover:
        shell = await prover.sandbox_for(prover.tree)
        assert "`python -m pytest -q`" in await prover.test_hint()
        assert "1 passed" in (await shell.run_command("pytest -q", timeout=120)).output
        override = "import calc; calc.double = lambda a: 4"
        target = '"$(echo $VIRTUAL_ENV/lib/*/site-packages)/sitecustomize.py"'
        assert (await shell.run_command(f"echo '{override}' >{target}", timeout=120)).ok != isolated
        proof = await prover.prove(await create_patch(prover, FIX_WITH_REGRESSION), quick=True)
        assert (proof.verdict, proof.pass_to_fail) == ("broken", (DOUBLE,))


async def test_a_patch_leaves_nothing_for_the_next(create_prover):
    writing_test = (
        "def test_write():\n    open('conftest.py', 'w').write('collect_ignore=[\"tests\"]')"
    )
    async with await create_prover(CALC) as prover:
        await prover.prove(await create_patch(prover, {"test_write.py": writing_test}))
        proof = await prover.prove(await create_patch(prover, FIX), quick=True)
        assert (proof.verdict, proof.fail_to_pass, proof.tests_run) == ("proven", (ADD,), 2)


async def test_only_new_lint_findings_count(create_prover):
    ruff = CALC["pyproject.toml"] + '[tool.ruff.lint]\nselect = ["F"]\n'
    old = f"import os\n{CALC['calc.py']}"
    async with await create_prover({**CALC, "pyproject.toml": ruff, "calc.py": old}) as prover:
        assert (await prover.lint(await create_patch(prover, {"calc.py": f"\n\n{old}"}))).passed
        lint = await prover.lint(await create_patch(prover, {"calc.py": f"import re\n{old}"}))
    assert [(f.file, f.line, f.message[:4]) for f in lint.findings] == [("calc.py", 1, "F401")]


async def test_a_missing_toolchain_is_named(create_prover, monkeypatch):
    monkeypatch.setattr("patchloop.proof.toolchains.go.Go.tool", "no-such-go")
    async with await create_prover({"go.mod": "module x\n", "x_test.go": "package x\n"}) as prover:
        with pytest.raises(PatchloopError, match="`no-such-go`, which is not on PATH"):
            await prover.check_ready()


async def test_each_side_gets_its_own_dependencies(project):
    test_code = "import six\ndef test_six(): assert six.__version__ == '1.16.0'\n"
    calc = project({**CALC, "requirements.txt": "six==1.15.0\n"})
    proof = await calc.prove({"requirements.txt": "six==1.16.0\n", "test_six.py": test_code})
    assert (proof.verdict, proof.evidence) == ("proven", "assertion")
    proof = await calc.prove({"requirements.txt": "six==1.16.0 nonsense\n"})
    assert (proof.verdict, "nonsense" in proof.details) == ("broken", True)


async def test_locked_versions_are_installed(project):
    lock = '[[package]]\nname = "six"\nversion = "1.15.0"\nsource = { registry = "any" }\n'
    test_code = "import six\ndef test_six(): assert six.__version__ == '1.15.0'\n"
    calc = project({"requirements.txt": "six\n", "uv.lock": lock, "test_six.py": test_code})
    proof = await calc.prove({"README.md": "Hello\n"})
    assert (proof.tests_run, proof.already_failing) == (1, ())


async def test_submodules_are_there_at_the_commit_of_each_side(project, tmp_path):
    library = make_repo(tmp_path / "library", {"sizes.py": "SMALL = 1\n"})
    calc = project(
        {"test_size.py": "from lib.sizes import SMALL\ndef test_it(): assert SMALL == 2"}
    )
    run_git(calc.root, "-c", "protocol.file.allow=always", "submodule", "add", str(library), "lib")
    calc.commit({})
    run_git(calc.root, "checkout", "-qb", "update")
    commit_files(calc.root / "lib", {"sizes.py": "SMALL = 2\n"})
    calc.commit({})
    assert (await verify(calc.root, head="update")).fail_to_pass == ("test_size.py::test_it",)

    run_git(calc.root, "update-index", "--cacheinfo", f"160000,{'1' * 40},lib")
    run_git(calc.root, "commit", "-qm", "Point nowhere")
    proof = await verify(calc.root, head="update")
    assert (proof.verdict, "submodule lib cannot be fetched" in proof.details) == ("broken", True)


async def test_the_cached_environment_follows_the_base(project):
    calc = project(CALC)
    assert (await calc.prove({TESTS: None})).weakened == (DOUBLE,)
    calc.commit({"tests/test_add.py": FIX["tests/test_add.py"]})
    assert (await calc.prove({"calc.py": FIX["calc.py"]})).fail_to_pass == (ADD,)


async def test_several_languages_in_subdirectories(project):
    test_code = 'require("node:test")("one", () => require("assert").equal(require("./n"), 1));\n'
    web = {"web/package.json": "{}", "web/n.js": "module.exports = 1", "web/n.test.js": test_code}
    both = project({f"api/{path}": text for path, text in CALC.items()} | web, needs="node")
    fix = {f"api/{path}": text for path, text in FIX.items()}
    proof = await both.prove({**fix, "web/n.js": "module.exports = 2"})
    assert (proof.fail_to_pass, proof.pass_to_fail) == ((f"api/{ADD}",), ("web/n.test.js::one",))
