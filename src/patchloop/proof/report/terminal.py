"""The report as plain text, for a terminal or a prompt."""

from collections.abc import Callable, Iterator
from textwrap import indent

from patchloop.proof.report.sections import (
    Item,
    Level,
    Section,
    abbreviate_revision,
    format_headline,
    format_remedy_label,
    format_test_count,
    list_appendices,
    list_name_rows,
    list_sections,
)
from patchloop.proof.results import Proof, Verdict

type Highlighter = Callable[[str, Level], str]

_VERDICT_LEVELS: dict[Verdict, Level] = {
    "proven": "success",
    "preserved": "success",
    "unproven": "warning",
    "tampered": "error",
    "broken": "error",
}


def _keep_plain(text: str, level: Level) -> str:
    return text


def format_text(proof: Proof, highlight: Highlighter = _keep_plain) -> str:
    """`highlight` styles the verdict and the headings."""
    verdict = highlight(proof.verdict.upper(), _VERDICT_LEVELS[proof.verdict])
    header = [f"{verdict}: {format_headline(proof)}", format_test_count(proof)]
    if proof.scope.base:
        head, base = map(abbreviate_revision, (proof.scope.head, proof.scope.base))
        header.append(f"Scope: {head} against {base} (change type: {proof.change_type})")
    header += [f"{label}: {', '.join(names)}{more}" for label, names, more in list_name_rows(proof)]
    blocks = ["\n".join(header), *(format_section(s, highlight) for s in list_sections(proof))]
    for title, text in list_appendices(proof):
        blocks.append(f"{highlight(f'{title}:', 'info')}\n{indent(text, '  ')}")
    return "\n\n".join(blocks)


def format_section(section: Section, highlight: Highlighter = _keep_plain) -> str:
    lines = [highlight(f"{section.heading}:", section.level)]
    for remedy, items in section.group_by_remedy():
        lines += [line for item in items for line in _format_item(item)]
        lines += [f"    {format_remedy_label(items)}: {remedy}"] if remedy else []
    lines += [f"  {section.overflow}"] if section.overflow else []
    return "\n".join(lines)


def _format_item(item: Item) -> Iterator[str]:
    yield "  " + ": ".join(filter(None, [item.location, item.short_text]))
    yield from (f"    {line}" for line in item.diff_lines)
    yield from (f"    | {line}".rstrip() for line in item.output.splitlines())
