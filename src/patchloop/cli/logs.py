"""Log to stderr, as plain lines or JSON, in the long-running commands."""

import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime

from patchloop.settings import Settings

_RUN_FIELDS = ("run_id", "status", "cost_usd", "pr_url")


class _RedactingFormatter(logging.Formatter):
    def __init__(self, settings: Settings, as_json: bool) -> None:
        super().__init__()
        self._settings = settings
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        message = self._settings.redact_secrets(super().format(record))
        if record.name == "dbos" and self._settings.log_level != "debug":
            # DBOS appends a traceback to the message of each retry.
            message = message.partition("\n")[0].partition(": Traceback")[0]
        fields = {name: getattr(record, name) for name in _RUN_FIELDS if hasattr(record, name)}
        if self._as_json:
            entry = {
                "time": timestamp.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
            }
            return json.dumps(entry | fields)
        run_prefix = f"[{fields['run_id'][:8]}] " if "run_id" in fields else ""
        return (
            f"{timestamp.astimezone():%H:%M:%S} {record.levelname.lower():<7} {run_prefix}{message}"
        )


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Look up `sys.stderr` on each call, because `ProgressDisplay` replaces it.
        with suppress(OSError):
            sys.stderr.write(self.format(record) + "\n")


def configure_logging(settings: Settings, *logger_names: str, as_json: bool = False) -> None:
    """Log all warnings, and log each `patchloop.<logger_name>` at `settings.log_level`."""
    is_debug = settings.log_level == "debug"
    handler = _StderrHandler()
    handler.setFormatter(_RedactingFormatter(settings, as_json))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for name in (
        ["patchloop"] if is_debug else [f"patchloop.{logger_name}" for logger_name in logger_names]
    ):
        logging.getLogger(name).setLevel(settings.log_level.upper())
    # The MCP library logs tracebacks for errors that patchloop already reports.
    logging.getLogger("mcp").setLevel(logging.WARNING if is_debug else logging.CRITICAL)
