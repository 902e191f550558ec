import logging

import pytest
from click.testing import CliRunner

from patchloop.cli import main


@pytest.fixture
def restore_logging(monkeypatch):
    """Undo `configure_logging`, which commands call."""
    monkeypatch.setattr(logging.root, "handlers", [])
    levels = {logger: logger.level for logger in map(logging.getLogger, ["", "patchloop", "mcp"])}
    yield
    logging.captureWarnings(False)
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture
def invoke_cli(restore_logging):
    """Like `cli`, but in this process, which saves the start-up time."""

    def invoke_command(*args, **options):
        return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, **options)

    return invoke_command
