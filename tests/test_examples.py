"""Run the programs in examples/ and the Python blocks in the docs, and check their results."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support.mcp_real import find_program
from tests.support.model_server import Reply
from tests.support.opencode import find_opencode_executable
from tests.support.repos import ADD_TEST, CALC, commit_files, make_repo, run_git
from tests.support.script import (
    FIX_REPLY,
    WRITE_TEST_REPLY,
    get_tool_results,
    make_tool_reply,
    script_model_replies,
)

ROOT = Path(__file__).parents[1]
DOC_BLOCKS = {
    f"{page.relative_to(ROOT)}:{index}": code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )
}
EXAMPLE_FILES = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("examples/*.py"))]

# Runs `sys.argv[1]` as `python -m asyncio` would, since some blocks use a top-level `await`.
BLOCK_RUNNER = """
import ast, asyncio, sys
code = compile(sys.argv[1], "<docs>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if coroutine := eval(code):
    asyncio.run(coroutine)
"""

FIXED_FILES = {"calc.py": "return a + b", "tests/test_add.py": ADD_TEST}


@dataclass(frozen=True)
class Expectation:
    stdout: str  # a regular expression for the whole output
    files: dict[str, str] = field(default_factory=dict)  # text that each file must contain
    prepare: Callable | None = None  # called with the repository, the model and `monkeypatch`


def add_to_path(executable, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(executable).parent), prepend=os.pathsep)


def prepare_mcp_server(repo, model, monkeypatch):
    add_to_path(find_program("mcp-server-filesystem"), monkeypatch)


def prepare_opencode(repo, model, monkeypatch):
    add_to_path(find_opencode_executable(2), monkeypatch)
    model.default = Reply("Nothing fails.")


def prepare_stock_call(repo, model, monkeypatch):
    model.add(make_tool_reply("stock", product="pen"))
    model.default = lambda request: Reply(f"We have {get_tool_results(request)[0]}.")


def prepare_cart_module(repo, model, monkeypatch):
    commit_files(repo, {"cart.py": "class Cart:\n    def total(self):\n        return 0\n"})


def prepare_fix_branch(repo, model, monkeypatch):
    checkout = shutil.copytree(repo, repo / "path/to/repo")
    run_git(checkout, "switch", "-c", "my-fix")
    fixed_source = CALC["calc.py"].replace("a - b", "a + b")
    commit_files(checkout, {"calc.py": fixed_source, "tests/test_add.py": ADD_TEST})
    run_git(checkout, "switch", "-")


EXPECTATIONS = {
    "README.md:0": Expectation(r"approved .*test_add.*\n", FIXED_FILES),
    "docs/context.md:0": Expectation(r"(?s).*cart\.py.*def total.*", prepare=prepare_cart_module),
    "docs/mcp.md:1": Expectation(r"(?s).*\[FILE\] calc\.py.*", prepare=prepare_mcp_server),
    "docs/opencode.md:0": Expectation(r"Nothing fails\. 0\.0035\n", prepare=prepare_opencode),
    "docs/opencode.md:1": Expectation("", {"opencode.json": '"theme": "dark"'}),
    "docs/policy.md:0": Expectation(""),  # the block asserts its own results
    "docs/sdk.md:0": Expectation(r"Done\. 3300 0\.0105\n", FIXED_FILES),
    "docs/sdk.md:1": Expectation(r"\['It subtracts\.'\]\n"),
    "docs/sdk.md:2": Expectation(r"calling stock\nWe have 3\.", prepare=prepare_stock_call),
    "docs/sdk.md:3": Expectation(r"approved proven .*test_add.*\n", FIXED_FILES),
    "docs/verify.md:0": Expectation(r"proven .*test_add.*\n", prepare=prepare_fix_branch),
    "examples/basic.py": Expectation(r"It adds\.\nIt subtracts\.\n2200 tokens in all\n"),
    "examples/feedback_loop.py": Expectation(r"approved\n.*\nDone\.\n", FIXED_FILES),
    "examples/mcp_review.py": Expectation(
        r"approved 100\.0 pull-request\.md\n", {"pull-request.md": "+    return a + b"}
    ),
}

NOT_EXECUTED = {
    "docs/annotations-api.md:0": "only defines a function",
    "docs/mcp.md:0": "connects to a remote server",
    "docs/mcp.md:2": "a fragment that uses undefined clients",
    "examples/server.py": "started by examples/mcp_review.py",
}


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", CALC)


@pytest.fixture
def scripted_model(model):
    script_model_replies(model, coder=[FIX_REPLY, WRITE_TEST_REPLY])
    select_loop_reply = model.default

    def select_reply(request):
        if "risks" in request.last_text:
            return make_tool_reply("answer", risks=["It subtracts."])
        if "project do?" in request.last_text:
            return Reply("It adds.")
        return select_loop_reply(request)

    model.default = select_reply
    return model


def test_every_example_has_an_expectation():
    assert sorted([*DOC_BLOCKS, *EXAMPLE_FILES]) == sorted([*EXPECTATIONS, *NOT_EXECUTED])


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTATIONS)
def test_example_has_the_expected_result(name, repo, scripted_model, monkeypatch):
    expected = EXPECTATIONS[name]
    if expected.prepare:
        expected.prepare(repo, scripted_model, monkeypatch)
    if name in DOC_BLOCKS:
        arguments = ["-c", BLOCK_RUNNER, DOC_BLOCKS[name]]
    else:
        arguments = [ROOT / name, "add() subtracts"]

    process = subprocess.run([sys.executable, *arguments], cwd=repo, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert re.fullmatch(expected.stdout, process.stdout), process.stdout
    for path, expected_text in expected.files.items():
        assert expected_text in (repo / path).read_text()
