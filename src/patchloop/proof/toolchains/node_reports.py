"""Read what JavaScript runners reported: our own reporter's lines, and Jest's JSON."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from patchloop.proof.observations import Status
from patchloop.proof.toolchains.suite import decoded, lines_of, text_of

Event = tuple[Status, str | None, list[str], str, float | None]  # file, titles, output, seconds


class _Case(msgspec.Struct, rename="camel"):
    status: str
    title: str
    ancestor_titles: list[str | None] = []
    failure_messages: list[str | None] | None = None
    duration: float | None = None


class _File(msgspec.Struct, rename="camel"):
    name: str
    status: str
    assertion_results: list[_Case]
    message: str | None = None


class _Run(msgspec.Struct, rename="camel"):
    test_results: list[_File] = []


def read_events(out: Path) -> Iterator[Event]:
    for line in lines_of(out / "node.jsonl"):
        yield from decoded(line, Event)
    for report in sorted(out.glob("*.jest")):
        for run in decoded(text_of(report), _Run):
            for file in run.test_results:
                yield from _events(file)


def _events(file: _File) -> Iterator[Event]:
    cases = file.assertion_results
    if file.status == "failed" and not any(case.status == "failed" for case in cases):
        yield "unbuilt", file.name, [], file.message or "", 0
        return
    statuses: dict[str, Status] = {"passed": "passed", "failed": "failed"}
    for case in cases:
        titles = [*filter(None, case.ancestor_titles), case.title]
        output = "\n".join(filter(None, case.failure_messages or ()))
        seconds = (case.duration or 0) / 1000
        yield statuses.get(case.status, "skipped"), file.name, titles, output, seconds
