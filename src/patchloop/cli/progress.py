"""Show a run's progress on stderr: a live status line on a terminal, plain lines otherwise."""

import os
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

import click

from patchloop.cli.summary import format_usage
from patchloop.events import Event, Notice, Spent, StageStarted, ToolFinished, ToolStarted, Usage
from patchloop.runs import Run
from patchloop.runs.record import sanitize_line
from patchloop.runs.recorder import format_tool_call
from patchloop.settings import Settings

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


class ProgressDisplay:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._exit_stack = ExitStack()
        self._console: Console | None = None
        self._start_time = time.monotonic()
        self._stage = "start"
        self._tool = ""
        self._usage = Usage()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(OSError):
            self._exit_stack.close()

    def handle_start(self, run: Run) -> None:
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            from rich.console import Console
            from rich.live import Live
            from rich.spinner import Spinner

            self._spinner = Spinner("dots", style="cyan")
            self._console = Console(stderr=True)
            live = Live(
                console=self._console,
                get_renderable=self._render_status_line,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=8,
            )
            self._exit_stack.enter_context(live)
        self._print_line(f"Run {run.run_id}", "bold")

    def handle_event(self, event: Event) -> None:
        match event:
            case StageStarted(name=name, detail=detail):
                self._stage, self._tool = name, ""
                usage_suffix = (
                    f"  ({self._usage_text})" if self._usage.tokens and not self._console else ""
                )
                self._print_line(f"{self._elapsed_time} {name} {detail}".rstrip() + usage_suffix)
            case ToolStarted():
                self._tool = sanitize_line(
                    self._settings.redact_secrets(format_tool_call(event)), 160
                )
                self._print_line(f"{self._elapsed_time}   {self._tool}", "dim")
            case ToolFinished():
                self._tool = ""
            case Notice(text=text):
                self._print_line(f"{self._elapsed_time}   {text}", "yellow")
            case Spent(total=total):
                self._usage = total

    @property
    def _elapsed_time(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start_time), 60)
        return f"{minutes:02}:{seconds:02}"

    @property
    def _usage_text(self) -> str:
        return format_usage(self._usage.tokens, self._usage.cost_usd)

    def _render_status_line(self) -> RenderableType:
        from rich.text import Text

        frame = self._spinner.render(time.monotonic())
        assert isinstance(frame, Text)
        stage, tool = (f" {self._elapsed_time} {self._stage}", "bold"), (self._tool, "dim")
        usage = f"  {self._usage_text}  "
        return Text.assemble(frame, stage, usage, tool, no_wrap=True, overflow="ellipsis")

    def _print_line(self, line: str, style: str = "") -> None:
        with suppress(OSError):  # a closed terminal must not prevent saving the run
            if self._console:
                self._console.print(line, style=style, markup=False, emoji=False, highlight=False)
            else:
                click.echo(line, err=True)
