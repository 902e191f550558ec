"""Merge the code blocks of a reply into files, one definition at a time.

A small model returns one method in place of a whole file, repeats unchanged code, and adds usage
examples. Merging by definition applies the intended change and never deletes other code.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from patchloop.languages.outline import Definition
from patchloop.languages.syntax import detect_language
from patchloop.loop.coders.small_model.definitions import (
    get_definition_code,
    is_equivalent_code,
    list_definitions,
)
from patchloop.loop.coders.small_model.imports import update_imports
from patchloop.loop.coders.small_model.prompt_files import FileContents

_CODE_BLOCK = re.compile(r"^[ \t]*```[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
# A one-line `assert` in Python, or a block that ends with `t.Error` or `t.Fatal` in Go.
_ASSERTION = re.compile(
    r"^ {4}assert .*[^\s,(\[{\\]$|^(?:\t| {4}){2}t\.(?:Error|Fatal).*\n(?:\t| {4})}$", re.MULTILINE
)
_JAVASCRIPT_TEST = re.compile(r"^(test|it)\(.*?^}\);?$", re.DOTALL | re.MULTILINE)
_ELLIPSIS_LINE = re.compile(r"^\s*((#|//)\s*)?(\.\.\.|…)", re.MULTILINE)
_MAX_TRUNCATED_VERSIONS = 3
_MIN_WHOLE_FILE_RATIO = 0.7  # a shorter block is taken for an excerpt of the file


def splice_fix(reply: str, sources: Mapping[str, str]) -> FileContents:
    """Return the files of `sources` that `reply` changes. Only its first effective block counts."""
    paths = sorted(sources, key=lambda path: -reply.rfind(path))  # the last one mentioned first
    for block in _extract_code_blocks(reply):
        files = dict(sources)
        for path in paths:
            if detect_language(path) is None and _is_whole_file(path, block, reply, sources[path]):
                files[path] = block
        files |= _merge_definitions(block, paths, sources)
        if changed_files := {path: text for path, text in files.items() if text != sources[path]}:
            return changed_files
    return {}


def splice_test(reply: str, path: str, text: str, sources: Mapping[str, str]) -> list[str]:
    """Return versions of the test file `text` with the reply's first new test appended.

    Existing tests never change. Each further assertion is another chance for a wrong expected
    value, so there is one version per assertion, truncated after it. The complete test is last.
    """
    existing_code = {
        definition.name: get_definition_code(definition, text)
        for definition in list_definitions(path, text)
    }
    for block in _extract_code_blocks(reply):
        if code := next(_iterate_new_tests(path, block, existing_code), None):
            closing = "\n}" if path.endswith(".go") else ""
            prefixes = [code[: match.end()] + closing for match in _ASSERTION.finditer(code)]
            return [
                update_imports(path, _append_code(text, path, version), text, block, sources)
                for version in dict.fromkeys([*prefixes[:_MAX_TRUNCATED_VERSIONS], code])
            ]
    return []


def _extract_code_blocks(reply: str) -> list[str]:
    """The last block may lack its closing fence. A reply with no fence is one block."""
    return [textwrap.dedent(block) for block in _CODE_BLOCK.findall(reply) or [reply]]


def _merge_definitions(
    block: str, paths: Sequence[str], sources: Mapping[str, str]
) -> FileContents:
    """Replace each definition in the first file of `paths` that has it. Return the edited files."""
    edited_files: FileContents = {}
    matched_definitions = set()
    for path in paths:
        for definition, code in _iterate_leaf_definitions(path, block):
            if definition in matched_definitions:
                continue
            text = edited_files.get(path, sources[path])
            if original := _find_original(definition, path, text):
                matched_definitions.add(definition)
                if _can_replace(original, code, path, text):
                    edited_files[path] = _replace_definition(text, original, code)
    for path, text in edited_files.items():
        for definition, code in _iterate_leaf_definitions(path, block):
            if definition not in matched_definitions and re.search(rf"\b{definition.name}\b", text):
                text = _insert_definition(text, path, definition, code)
        edited_files[path] = update_imports(path, text, sources[path], block, sources)
    return edited_files


def _iterate_new_tests(path: str, block: str, existing_code: Mapping[str, str]) -> Iterator[str]:
    for definition, code in _iterate_leaf_definitions(path, block):
        name = definition.name
        is_copy = is_equivalent_code(code, existing_code.get(name, ""))
        if name.lower().startswith("test") and not is_copy:
            new_name = f"{name}_issue" if name in existing_code else name
            code = code.replace(name, new_name, 1)
            # Drop the parameters, because the model requests fixtures that do not exist.
            yield re.sub(rf"^def {new_name}\(.*\)", f"def {new_name}()", code)
    if match := _JAVASCRIPT_TEST.search(block):
        yield match[0]


def _iterate_leaf_definitions(path: str, block: str) -> Iterator[tuple[Definition, str]]:
    """Yield a class's members in place of the class, because `block` may omit some of them."""
    definitions = list_definitions(path, block)
    for definition in definitions:
        if not _has_members(definition, definitions):
            yield definition, get_definition_code(definition, block)


