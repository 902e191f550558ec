"""Render an annotation as a task or a prompt for a model."""

from pathlib import Path
from textwrap import shorten

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined

from patchloop.annotations.schema import Annotation
from patchloop.loop.task import Task

_TEMPLATES = Environment(
    loader=PackageLoader("patchloop.annotations.autofix", "prompts"),
    undefined=StrictUndefined,
    trim_blocks=True,
)
_ELEMENT_FIELDS = (
    "url",
    "element",
    "sourceFile",
    "reactComponents",
    "components",
    "elementPath",
    "cssClasses",
    "attributes",
    "selectedText",
    "nearbyText",
    "accessibility",
    "computedStyles",
    "boundingBox",
    "placement",
    "rearrange",
    "frame",
)
_MAX_FIELD_CHARS = 2000
_CONSTRAINTS = (
    "Change only what the note asks for. Add no test for a change of looks or wording.",
    "If only its author can say what is meant, decline and give `question`.",
    "Your last words are shown to the author: one or two plain sentences.",
)


def render_prompt(name: str, **variables: object) -> str:
    return _TEMPLATES.get_template(f"{name}.md").render(variables).strip()


def build_task(annotation: Annotation, project_directory: Path) -> Task:
    fields = msgspec.to_builtins(annotation)
    element_fields = {
        name: _format_field(fields[name], project_directory)
        for name in _ELEMENT_FIELDS
        if fields.get(name)
    }
    title = shorten(f"{annotation.comment} ({annotation.element})", 120, placeholder="…")
    body = render_prompt("note", annotation=annotation, element_fields=element_fields)
    return Task(title, body, constraints=_CONSTRAINTS)


def _format_field(value: object, project_directory: Path) -> str:
    """Return one line that cannot close the prompt's `<element>` tag."""
    line = " ".join(str(value).split()).removeprefix(f"{project_directory}/")
    return line[:_MAX_FIELD_CHARS].replace("</element", "<\\/element")
