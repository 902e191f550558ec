"""Any command: judged by its JUnit XML, by the runners that it calls, or by its exit code."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import quote
from xml.etree.ElementTree import Element

from patchloop.proof.observations import EVERY_GROUP, EVERYTHING, Outcome, Report, Selection, Test
from patchloop.proof.toolchains.junit import read_junit
from patchloop.proof.toolchains.suite import OUTPUT_PER_TEST, Place, Suite
from patchloop.workspace.process import ProcessResult

_MISSING_COMMAND = 127


@dataclass(frozen=True)
class Command(Suite):
    junit: str | None = None
    called: tuple[type[Suite], ...] = ()  # the runners that the command names
    inner: tuple[Suite, ...] = ()  # the runners that it may call

    def narrowed(self, selection: Selection) -> Selection:
        return EVERYTHING

    def script(self, place: Place, selection: Selection) -> str:
        listening = "".join(suite.listen(place, EVERYTHING) for suite in self.inner)
        if self.inner and place.skips_linters and re.search(r"\bmake\b", self.command or ""):
            # If make stopped before any runner reported, a linter may be the cause.
            has_report = f"compgen -G {quote(glob.escape(str(place.out)) + '/*.jsonl')} >/dev/null"
            retry = f"(export MAKEFLAGS=i\n{self.command}\n)"
            return (
                f"{listening}(\n{self.command}\n)\n"
                f"code=$?; [ $code = 0 ] || {has_report} || {retry}; exit $code"
            )
        if not self.junit:
            return f"{listening}{self.command}"
        # A report from before must not count, and one outside the checkout is out of our sight.
        return (
            f"report={quote(self.junit)}\n"
            "each() ( IFS=; shopt -s globstar 2>/dev/null; for file in $report $report/*.xml; do\n"
            '  [ ! -f "$file" ] || "$1" "$file"; done )\n'
            f'keep() {{ cp "$1" {quote(str(place.out))}/$((++count + 10000)).xml; }}\n'
            f"each rm\n(\n{self.command}\n)\ncode=$?; each keep; exit $code"
        )

    def read(self, place: Place, done: ProcessResult) -> Report:
        if self.junit:
            report = read_junit(place.out.glob("*.xml"), place.out, _identify)
            for test in report.list_tests("failed"):
                # pytest reports a file that it cannot import as a failing test.
                if "while importing test module" in report.outcomes[test].output:
                    report.unbuilt[test.function] = report.outcomes.pop(test).output
            if not report.outcomes:
                cause = "\n".join(report.unbuilt.values()) or done.output
                report.unbuilt = {EVERY_GROUP: f"No test in {self.junit}.\n{cause}"}
            return report
        report = Report()
        for part in (suite.read(place, done) for suite in self.inner):
            report.outcomes |= part.outcomes
            report.unbuilt |= part.unbuilt
        if done.exit_code == _MISSING_COMMAND and not report.outcomes:
            report.unbuilt[EVERY_GROUP] = done.output
        elif not (report.outcomes or report.unbuilt or any(place.out.glob("*.jsonl"))):
            outcome = Outcome("passed" if done.ok else "failed", done.output[-OUTPUT_PER_TEST:])
            report.add(Test(self.command or "", EVERY_GROUP, ""), outcome)
        return report

    def group_of(self, path: str) -> str | None:
        return next(filter(None, (suite.group_of(path) for suite in self.inner)), None)

    def ignores(self, path: str) -> bool:
        return False

    def repeat(self, tests: Sequence[Test]) -> str:
        return self.command or ""


def _identify(case: Element, suites: tuple[str, ...]) -> Test:
    name, owner = case.get("name", ""), case.get("classname") or ".".join(suites)
    module = re.sub(r"(\.[A-Z]\w*)+$", "", owner)
    return Test(f"{owner}::{name}" if owner else name, module, name.partition("[")[0])
