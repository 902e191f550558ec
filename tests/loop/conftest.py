import pytest

from patchloop import Agent, Loop, Task
from tests.support.repos import CALC, make_repo

TASK = Task("add() subtracts", context="Seen in the till.", constraints=["Keep the name"])


@pytest.fixture
def repo(tmp_path):
    return make_repo(tmp_path / "repo", CALC)


@pytest.fixture
def run_loop(model, repo):
    """Run a `Loop` on `repo` against the scripted model."""

    async def run_loop(*, model_name=None, policy=None, **loop_options):
        async with Agent(model_name, policy=policy) as agent:
            return await Loop(agent, **loop_options).run(TASK, repo)

    return run_loop
