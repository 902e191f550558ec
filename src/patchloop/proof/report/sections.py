"""The content of a report, independent of its format. Every string in it is untrusted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from patchloop.proof.results import Names, Proof
from patchloop.proof.violations import Violation
from patchloop.workspace.process import truncate_middle

type Level = Literal["error", "warning", "notice", "success", "info"]

MAX_ITEMS = 10
_MAX_LINE_CHARS = 500
_MAX_CODE_LINES = 6
_MAX_OUTPUTS, _MAX_OUTPUT_BYTES = 3, 1500
_CONTROL_CHARACTERS = re.compile(
    r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


@dataclass(frozen=True)
class Item:
    text: str
    file: str = ""
    line: int = 0
    old: str = ""
    new: str = ""
    output: str = ""
    remedy: str = ""

    @property
    def location(self) -> str:
        return sanitize_line(f"{self.file}:{self.line}" if self.line else self.file)

    @property
    def short_text(self) -> str:
        """One line, without the prefix of a test's name that `location` already shows."""
        return sanitize_line(self.text.removeprefix(f"{self.file}::") if self.file else self.text)

    @property
    def diff_lines(self) -> list[str]:
        lines = []
        for sign, code in (("-", self.old), ("+", self.new)):
            code_lines = sanitize_text(code).splitlines()
            omitted = ["..."] if code_lines[_MAX_CODE_LINES:] else []
            shown = [*code_lines[:_MAX_CODE_LINES], *omitted]
            lines += [f"{sign} {line[:_MAX_LINE_CHARS]}" for line in shown]
        return lines


@dataclass(frozen=True)
class Section:
    title: str
    level: Level
    items: Sequence[Item]
    has_names: bool = False  # the text of each item is a name, not a sentence

    @property
    def heading(self) -> str:
        return f"{self.title} ({len(self.items):,})"

    @property
    def overflow(self) -> str:
        """The line that stands for the items after the first `MAX_ITEMS`."""
        return f"and {len(self.items) - MAX_ITEMS:,} more" if self.items[MAX_ITEMS:] else ""

    def group_by_remedy(self) -> list[tuple[str, list[Item]]]:
        """Group the first `MAX_ITEMS` items, so that a shared remedy is shown once."""
        groups = groupby(self.items[:MAX_ITEMS], lambda item: item.remedy)
        return [(remedy, list(items)) for remedy, items in groups]


def format_remedy_label(items: Sequence[Item]) -> str:
    return "Remedy" if len(items) == 1 else f"Remedy for these {len(items)}"