def _has_members(definition: Definition, definitions: Sequence[Definition]) -> bool:
    return definition.kind == "type" and any(
        definition.start < other.start <= definition.end for other in definitions
    )


def _find_original(definition: Definition, path: str, text: str) -> Definition | None:
    """Return the only match in `text`. A definition with no owner may also match a method."""
    same_name = [
        other
        for other in list_definitions(path, text)
        if (other.name, other.kind) == (definition.name, definition.kind)
    ]
    matches = [other for other in same_name if other.owner == definition.owner]
    if not matches and not definition.owner:
        matches = same_name
    return matches[0] if len(matches) == 1 else None


def _can_replace(original: Definition, code: str, path: str, text: str) -> bool:
    """Return False if `code` changes nothing, or is incomplete: a class header or an ellipsis."""
    return not (
        _has_members(original, list_definitions(path, text))
        or _ELLIPSIS_LINE.search(code)
        or is_equivalent_code(code, get_definition_code(original, text))
    )


def _replace_definition(text: str, original: Definition, code: str) -> str:
    lines = text.split("\n")
    first_index = original.start - 1
    lines[first_index : original.end] = [_indent_code(code, lines[first_index], text)]
    return "\n".join(lines)


def _insert_definition(text: str, path: str, definition: Definition, code: str) -> str:
    """Add a method, helper function or constant that the changed code refers to."""
    definitions, lines = list_definitions(path, text), text.split("\n")
    siblings = [other for other in definitions if other.owner and other.owner == definition.owner]
    if siblings:
        last = siblings[-1]
        lines[last.end : last.end] = ["", _indent_code(code, lines[last.start - 1], text)]
    elif definition.kind != "value":
        return _append_code(text, path, code)
    elif definition.name.lstrip("_")[:1].isupper() and definitions:  # not an example's variable
        first_index = definitions[0].start - 1
        lines[first_index:first_index] = [code, "", ""]
    return "\n".join(lines)


def _append_code(text: str, path: str, code: str) -> str:
    separator = "\n\n\n" if path.endswith(".py") else "\n\n"
    return f"{text.rstrip()}{separator}{_indent_code(code, '', text)}\n".lstrip("\n")


def _indent_code(code: str, reference_line: str, file_text: str) -> str:
    """Indent `code` like `reference_line`, with tabs if `file_text` uses them."""
    if "\n\t" in file_text:
        code = re.sub(r"^( {4})+", lambda match: "\t" * (len(match[0]) // 4), code, flags=re.M)
    code = re.sub(r"[ \t]+$", "", code, flags=re.MULTILINE)
    return textwrap.indent(code, reference_line.removesuffix(reference_line.lstrip()))


def _is_whole_file(path: str, block: str, reply: str, text: str) -> bool:
    """Return whether `block` is a complete replacement for `text`, introduced by `path`."""
    preceding_text = reply[: reply.find(block.strip()[:40])][-200:]
    is_terminated = reply.count("```") > 1 or reply.endswith("\n")  # not truncated in mid-line
    return (
        is_terminated
        and path in preceding_text
        and len(block) > len(text) * _MIN_WHOLE_FILE_RATIO
        and not _ELLIPSIS_LINE.search(block)
    )
