"""The `patchloop` command. A subcommand's module is loaded only when it is called."""

import errno
import importlib
import io
import json
import sys
from typing import TYPE_CHECKING, Any

import click

from patchloop.errors import Interruption, PatchloopError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# The key in `Context.meta` of the fields that `--json` prints together with `error`.
ERROR_FIELDS_KEY = "patchloop.error_fields"

# Each name is a module of this package that defines a click command named `command`.
COMMANDS = {
    "run": "Turn an issue into a proven patch or pull request.",
    "resume": "Continue a run from its last checkpoint.",
    "verify": "Prove anyone's patch, with no model.",
    "locate": "Find the files that an issue is about, with no model.",
    "runs": "List runs.",
    "show": "Show one run.",
    "submit": "Queue a run for the workers.",
    "worker": "Process queued runs.",
    "cancel": "Stop a queued or running run.",
    "retry": "Queue a stopped run again.",
    "prune": "Delete old clones and caches.",
    "serve": "Serve annotations, the dashboard and webhooks.",
    "mcp": "Serve patchloop's tools to another agent over stdio.",
    "connect": "Set up OpenCode, Claude Code or Cursor to use those tools.",
    "eval": "Measure fix rate, false claims and cost on known fixes.",
    "demo": "Show a run on a small buggy project.",
    "doctor": "Check the installation and configuration.",
}


class UsageError(click.ClickException):
    """Invalid input or configuration. Unlike `click.UsageError`, it prints no usage text."""

    exit_code = 2


class InterruptionError(click.ClickException):
    """An external failure stopped the command, and a retry may succeed."""

    exit_code = 3


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Complete from `COMMANDS`. The default imports every command, which takes seconds."""
        from click.shell_completion import CompletionItem

        names = [name for name in COMMANDS if name.startswith(incomplete)]
        options = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=COMMANDS[name]) for name in names), *options]

    def invoke(self, ctx: click.Context) -> Any:
        # The arguments are searched, because the error may be that they do not parse.
        as_json = "--json" in ctx.args
        try:
            return self._invoke_subcommand(ctx)
        except click.ClickException as error:
            if as_json:
                fields = {**ctx.meta.get(ERROR_FIELDS_KEY, {}), "error": error.format_message()}
                click.echo(json.dumps(fields, indent=2))
            raise

    def _invoke_subcommand(self, ctx: click.Context) -> Any:
        """Translate each expected exception to an exit code."""
        try:
            return super().invoke(ctx)
        except Interruption as error:
            raise InterruptionError(str(error)) from error
        except PatchloopError as error:
            raise UsageError(str(error)) from error
        except BrokenPipeError:
            raise  # click exits silently on this error
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InterruptionError(
                    "The disk is full. Free some space and try again."
                ) from error
            raise UsageError(str(error)) from error


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="patchloop")
def main() -> None:
    """Turn an issue into a change that is proven: a test fails without it and passes with it."""
    # Escape characters that the terminal's encoding lacks, instead of raising an error.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
