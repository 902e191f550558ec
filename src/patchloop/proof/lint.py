"""Run linters before and after a patch. Only what the patch brought counts."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from shlex import quote

from patchloop.proof.patch.change import BASE, Change, Side
from patchloop.proof.results import CommandRun, Finding, Lint
from patchloop.proof.stage import Stage
from patchloop.proof.toolchains.suite import Linter, Suite, lines_of
from patchloop.workspace.process import truncate_middle

_FINDING = re.compile(r"(?:vet: )?([^\s\0][^:\n\0]{0,1000}):(\d{1,9})(?::(\d{1,9}))?:? +(\S.*)")
_MISSING_COMMAND = 127


async def lint(change: Change, suite: Suite, given: tuple[str, ...], stage: Stage) -> Lint:
    """`given` commands replace the suite's own linters."""
    commands: list[CommandRun] = []

    async def run(side: Side, only: set[str] | None = None) -> list[Finding]:
        slot = await stage.show(change, side)
        present = [path for path in change.new if (slot.place.root / path).is_file()]
        linters = [Linter(command, command) for command in given]
        findings = []
        for linter in linters or suite.linters(slot.place, present):
            if only is not None and linter.name not in only:
                continue
            log = slot.clear().out / "lint.txt"
            script = f"exec >{quote(str(log))} 2>&1\n{linter.script}"
            done = await slot.run(suite, script, slot.recipe.settings.lint_timeout)
            lines = [slot.tidy(line) for line in lines_of(log)]
            found = [
                f
                for f in _parse(lines, linter, suite)
                if os.path.isfile(slot.place.root / f.file)  # noqa: PTH113
            ]
            output = truncate_middle("".join(lines), 4000)
            if given and not (found or done.ok or done.exit_code == _MISSING_COMMAND):
                problem = "timed out" if done.timed_out else f"failed: {output[-300:].strip()}"
                found = [Finding(file=".", line=0, message=problem, command=linter.name)]
            findings += found
            commands.append(
                CommandRun(
                    command=linter.name,
                    side="after" if side.files else "before",
                    exit_code=done.exit_code,
                    passed=done.ok and not found,
                    output=output,
                    duration_seconds=done.seconds,
                )
            )
        return findings

    after = await run(change.patched)
    before = await run(BASE, {finding.command for finding in after}) if after else []
    old = Counter(_identity(finding, change, new=False) for finding in before)
    fresh = []
    for finding in after:
        old[key := _identity(finding, change, new=True)] -= 1
        fresh += [finding] if old[key] < 0 else []
    return Lint(findings=tuple(fresh), commands=tuple(commands))


def _parse(lines: list[str], linter: Linter, suite: Suite) -> Iterator[Finding]:
    for line in lines:
        if match := _FINDING.match(line):
            yield Finding(
                file=os.path.normpath(suite.from_top(match[1])),
                line=int(match[2]),
                column=int(match[3]) if match[3] else None,
                message=match[4].strip(),
                command=linter.name,
            )


@functools.lru_cache(maxsize=1)
def _lines(data: bytes) -> list[bytes]:
    return data.splitlines()


def _identity(finding: Finding, change: Change, *, new: bool) -> tuple[object, ...]:
    """What stays the same about a finding when its line moves, or its file is renamed."""
    message = re.sub(r"\d+", "", finding.message) if finding.line else ""
    if finding.file not in change.new:
        return finding.command, finding.file, message
    file = (change.new if new else change.old)[finding.file]
    lines = _lines(file.data) if file else []
    return finding.command, b"".join(lines[finding.line - 1 : finding.line]).strip(), message
