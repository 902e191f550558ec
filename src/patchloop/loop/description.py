"""Render PR.md. Test results come from the recorded proof, and untrusted text is only quoted.

The length limits here, in `markdown.py` and in the template keep a description below GitHub's
maximum of 65,536 characters.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

from patchloop.loop import markdown
from patchloop.loop.result import Result
from patchloop.proof.report.markdown import format_prose
from patchloop.proof.report.sections import (
    Item,
    Section,
    create_expectation_section,
    create_violation_section,
    list_advisory_sections,
    sanitize_line,
)
from patchloop.text import encode_text

if TYPE_CHECKING:
    from jinja2 import Template

_MAX_TITLE_CHARS = 72
_MAX_TEMPLATE_CHARS = 12_000
_MAX_FINDINGS_CHARS = 1500  # for each section of the proof

_HEADING_OR_CODE = re.compile(r"^(```|~~~)(?s:.*?)^\1|^(?P<heading>#{1,6} .*|\*\*.+\*\*:?)$", re.M)
# Each section, with a pattern for the headings under which a repository's template expects it.
_HEADING_PATTERNS = {
    "Issue": r"(related|linked|which) issue|issue ref|^\W*(issues?|references?|fixes|closes)\b",
    "Disclosure": r"\b(ai|llm)\b",
    "Test plan": r"\btest(ing|ed|s)?\b|verif|validat",
    "Problem": r"problem|motivation|\bwhy\b|context|background|current behaviou?r",
    "Solution": r"solution|descri|summary|purpose|\bwhat\b|changes|overview|new behaviou?r",
}
_CHECKLIST_HEADING = r"check ?list|\b(type|kind)s?\b|breaking|user-facing"
_ISSUE_PLACEHOLDER = rf"(?im)^[-*> \t]*(?:{markdown.CLOSING_KEYWORD}|refs?)[:* \t]*(#.*)?$"


def render_description(result: Result, *, template: str | None = None) -> str:
    """Return the title as a heading, then the body. `template` is the repository's PR template."""
    sections = {name: _render_section(name, result) for name in (*_HEADING_PATTERNS, "Review")}
    title = markdown.escape_html_and_images(format_title(result))
    parts = [f"# {title}", _render_section("Outcome", result)]
    for heading, text in _split_template(_clean_template(template or "")):
        parts += [heading, sections.pop(_match_section(heading), ""), text]
    remaining_names = filter(sections.get, ("Problem", "Solution", "Test plan", "Review"))
    parts += [f"## {name}\n\n{sections[name]}" for name in remaining_names]
    parts += ["---", sections.get("Issue", ""), _render_section("Footer", result)]
    description = "\n\n".join(filter(None, parts)) + "\n"
    return encode_text(description).decode()  # a file name may contain lone surrogates


def format_title(result: Result) -> str:
    """Return the title of the pull request, which is also its commit subject."""
    summary = result.plan.summary if result.plan and result.patch else ""
    if not 0 < len(summary.strip()) <= _MAX_TITLE_CHARS:
        summary = re.sub(r"(?i)^\s*(\[bug\]:?|bug:)\s*(?=\S)", "", result.task.title)
    summary = markdown.truncate_text(" ".join(summary.split()).removesuffix("."), _MAX_TITLE_CHARS)
    if result.patch and not re.match(r"[a-z]+(\(.+\))?!?: ", summary):
        summary = f"fix: {summary}"
    label = "" if result.approved else f"[{result.status.replace('_', ' ')}] "
    return label + markdown.escape_github_references(summary)


def _clean_template(template: str) -> str:
    """Remove HTML comments and the placeholder for an issue number, and clear every checkbox."""
    text = "\n".join(template.removeprefix("\ufeff")[: 10 * _MAX_TEMPLATE_CHARS].splitlines())
    text = re.sub(r"(?s)<!--.*?(-->|\Z)", "", text)
    text = re.sub(_ISSUE_PLACEHOLDER, "", text)
    text = re.sub(r"(?im)^([ \t]*[-*] )\[x\]", r"\1[ ]", text)  # the run has verified none of them
    text = markdown.escape_github_references(re.sub(r"\n{3,}", "\n\n", text))
    return markdown.truncate_text(text, _MAX_TEMPLATE_CHARS)


def _split_template(text: str) -> list[tuple[str, str]]:
    """Return each heading with its text. The text before the first heading has an empty one."""
    sections, heading, offset = [], "", 0
    for match in _HEADING_OR_CODE.finditer(text):
        if match["heading"]:
            sections.append((heading, text[offset : match.start()].strip()))
            heading, offset = match["heading"], match.end()
    return [*sections, (heading, text[offset:].strip())]


def _match_section(heading: str) -> str:
    """Return the name of the section that belongs under `heading`, or an empty string."""
    if not re.search(_CHECKLIST_HEADING, heading, re.IGNORECASE):
        for name, pattern in _HEADING_PATTERNS.items():
            if re.search(pattern, heading, re.IGNORECASE):
                return name
    return ""


def _render_section(name: str, result: Result) -> str:
    template = _load_jinja_template()
    context = template.new_context({"result": result, "proof": result.proof})
    return "".join(template.blocks[name.lower().replace(" ", "_")](context)).strip()


def _format_findings(section: Section) -> str:
    """Return a list of as many items as fit in `_MAX_FINDINGS_CHARS`."""
    bullets, char_count = list[str](), 0
    for item in section.items:
        bullet = f"- {_format_finding(item, is_name=section.has_names)}"
        if (char_count := char_count + len(bullet)) > _MAX_FINDINGS_CHARS:
            bullets.append(f"- and {len(section.items) - len(bullets):,} more")
            break
        bullets.append(bullet)
    return "\n".join(bullets)


def _format_finding(item: Item, *, is_name: bool) -> str:
    location = f"{markdown.format_code_span(item.location)}: " if item.file else ""
    text = markdown.format_code_span(item.text) if is_name else _format_sentence(item.text)
    code = [(label, code) for label, code in (("Old", item.old), ("New", item.new)) if code]
    lines = (f"\n  - {label}: {markdown.format_code_span(text)}" for label, text in code)
    return location + text + "".join(lines)


def _format_sentence(text: str) -> str:
    return markdown.escape_github_references(format_prose(sanitize_line(text, 200)), in_code=True)


@cache
def _load_jinja_template() -> Template:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(
        escape_github_references=markdown.escape_github_references,
        format_bullets=markdown.format_bullets,
        format_code_block=markdown.format_code_block,
        format_code_span=markdown.format_code_span,
        format_commands=markdown.format_commands,
        format_findings=_format_findings,
        format_inline_text=markdown.format_inline_text,
        format_quote=markdown.format_quote,
    )
    environment.globals.update(
        create_expectation_section=create_expectation_section,
        create_violation_section=create_violation_section,
        list_advisory_sections=list_advisory_sections,
    )
    return environment.get_template("description.md.j2")
