"""Select the unchanged test files that define what changed ones use, or use what they define."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from patchloop.languages.kinds import classify_file
from patchloop.languages.registry import find_language
from patchloop.proof.patch.change import Change
from patchloop.proof.patch.outline import Part, parse_outline
from patchloop.text import decode_text

MAX_CONTEXT_FILES = 30
_DEFINITION = re.compile(r"\b(?:def|func|fn|function|class|void|const|var)\s+(\w+)")
_HOOK = re.compile(rb"autouse|def pytest_|func (TestMain|init)\(")


def select_context_files(
    change: Change, base: Mapping[str, bytes], code_paths: list[str], data_paths: list[str]
) -> list[str]:
    used, provided = set[str](), set[str]()
    for path in filter(change.is_test, code_paths):
        removed, added = _diff_parts(change, path)
        if any(part.kind != "import" for part in removed):
            used.update(word for part in removed | added for word in part.words)
        provided.update(part.name for part in removed if part.kind == "helper")
        # A hook can replace a function of the product that it names, for any test.
        hooks = (decode_text(part.text) for part in removed | added if _runs_implicitly(part))
        provided.update(word for text in hooks for word in re.findall(r"\w{3,}", text))
    data_names = [name for path in data_paths for name in list_data_names(path)]
    if not (used or provided or data_names):
        return []
    languages = set(map(find_language, code_paths))
    directories = {PurePosixPath(path).parent for path in (*code_paths, *data_paths)}
    scores: dict[str, tuple[int, int, bool]] = {}
    for path in base:
        if (
            path in change.new
            or not (language := find_language(path))
            or classify_file(path) != "test"
        ):
            continue
        is_near = PurePosixPath(path).parent in directories
        if not data_names and (
            language not in languages or (language.name == "go" and not is_near)
        ):
            continue
        text = decode_text(base[path])
        is_support = language.shares_directory_scope or _is_support_file(path)
        defined = used.intersection(_DEFINITION.findall(text)) if is_support else ()
        dependency_count = len(defined) + sum(name in text for name in data_names)
        mention_count = len(provided.intersection(re.findall(r"\w+", text))) if provided else 0
        if dependency_count or mention_count:
            scores[path] = dependency_count, mention_count, is_near
    return sorted(scores, key=scores.__getitem__, reverse=True)[:MAX_CONTEXT_FILES]


def changes_support_code(change: Change, path: str) -> bool:
    """Whether code other than tests, imports and new helpers changed."""
    removed, added = _diff_parts(change, path) if change.is_test(path) else (set(), set())
    is_helper_edited = any(part.kind == "helper" for part in removed)
    return is_helper_edited or any(map(_runs_implicitly, removed | added))


def list_data_names(path: str) -> list[str]:
    """List the strings by which a test can refer to a data file."""
    file = PurePosixPath(path)
    return [file.name, *({file.parent.name} - {"", "test", "tests"})]


def _diff_parts(change: Change, path: str) -> tuple[set[Part], set[Part]]:
    versions = (change.old[path], change.new[path])
    old, new = (set(parse_outline(path, file.data if file else b"")) for file in versions)
    return old - new, new - old


def _runs_implicitly(part: Part) -> bool:
    is_statement = part.kind == "other" and not part.text.startswith(b"package ")
    return is_statement or (part.kind != "test" and bool(_HOOK.search(part.text)))


def _is_support_file(path: str) -> bool:
    name = PurePosixPath(path).name
    return name == "conftest.py" or classify_file(name) != "test"
