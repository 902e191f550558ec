"""Relations between files: imports, identifier references, tests and co-change."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable

from patchloop.context.documents import DEFINITION_PREFIX, IMPORT_PREFIX
from patchloop.context.index import RepositoryIndex
from patchloop.context.roles import FileRole, get_module_path, get_subject_name
from patchloop.context.scores import Scores
from patchloop.context.tokenizer import analyze_word, split_words
from patchloop.languages.syntax import detect_language

# An identifier that more files define, or reference, is too common to link them.
_MAX_DEFINING_FILES = 3
_MAX_REFERENCING_FILES = 200


def find_imported_files(index: RepositoryIndex, file_id: int) -> set[int]:
    if index.paths[file_id].endswith(".go"):  # Go imports packages; identifiers link its files
        return set()
    modules = index.load_details(file_id).imports
    imported_ids = (_resolve_import(index, file_id, module) for module in modules)
    return {other_id for other_id in imported_ids if other_id is not None and other_id != file_id}


def find_importing_files(index: RepositoryIndex, file_id: int) -> set[int]:
    term = IMPORT_PREFIX + get_module_path(index.paths[file_id]).rpartition("/")[2]
    candidates = index.load_postings([term])[term].count_by_document()
    nearest = _sort_by_proximity(index, file_id, candidates)[:_MAX_REFERENCING_FILES]
    return {other_id for other_id in nearest if file_id in find_imported_files(index, other_id)}


def score_defining_files(index: RepositoryIndex, source: bytes) -> Scores:
    """Score the files that define the identifiers in `source`."""
    terms = {
        DEFINITION_PREFIX + word.decode()
        for word in set(split_words(source))
        if word.isascii() and _is_distinctive(word)
    }
    scores: Scores = defaultdict(float)
    for postings in index.load_postings(sorted(terms)).values():
        if len(defining_ids := postings.count_by_document()) <= _MAX_DEFINING_FILES:
            for file_id in defining_ids:
                scores[file_id] += 1 / len(defining_ids)
    return scores


def score_referencing_files(index: RepositoryIndex, file_id: int) -> Scores:
    """Score the files that contain the identifiers which `file_id` defines."""
    names = {definition.name.encode() for definition in index.load_details(file_id).definitions}
    terms = {term for name in names if _is_distinctive(name) for term in analyze_word(name)[-1:]}
    scores: Scores = defaultdict(float)
    for postings in index.load_postings(sorted(terms)).values():
        if len(referencing_ids := postings.count_by_document()) <= _MAX_REFERENCING_FILES:
            for other_id in referencing_ids.keys() - {file_id}:
                scores[other_id] += 1 / math.sqrt(len(referencing_ids))
    return scores


def score_cochanged_files(index: RepositoryIndex, file_id: int) -> Scores:
    """Score files by their share of the commits of `file_id`. Small commits weigh more."""
    commit_ids = index.catalog.commits_by_file[file_id]
    scores: Scores = defaultdict(float)
    for commit_id in commit_ids:
        changed_ids = index.catalog.files_by_commit[commit_id]
        for other_id in changed_ids:
            scores[other_id] += 1 / math.sqrt(len(changed_ids)) / (len(commit_ids) + 2)
    scores.pop(file_id, None)
    return scores


def find_test_counterparts(index: RepositoryIndex, file_id: int) -> list[int]:
    """Return a test's source files or a source file's tests, matched by name, nearest first."""
    role = FileRole.CODE if index.roles[file_id] is FileRole.TEST else FileRole.TEST
    same_subject = index.catalog.files_by_subject[get_subject_name(index.paths[file_id])]
    counterparts = (other_id for other_id in same_subject if index.roles[other_id] is role)
    return _sort_by_proximity(index, file_id, counterparts)


def score_neighbors(index: RepositoryIndex, file_id: int, content: bytes) -> Scores:
    """Score the files that `file_id` depends on, and those that depend on it."""
    scores: Scores = defaultdict(float)
    family = _get_language_family(index.paths[file_id])
    # In the other languages, a shared identifier without an import is mostly a coincidence.
    identifier_weight = 1 if family in ("go", "java", "c") else 0.2
    for related in (score_defining_files(index, content), score_referencing_files(index, file_id)):
        for other_id, score in related.items():
            if _get_language_family(index.paths[other_id]) == family:
                scores[other_id] += identifier_weight * math.log1p(score)
    for other_id in find_imported_files(index, file_id) | find_importing_files(index, file_id):
        scores[other_id] += 1
    scores.pop(file_id, None)
    return scores


def _resolve_import(index: RepositoryIndex, file_id: int, import_path: str) -> int | None:
    """An import path may start with a package name or alias, and end in members of the module."""
    if is_relative := import_path.startswith("."):
        directory = posixpath.dirname(index.paths[file_id])
        import_path = posixpath.normpath(posixpath.join(directory, import_path))
    parts = get_module_path(import_path.removeprefix("@/").removeprefix("~/")).split("/")
    family = _get_language_family(index.paths[file_id])
    for end in range(len(parts), max(len(parts) - 3, 0), -1):
        for start in range(1 if is_relative or end < 2 else 2):
            suffix = "/" + "/".join(parts[start:end])
            matching_ids = [
                other_id
                for other_id in index.find_modules(parts[end - 1])
                if other_id != file_id and _get_language_family(index.paths[other_id]) == family
                if (module := "/" + get_module_path(index.paths[other_id])).endswith(suffix)
                if not is_relative or module == suffix
            ]
            if matching_ids:
                return _sort_by_proximity(index, file_id, matching_ids)[0]
    return None


def _sort_by_proximity(index: RepositoryIndex, file_id: int, other_ids: Iterable[int]) -> list[int]:
    """Sort by the number of directory names shared with `file_id`, then by depth."""
    own_directories = set(index.paths[file_id].split("/")[:-1])

    def compute_distance(other_id: int) -> tuple[int, int, int]:
        directories = index.paths[other_id].split("/")[:-1]
        shared_count = sum(directory in own_directories for directory in directories)
        return -shared_count, len(directories), other_id

    return sorted(other_ids, key=compute_distance)


def _get_language_family(path: str) -> str | None:
    language = detect_language(path)
    if language in ("typescript", "tsx") or path.endswith((".vue", ".svelte")):
        return "javascript"
    return "c" if language == "cpp" else language


def _is_distinctive(identifier: bytes) -> bool:
    """A short lower-case identifier is as likely to be a word in a comment."""
    return len(identifier) > 3 and (
        b"_" in identifier or not identifier.islower() or len(identifier) > 7
    )
