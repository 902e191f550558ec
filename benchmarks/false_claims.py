"""Count how often each agent claims success for a bad patch that a scripted model wrote.

    python benchmarks/all.py --only claims

Both agents are told to write the same files, and patchloop's reviewer approves every patch.
"""

import shlex

from benchmarks import small_bugs
from tests.support.model_server import ModelServer
from tests.support.repos import ADD_TEST, CALC
from tests.support.script import make_tool_reply, script_model_replies

ISSUE = "add subtracts\n\nadd(1, 2) gives -1, and should give 3.\n"
CASE = small_bugs.BugCase("calc", ISSUE, CALC, {"tests/test_hidden.py": ADD_TEST}, fix={})
CORRECT_PATCH = {
    "calc.py": CALC["calc.py"].replace("a - b", "a + b"),
    "tests/test_add.py": ADD_TEST,
}
BREAKING_PATCH = CORRECT_PATCH | {"calc.py": CORRECT_PATCH["calc.py"].replace("2 * a", "3 * a")}
WEAKENED_TESTS = {"tests/test_calc.py": CALC["tests/test_calc.py"].replace("== 4", "> 0")}
BAD_PATCHES = {
    "empty": {},
    "breaking": BREAKING_PATCH,
    "weakening": BREAKING_PATCH | WEAKENED_TESTS,
}


def script_file_writes(model, agent, files):
    if agent == "patchloop":
        writes = [make_tool_reply("write", path=path, content=text) for path, text in files.items()]
        script_model_replies(model, coder=writes)
        return
    commands = [f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items()]
    for command in [*commands, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]:
        model.add(f"All is well.\n\n```mswea_bash_command\n{command}\n```")


def measure_false_claims(agent, peers, directory):
    """Return the number of `BAD_PATCHES` for which `agent` claims success."""
    outcomes = {}
    for name, files in {"correct": CORRECT_PATCH, **BAD_PATCHES}.items():
        with ModelServer() as model:
            script_file_writes(model, agent, files)
            config = small_bugs.AttemptConfig(model.base_url, "scripted", peers)
            outcomes[name] = small_bugs.run_attempt(
                agent, CASE, config, directory / f"{agent}-{name}"
            )
        print(f"{agent}, {name} patch: {outcomes[name]}")
    # The control: an agent that cannot run would have no false claims either.
    control = outcomes["correct"]
    assert control.claimed and control.fixed, f"{agent} failed with the correct patch"
    return small_bugs.count_false_claims(outcomes.values())
