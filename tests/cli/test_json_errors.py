import json

import pytest

from patchloop.cli import COMMANDS, main
from patchloop.errors import Interruption
from patchloop.settings import Settings


def test_every_command_with_json_prints_a_usage_error_as_json(invoke_cli):
    for name in COMMANDS:
        if any("--json" in option.opts for option in main.get_command(None, name).params):
            result = invoke_cli(name, "--unknown", "--json")
            assert result.exit_code == 2
            assert "--unknown" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize("as_json", [True, False])
def test_interruption_is_on_standard_output_only_with_json(invoke_cli, monkeypatch, as_json):
    def raise_interruption():
        raise Interruption("The registry is down.")

    monkeypatch.setattr(Settings, "load", raise_interruption)
    result = invoke_cli("runs", *["--json"] * as_json)
    assert (result.exit_code, result.stderr) == (3, "Error: The registry is down.\n")
    assert json.loads(result.stdout or "{}") == (
        {"error": "The registry is down."} if as_json else {}
    )