def sanitize_text(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def sanitize_line(text: str, max_chars: int = _MAX_LINE_CHARS) -> str:
    line = " ".join(sanitize_text(text).split())
    return line if len(line) <= max_chars else f"{line[: max_chars - 3]}..."


def format_headline(proof: Proof) -> str:
    """The `reason` of several violations only repeats the messages that follow it."""
    if proof.verdict in ("broken", "tampered") and len(proof.violations) > 1:
        return f"{len(proof.violations):,} violations."
    return sanitize_line(proof.reason, 2 * _MAX_LINE_CHARS)


def format_test_count(proof: Proof) -> str:
    return f"{proof.tests_run:,} test{'' if proof.tests_run == 1 else 's'} ran with the patch."


def abbreviate_revision(revision: str) -> str:
    return revision[:10] if re.fullmatch("[0-9a-f]{40,}", revision) else revision


def list_name_rows(proof: Proof) -> list[tuple[str, list[str], str]]:
    """Return a label, the first names and an overflow suffix for each row under the headline."""
    rows = {
        "Files": proof.scope.files,
        "Left out": proof.scope.left_out,
        "Checks passed": _list_checks(proof, "passed"),
        "Checks failing before the patch too": _list_checks(proof, "already_failing"),
    }
    return [
        (
            label,
            [sanitize_line(name) for name in names[:MAX_ITEMS]],
            f" and {len(names) - MAX_ITEMS:,} more" if names[MAX_ITEMS:] else "",
        )
        for label, names in rows.items()
        if names
    ]


def list_sections(proof: Proof) -> list[Section]:
    """Return the non-empty sections, the most important first."""
    base_result = "Did not build (weaker evidence)" if proof.evidence == "build" else "Failed"
    # A proof that an earlier release stored has these names, but no violations.
    failing, weakened = ((), ()) if proof.violations else (proof.pass_to_fail, proof.weakened)
    sections = [
        create_expectation_section(proof),
        create_violation_section(proof),
        _create_name_section("Failing with the patch", "error", failing),
        _create_name_section("Lost or loosened", "error", weakened),
        _create_name_section(f"{base_result} before, passing now", "success", proof.fail_to_pass),
        *list_advisory_sections(proof),
        _create_name_section("Flaky", "info", proof.flaky),
        _create_name_section("Failing before the patch too", "info", proof.already_failing),
    ]
    return [section for section in sections if section.items]


def create_expectation_section(proof: Proof) -> Section:
    items = [Item(c.test, c.file, c.line, c.old, c.new) for c in proof.expectation_changes]
    items = items or [Item(name) for name in proof.changed_expectations]
    return Section("Changed expectations to review", "warning", items, has_names=True)


def create_violation_section(proof: Proof) -> Section:
    return Section("Violations", "error", _convert_violations(proof.violations))


def list_advisory_sections(proof: Proof) -> list[Section]:
    """Return the non-empty sections that a reviewer must see, and that change no verdict."""
    uncovered = [
        Item(f"{code.function}: {_format_line_ranges(code.lines)}", code.file, min(code.lines))
        for code in proof.uncovered
        if code.lines and not code.is_whole_function  # a whole function is a violation
    ]
    mutants = [Item(each.description, each.file, each.line) for each in proof.surviving_mutants]
    not_run = {each.name: each.reason for each in proof.not_run}
    sections = [
        Section("Warnings", "warning", _convert_violations(proof.warnings)),
        Section("Uncovered lines", "notice", uncovered),
        Section("Surviving mutants", "notice", mutants, has_names=True),
        Section("Not run", "info", [Item(f"{name}: {why}") for name, why in not_run.items()]),
    ]
    return [section for section in sections if section.items]


def list_appendices(proof: Proof) -> list[tuple[str, str]]:
    """Return the title and the text of each preformatted block that ends the report."""
    if proof.violations:  # each has its own output
        return []
    title = "Output without the change" if proof.verdict == "proven" else "Output"
    blocks = {title: proof.details, "To repeat it": "\n".join(proof.repeat)}
    return [(title, sanitize_text(text)) for title, text in blocks.items() if text]


def _convert_violations(violations: Iterable[Violation]) -> list[Item]:
    """Only the first few distinct outputs are kept."""
    items, outputs = [], set[str]()
    for violation in violations:
        output = violation.output.strip("\n")
        if output in outputs or len(outputs) == _MAX_OUTPUTS:
            output = ""
        elif output:
            outputs.add(output)
        items.append(
            Item(
                violation.message + " Accepted by the user." * violation.accepted,
                violation.file,
                violation.line,
                violation.old,
                violation.new,
                sanitize_text(truncate_middle(output, _MAX_OUTPUT_BYTES)),
                violation.remedy,
            )
        )
    return items


def _create_name_section(title: str, level: Level, names: Names) -> Section:
    return Section(title, level, [Item(name) for name in names], has_names=True)


def _list_checks(proof: Proof, status: str) -> Names:
    return tuple(check.name for check in proof.checks if check.status == status)


def _format_line_ranges(lines: Sequence[int]) -> str:
    ranges = []
    for _, group in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0]):
        first, *rest = (line for _, line in group)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"line{'s' * (len(lines) > 1)} {', '.join(ranges)}"
