import json
import logging

from patchloop.cli.logs import configure_logging
from patchloop.settings import Settings


def test_json_log_entry_is_one_redacted_line(capsys, restore_logging):
    configure_logging(Settings(github_token="ghp_0123456789abcdef"), "x", as_json=True)
    logging.getLogger("patchloop.x").info("a\nghp_0123456789abcdef", extra={"run_id": "r"})
    [line] = capsys.readouterr().err.splitlines()
    entry = json.loads(line)
    assert (entry["message"], entry["level"], entry["run_id"]) == ("a\n[secret]", "info", "r")
