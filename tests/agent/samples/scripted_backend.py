"""A minimal back end that plans, fixes and approves `SHELL_PROJECT` without a model."""

import json

from patchloop.events import Reply, Usage

PLAN = {"summary": "add subtracts", "steps": [{"description": "Fix add"}]}
APPROVAL = {"decision": "approve", "comments": ["Right."], "checklist": {"tests": True}}


class ScriptedConversation:
    id = "scripted"

    def __init__(self, directory):
        self._directory = directory

    async def run_turn(self, prompt, emit):
        output = None
        if schema := prompt.output_schema:
            is_planner = "steps" in schema.json_schema["properties"]
            output = schema.parse_output(json.dumps(PLAN if is_planner else APPROVAL))
        elif (source_file := self._directory / "calc.sh").exists():
            source_file.write_text(source_file.read_text().replace("a - b", "a + b"))
            (self._directory / "tests/check_add.sh").write_text(
                'test "$(sh calc.sh add 1 2)" = 3\n'
            )
        return Reply("Done.", output, Usage(), model="scripted")

    async def get_transcript(self):
        return []

    async def aclose(self):
        pass


class ScriptedBackend:
    def bind_agent(self, settings, mcp):
        pass

    def has_model_settings(self):
        return True

    def validate_model(self, model, tier):
        pass

    async def open_conversation(self, config, resume):
        return ScriptedConversation(config.directory)

    async def aclose(self):
        pass
