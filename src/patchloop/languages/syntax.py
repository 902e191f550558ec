"""Parse source files with tree-sitter. A grammar is loaded when it is first needed."""

import functools
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Tree

_SUFFIXES_BY_LANGUAGE = {
    "python": "py pyi",
    "go": "go",
    "javascript": "js jsx mjs cjs",
    "typescript": "ts mts cts",
    "tsx": "tsx",
    "rust": "rs",
    "java": "java",
    "c": "c",
    "cpp": "cc cpp cxx h hh hpp hxx",
}
_LANGUAGE_BY_SUFFIX = {
    suffix: language
    for language, suffixes in _SUFFIXES_BY_LANGUAGE.items()
    for suffix in suffixes.split()
}


def detect_language(path: str) -> str | None:
    """Return the name of the grammar for `path`, or None if there is none."""
    _, dot, suffix = path.rpartition(".")
    return _LANGUAGE_BY_SUFFIX.get(suffix.lower()) if dot else None


def parse_source(path: str, source: bytes) -> Tree | None:
    """Return None if there is no grammar. Invalid syntax only sets `root_node.has_error`."""
    if not (language := detect_language(path)):
        return None
    from tree_sitter import Parser

    return Parser(_load_grammar(language)).parse(source)


@functools.cache
def _load_grammar(language: str) -> Language:
    from tree_sitter import Language

    if language in ("typescript", "tsx"):
        package = importlib.import_module("tree_sitter_typescript")
        return Language(getattr(package, f"language_{language}")())
    return Language(importlib.import_module(f"tree_sitter_{language}").language())
