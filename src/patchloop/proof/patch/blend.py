"""For a file with both source and tests, combine one version's source with another's tests."""

import functools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from patchloop.languages.rust import is_test_item, list_attributes
from patchloop.languages.syntax import parse_source

if TYPE_CHECKING:
    from tree_sitter import Node

_TestSpans = dict[
    tuple[bytes, ...], list[tuple[int, int]]
]  # the spans of tests, by enclosing module

_SECTION_BODY = rb".*(?:\n(?!\[).*)*\n?"
_MAKE_TEST_RULES = (
    rb"(?:(?:test|check)[\w-]* *:(?!=).*(?:\n(?:\t.*|\r?$))*|\w*TEST\w* *[:?+]?=.*)\n?"
)
_SECTIONS = {
    "pyproject.toml": rb"\[+tool\.(?:pytest|coverage|tox)\b" + _SECTION_BODY,
    "setup.cfg": rb"\[(?:tool:pytest|coverage:)" + _SECTION_BODY,
    "Cargo.toml": rb"\[\[test\]\]" + _SECTION_BODY,
    **dict.fromkeys(("Makefile", "makefile", "GNUmakefile"), _MAKE_TEST_RULES),
}
_RUNNER_KEYS = ("jest", "vitest", "mocha", "ava", "c8", "nyc")


@functools.lru_cache(maxsize=16)
def blend_versions(path: str, source: bytes, tests: bytes) -> bytes:
    if path.rpartition("/")[2] == "package.json":
        return _blend_package(source, tests)
    source_spans, test_spans = _find_test_spans(path, source), _find_test_spans(path, tests)
    if _extract_tests(source, source_spans) == _extract_tests(tests, test_spans):
        return source
    if _remove_tests(source, source_spans).split() == _remove_tests(tests, test_spans).split():
        return tests
    edits = [(start, end, b"") for spans in source_spans.values() for start, end in spans]
    ends = dict(_list_module_ends(path, source))
    for module, texts in _extract_tests(tests, test_spans).items():
        if module in ends:
            edits.append((ends[module], ends[module], b"\n".join([b"", *texts, b""])))
    return replace_spans(source, edits)


def replace_spans(text: bytes, edits: list[tuple[int, int, bytes]]) -> bytes:
    """Replace spans that don't overlap."""
    pieces, offset = [], 0
    for start, end, new in sorted(edits):
        pieces += [text[offset:start], new]
        offset = end
    return b"".join([*pieces, text[offset:]])


def _extract_tests(text: bytes, test_spans: _TestSpans) -> dict[tuple[bytes, ...], list[bytes]]:
    return {
        key: [text[a:b].strip() for a, b in spans] for key, spans in test_spans.items() if spans
    }


def _remove_tests(text: bytes, test_spans: _TestSpans) -> bytes:
    return replace_spans(
        text, [(start, end, b"") for spans in test_spans.values() for start, end in spans]
    )


def _find_test_spans(path: str, text: bytes) -> _TestSpans:
    if section := _SECTIONS.get(path.rpartition("/")[2]):
        return {(): [match.span() for match in re.finditer(b"(?m)^" + section, text)]}
    return {name: list(_list_rust_tests(body)) for name, body in _list_rust_modules(path, text)}


def _list_module_ends(path: str, text: bytes) -> Iterator[tuple[tuple[bytes, ...], int]]:
    yield from ((name, body.end_byte - 1) for name, body in _list_rust_modules(path, text))
    yield (), len(text)


def _list_rust_modules(path: str, text: bytes) -> Iterator[tuple[tuple[bytes, ...], Node]]:
    tree = parse_source(path, text) if path.endswith(".rs") else None
    pending: list[tuple[tuple[bytes, ...], Node]] = [((), tree.root_node)] if tree else []
    for name, body in pending:
        yield name, body
        tests = {end for _, end in _list_rust_tests(body)}
        for item in body.named_children:
            inner_body, name_node = (
                item.child_by_field_name("body"),
                item.child_by_field_name("name"),
            )
            if item.type == "mod_item" and inner_body and name_node and item.end_byte not in tests:
                pending.append(((*name, name_node.text or b""), inner_body))


def _list_rust_tests(body: Node) -> Iterator[tuple[int, int]]:
    for item in body.named_children:
        if item.type != "attribute_item" and not item.is_extra and is_test_item(item):
            yield list_attributes(item)[0].start_byte, item.end_byte


def _blend_package(source: bytes, tests: bytes) -> bytes:
    try:
        manifest, own_settings = _split_package(source)
        other_manifest, settings = _split_package(tests)
    except ValueError, AttributeError, TypeError, RecursionError:  # npm reports the error
        return source
    if own_settings == settings:
        return source
    if manifest == other_manifest:
        return tests
    scripts = manifest["scripts"] | settings["scripts"]
    return json.dumps(manifest | settings | {"scripts": scripts}, indent=2).encode()


def _split_package(text: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a `package.json` without its test settings, and those settings."""
    manifest = json.loads(text)
    scripts = manifest.setdefault("scripts", {})
    settings = {key: manifest.pop(key) for key in _RUNNER_KEYS if key in manifest}
    settings["scripts"] = {key: scripts.pop(key) for key in list(scripts) if "test" in key}
    return manifest, settings
