"""The report as GitHub Markdown. Untrusted text that could be markup is formatted as code."""

import re
from textwrap import indent

from patchloop.proof.report.sections import (
    Item,
    Section,
    abbreviate_revision,
    format_headline,
    format_remedy_label,
    format_test_count,
    list_appendices,
    list_name_rows,
    list_sections,
)
from patchloop.proof.results import Proof

_TOKEN = re.compile(r"(?:`(?P<code>[^`]+)`|(?P<word>\S+?))(?P<punctuation>[.,:;]?)(?= |$)")
_PLAIN_WORD = re.compile(r"[A-Za-z]+(?:['-][A-Za-z]+)*|\d+(?:[,-]\d+)*")


def format_markdown(proof: Proof) -> str:
    rows = [format_test_count(proof)]
    if proof.scope.base:
        head, base = map(abbreviate_revision, (proof.scope.head, proof.scope.base))
        rows.append(f"**Scope:** `{head}` against `{base}` (change type: {proof.change_type})")
    for label, names, more in list_name_rows(proof):
        rows.append(f"**{label}:** {', '.join(map(_format_code_span, names))}{more}")
    blocks = [
        f"## patchloop: {proof.verdict}",
        format_prose(format_headline(proof)),
        "\n".join(f"- {row}" for row in rows),
        *map(_format_section, list_sections(proof)),
        *(_format_collapsed_block(title, text) for title, text in list_appendices(proof)),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_section(section: Section) -> str:
    bullets = []
    for remedy, items in section.group_by_remedy():
        bullets += [_format_item(item, is_name=section.has_names) for item in items]
        if remedy:
            bullets[-1] += f"\n\n**{format_remedy_label(items)}:** {format_prose(remedy)}"
    bullets += [section.overflow] if section.overflow else []
    lines = (f"- {indent(bullet, '  ').lstrip()}" for bullet in bullets)
    return f"### {section.heading}\n\n" + "\n".join(lines)


def _format_item(item: Item, *, is_name: bool) -> str:
    text = (_format_code_span if is_name else format_prose)(item.short_text)
    blocks = [f"{_format_code_span(item.location)}: {text}" if item.file else text]
    if item.diff_lines:
        blocks.append(_format_code_block("\n".join(item.diff_lines), "diff"))
    if item.output:
        blocks.append(_format_collapsed_block("Output", item.output))
    return "\n\n".join(blocks)


def format_prose(line: str) -> str:
    """Only plain words stay outside code, so `line` has no markup, link or mention."""

    def format_token(match: re.Match[str]) -> str:
        if match["word"] and _PLAIN_WORD.fullmatch(match["word"]):
            return match[0]
        return _format_code_span(match["code"] or match["word"]) + match["punctuation"]

    return _TOKEN.sub(format_token, line)


def _format_code_span(line: str) -> str:
    delimiter, padding = _create_delimiter(line, 1), " " * ("`" in line)
    return f"{delimiter}{padding}{line or ' '}{padding}{delimiter}"


def _format_code_block(text: str, language: str = "") -> str:
    fence = _create_delimiter(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _format_collapsed_block(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{_format_code_block(text)}\n\n</details>"


def _create_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])
