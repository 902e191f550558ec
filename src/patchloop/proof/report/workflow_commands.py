"""The report as GitHub Actions workflow commands, which annotate the lines of a diff."""

import re
from collections import Counter

from patchloop.proof.report.sections import Item, Section, list_sections
from patchloop.proof.results import Proof
from patchloop.text import encode_text

_MAX_ANNOTATIONS_PER_LEVEL = 10  # GitHub's limit for one step
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def format_annotations(proof: Proof) -> list[str]:
    """Return one command for each violation, and for each other finding that has a file."""
    commands, counts = [], Counter[str]()
    for section in list_sections(proof):
        for item in section.items:
            is_annotated = item.file or section.level == "error"
            if is_annotated and counts[section.level] < _MAX_ANNOTATIONS_PER_LEVEL:
                counts[section.level] += 1
                commands.append(_format_command(section, item))
    return commands


def escape_workflow_commands(text: str) -> str:
    """Insert a space into each sequence that the runner would execute as a command."""
    return re.sub(r"(?m)^[^\S\n]*:(?=:)|##(?=\[)", r"\g<0> ", text)


def _format_command(section: Section, item: Item) -> str:
    properties = {"file": item.file, "line": item.line, "title": f"patchloop: {section.title}"}
    pairs = (f"{k}={str(v).translate(_PROPERTY_ESCAPES)}" for k, v in properties.items() if v)
    message = "\n".join(filter(None, [item.short_text, *item.diff_lines, item.remedy]))
    command = f"::{section.level} {','.join(pairs)}::{message.translate(_MESSAGE_ESCAPES)}"
    return encode_text(command).decode()  # a file name may contain lone surrogates
