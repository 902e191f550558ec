"""The languages whose functions, tests and assertions can be analysed."""

import functools
from pkgutil import resolve_name

from patchloop.languages.model import Language, ParsedFile
from patchloop.languages.syntax import detect_language, parse_source

_LANGUAGES = {  # by the name of the grammar
    "python": "python:Python",
    "go": "go:Go",
    "javascript": "javascript:JavaScript",
    "typescript": "javascript:JavaScript",
    "tsx": "javascript:JavaScript",
    "rust": "rust:Rust",
    "java": "java:Java",
}


def find_language(path: str) -> Language | None:
    name = _LANGUAGES.get(detect_language(path) or "")
    return _load_language(name) if name else None


def parse_file(path: str, source: bytes, *, is_test: bool = False) -> ParsedFile | None:
    """Return `None` if the file's language is not supported."""
    language = find_language(path)
    tree = language and parse_source(path, source)
    return (
        ParsedFile(path, source, tree.root_node, language, is_test) if language and tree else None
    )


@functools.cache
def _load_language(name: str) -> Language:
    language: Language = resolve_name(f"{__package__}.{name}")()
    return language
