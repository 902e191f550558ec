"""The query-independent index of one checkout snapshot: its files and its history."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import msgspec

from patchloop.context.cache import SegmentCache
from patchloop.context.checkout import CheckoutSnapshot, FileVersion
from patchloop.context.corpus import Corpus, PostingList, StoredDocument, index_documents
from patchloop.context.documents import (
    SKIPPED_SUMMARY,
    CommitSummary,
    FileDetails,
    list_commits,
    read_commit_batches,
    read_file_batches,
)
from patchloop.context.parallel import run_concurrently
from patchloop.context.roles import FileRole, classify_role, get_module_path, get_subject_name
from patchloop.context.tokenizer import extract_terms
from patchloop.languages.outline import Definition, extract_outline

_CATALOG_KEY = "catalogue"
_STORED_FIELD_NAMES = {
    "blob_ids": "blobs",
    "files_by_path_term": "by_path_term",
    "files_by_module_name": "by_name",
    "files_by_subject": "by_subject",
    "is_fix_by_commit": "fixes",
    "files_by_commit": "touched",
    "commits_by_file": "changes",
}


class IndexCatalog(msgspec.Struct, rename=_STORED_FIELD_NAMES):
    """Lookup tables. File ids follow the order of paths, and commit ids start at the newest."""

    paths: list[bytes]
    blob_ids: list[str]
    roles: list[FileRole]
    files: Corpus
    files_by_path_term: dict[str, list[int]]
    files_by_module_name: dict[bytes, list[int]]  # the last component, in lower case
    files_by_subject: dict[str, list[int]]
    commits: Corpus
    is_fix_by_commit: list[bool]
    files_by_commit: list[list[int]]
    commits_by_file: list[list[int]]


class RepositoryIndex:
    """Methods that read the cache must run through `cache.run_in_thread`."""

    def __init__(
        self, cache: SegmentCache, checkout: CheckoutSnapshot, catalog: IndexCatalog
    ) -> None:
        self.cache = cache
        self.checkout = checkout
        self.catalog = catalog
        self.roles = catalog.roles
        self.paths = [os.fsdecode(path) for path in catalog.paths]
        self._details: dict[int, FileDetails] = {}

    @classmethod
    async def from_checkout(cls, checkout: CheckoutSnapshot, cache: SegmentCache) -> Self:
        """Index only the files and commits that are not in `cache`."""
        catalog = await cache.run_in_thread(_load_catalog, cache, checkout.fingerprint)
        return cls(cache, checkout, catalog or await _index_checkout(checkout, cache))

    @cached_property
    def file_ids(self) -> dict[str, int]:
        return {path: file_id for file_id, path in enumerate(self.paths)}

    def load_postings(self, terms: Iterable[str]) -> dict[str, PostingList]:
        return self.catalog.files.load_postings(self.cache, terms)

    def load_details(self, file_id: int) -> FileDetails:
        if file_id not in self._details:
            details = self.catalog.files.load_details(self.cache, file_id, FileDetails)
            self._details[file_id] = details
        return self._details[file_id]

    def load_definitions(self, file_id: int, content: bytes) -> list[Definition]:
        if self.roles[file_id] is FileRole.TEST:  # not parsed during indexing
            return extract_outline(self.paths[file_id], content).definitions
        return self.load_details(file_id).definitions

    def find_modules(self, name: str) -> list[int]:
        """Return the files whose module path ends in the component `name`, ignoring case."""
        return self.catalog.files_by_module_name.get(os.fsencode(name.lower()), [])

    async def read_contents(self, file_ids: Sequence[int]) -> dict[int, bytes]:
        files = [
            FileVersion(self.paths[file_id], self.catalog.blob_ids[file_id]) for file_id in file_ids
        ]
        return dict(zip(file_ids, await self.checkout.read_contents(files), strict=True))


def _load_catalog(cache: SegmentCache, fingerprint: str) -> IndexCatalog | None:
    for segment in cache.find_segments([fingerprint]):
        catalog = cache.load_item(segment, _CATALOG_KEY, IndexCatalog)
        referenced_segments = [*catalog.files.ids_by_segment, *catalog.commits.ids_by_segment]
        if cache.touch_segments([segment, *referenced_segments]):
            return catalog
    return None


async def _index_checkout(checkout: CheckoutSnapshot, cache: SegmentCache) -> IndexCatalog:
    files, commit_keys = await asyncio.gather(checkout.list_files(), list_commits(checkout))
    stored_files, stored_commits = await run_concurrently(
        index_documents(cache, [file.key for file in files], partial(read_file_batches, checkout)),
        index_documents(cache, commit_keys, partial(read_commit_batches, checkout)),
    )
    file_documents = {
        file: document
        for file in files
        if (document := stored_files.get(file.key)) and document.entry.summary != SKIPPED_SUMMARY
    }
    commit_documents = [stored_commits[key] for key in commit_keys if key in stored_commits]
    return await cache.run_in_thread(
        _create_catalog, cache, checkout.fingerprint, file_documents, commit_documents
    )


def _create_catalog(
    cache: SegmentCache,
    fingerprint: str,
    files: Mapping[FileVersion, StoredDocument],
    commits: Sequence[StoredDocument],
) -> IndexCatalog:
    """Build the catalog, and store it under `fingerprint`."""
    files_by_path_term = defaultdict(list)
    files_by_module_name = defaultdict(list)
    files_by_subject = defaultdict(list)
    for file_id, file in enumerate(files):
        module = get_module_path(file.path)
        for term in dict.fromkeys(extract_terms(module)):
            files_by_path_term[term].append(file_id)
        files_by_module_name[os.fsencode(module.rpartition("/")[2].lower())].append(file_id)
        files_by_subject[get_subject_name(file.path)].append(file_id)

    decoder = msgspec.msgpack.Decoder(CommitSummary)
    summaries = [decoder.decode(commit.entry.summary) for commit in commits]
    paths = [os.fsencode(file.path) for file in files]
    file_ids = _map_paths_to_ids(paths, {path for summary in summaries for path in summary.paths})
    files_by_commit = [
        sorted({file_ids[path] for path in summary.paths if path in file_ids})
        for summary in summaries
    ]
    commits_by_file: list[list[int]] = [[] for _ in paths]
    for commit_id, changed_files in enumerate(files_by_commit):
        for file_id in changed_files:
            commits_by_file[file_id].append(commit_id)

    catalog = IndexCatalog(
        paths=paths,
        blob_ids=[file.blob_id for file in files],
        roles=[classify_role(file.path) for file in files],
        files=Corpus.from_documents(cache, list(files.values())),
        files_by_path_term=dict(files_by_path_term),
        files_by_module_name=dict(files_by_module_name),
        files_by_subject=dict(files_by_subject),
        commits=Corpus.from_documents(cache, commits),
        is_fix_by_commit=[summary.is_fix for summary in summaries],
        files_by_commit=files_by_commit,
        commits_by_file=commits_by_file,
    )
    cache.write_segment([fingerprint], [(_CATALOG_KEY, msgspec.msgpack.encode(catalog))])
    return catalog


def _map_paths_to_ids(
    current_paths: Sequence[bytes], historical_paths: Iterable[bytes]
) -> dict[bytes, int]:
    """Map paths to file ids. A deleted path counts as renamed if one file has its suffix."""
    file_ids = {path: file_id for file_id, path in enumerate(current_paths)}
    files_by_suffix = defaultdict(list)
    for path, file_id in file_ids.items():
        for suffix in _get_path_suffixes(path):
            files_by_suffix[suffix].append(file_id)
    for path in historical_paths:
        if path not in file_ids:
            for suffix in _get_path_suffixes(path):
                if len(files_by_suffix.get(suffix, ())) == 1:
                    file_ids[path] = files_by_suffix[suffix][0]
                    break
    return file_ids


def _get_path_suffixes(path: bytes) -> tuple[bytes, bytes]:
    """Return `directory/name` and `name`, without the name's leading underscores."""
    *_, directory, name = (b"/" + path).rsplit(b"/", 2)
    return directory + b"/" + name.lstrip(b"_"), name.lstrip(b"_")
