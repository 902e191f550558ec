"""An inverted index of files or commits, stored in segments that commits and clones share.

A document's key identifies its content. A posting is one occurrence of a term, packed into 32
bits: the document's position in its segment (high half) and the passage number (low half). Arrays
of postings can then be counted without a Python loop.
"""

import asyncio
import os
import sys
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Self

import msgspec

from patchloop.context.cache import SegmentCache
from patchloop.context.parallel import run_concurrently, run_in_subprocess
from patchloop.context.tokenizer import analyze_word

MAX_SEGMENT_DOCUMENTS = 20_000
WORKER_COUNT = 2  # each worker process adds to the peak memory
_SMALL_SEGMENT_DOCUMENTS = 200
_MAX_SMALL_SEGMENTS = 12
_MIN_LIVE_FRACTION = 0.25  # of a segment's documents, for the segment to be reused
_MAX_PASSAGE_NUMBER = 0xFFFF
# Offsets of a posting's halves in an array of 16-bit integers.
_HIGH_HALF, _LOW_HALF = (1, 0) if sys.byteorder == "little" else (0, 1)
# Keys of metadata items start with a space, which no term does.
_ENTRIES_KEY, _SIZE_KEY, _DETAILS_KEY = " entries", " size", " {position}"


class Document(NamedTuple):
    key: str
    passages: Iterable[Sequence[bytes]]  # the words of each passage
    extra_terms: Iterable[tuple[str, int]] = ()  # indexed verbatim, each with its passage number
    summary: bytes = b""  # loaded for every document
    details: object = None  # loaded on demand


class DocumentBatch(NamedTuple):
    """The documents of one new segment."""

    parse_documents: Callable[[], Iterable[Document]]  # must be picklable
    use_subprocess: bool = False


class DocumentEntry(msgspec.Struct, array_like=True):
    key: bytes
    word_count: int
    summary: bytes


class StoredDocument(NamedTuple):
    segment: int
    position: int
    entry: DocumentEntry


# `rename` gives the stored field names.
class Corpus(msgspec.Struct, rename={"ids_by_segment": "numbers", "locations": "places"}):
    """A list of documents across segments. A document's id is its index in that list."""

    ids_by_segment: dict[int, list[int]]  # by position; -1 for a document outside this corpus
    locations: list[tuple[int, int]]  # the segment and position of each document
    lengths: list[int]  # in words

    @classmethod
    def from_documents(cls, cache: SegmentCache, documents: Sequence[StoredDocument]) -> Self:
        ids_by_segment = {
            segment: [-1] * cache.load_item(segment, _SIZE_KEY, int)
            for segment in sorted({document.segment for document in documents})
        }
        for document_id, document in enumerate(documents):
            ids_by_segment[document.segment][document.position] = document_id
        return cls(
            ids_by_segment,
            locations=[(document.segment, document.position) for document in documents],
            lengths=[document.entry.word_count for document in documents],
        )

    def load_postings(self, cache: SegmentCache, terms: Iterable[str]) -> dict[str, PostingList]:
        posting_lists = {term: PostingList(self, {}) for term in terms}
        for segment in self.ids_by_segment:
            for term, packed in cache.read_items(segment, posting_lists):
                posting_lists[term].by_segment[segment] = array("I", packed)
        return posting_lists

    def load_details[T](self, cache: SegmentCache, document_id: int, details_type: type[T]) -> T:
        segment, position = self.locations[document_id]
        return cache.load_item(segment, _DETAILS_KEY.format(position=position), details_type)


class PostingList(NamedTuple):
    """The occurrences of one term."""

    corpus: Corpus
    by_segment: dict[int, array[int]]  # sorted

    def count_by_document(self) -> dict[int, int]:
        counts: dict[int, int] = {}
        for segment, postings in self.by_segment.items():
            by_position = Counter(memoryview(postings).cast("B").cast("H")[_HIGH_HALF::2])
            document_ids = map(self.corpus.ids_by_segment[segment].__getitem__, by_position)
            counts.update(zip(document_ids, by_position.values(), strict=True))
        counts.pop(-1, None)
        return counts

    def count_by_passage(self, document_id: int) -> Counter[int]:
        segment, position = self.corpus.locations[document_id]
        postings = self.by_segment.get(segment) or array("I")
        start = bisect_left(postings, _pack_posting(position, 0))
        end = bisect_left(postings, _pack_posting(position + 1, 0))
        return Counter(array("H", postings[start:end].tobytes())[_LOW_HALF::2])


async def index_documents(
    cache: SegmentCache,
    keys: Sequence[str],
    read_batches: Callable[[Sequence[str]], AsyncIterator[DocumentBatch]],
) -> dict[str, StoredDocument]:
    """Return the stored documents by key. `read_batches` supplies those that are not cached."""
    documents = await cache.run_in_thread(_find_reusable_documents, cache, keys)
    batches = read_batches([key for key in keys if key not in documents])
    batches_lock = asyncio.Lock()

    async def store_next_batch() -> bool:
        async with batches_lock:
            if not (batch := await anext(batches, None)):
                return False
        job = partial(_build_segment, batch.parse_documents)
        entries, items = await (
            run_in_subprocess(job) if batch.use_subprocess else cache.run_in_thread(job)
        )
        new_keys = [os.fsdecode(entry.key) for entry in entries]
        segment = await cache.run_in_thread(cache.write_segment, new_keys, items)
        for position, (key, entry) in enumerate(zip(new_keys, entries, strict=True)):
            documents[key] = StoredDocument(segment, position, entry)
        return True

    async def store_batches() -> None:
        # One call per batch releases its memory before the next batch is read.
        while await store_next_batch():
            pass

    await run_concurrently(*(store_batches() for _ in range(WORKER_COUNT)))
    return documents


def _find_reusable_documents(cache: SegmentCache, keys: Sequence[str]) -> dict[str, StoredDocument]:
    """Skip mostly stale segments and an excess of small ones, as both slow every search."""
    missing_keys = set(map(os.fsencode, keys))
    candidates = []
    for segment in cache.find_segments(keys):
        entries = cache.load_item(segment, _ENTRIES_KEY, list[DocumentEntry])
        live_documents = [
            StoredDocument(segment, position, entry)
            for position, entry in enumerate(entries)
            if entry.key in missing_keys
        ]
        if len(live_documents) >= len(entries) * _MIN_LIVE_FRACTION:
            candidates.append((segment, len(entries), live_documents))
    groups = []
    for segment, size, live_documents in sorted(candidates, key=lambda each: -len(each[2])):
        group = [document for document in live_documents if document.entry.key in missing_keys]
        if len(group) >= size * _MIN_LIVE_FRACTION and cache.touch_segments([segment]):
            groups.append(group)
            missing_keys -= {document.entry.key for document in group}
    large_groups = [group for group in groups if len(group) >= _SMALL_SEGMENT_DOCUMENTS]
    if len(groups) - len(large_groups) > _MAX_SMALL_SEGMENTS:
        groups = large_groups
    return {os.fsdecode(document.entry.key): document for group in groups for document in group}


def _build_segment(
    parse_documents: Callable[[], Iterable[Document]],
) -> tuple[list[DocumentEntry], list[tuple[str, bytes]]]:
    """Return an entry for each document, and the items for `SegmentCache.write_segment`."""
    postings_by_word: dict[bytes, list[int]] = defaultdict(list)
    postings_by_term: dict[str, list[int]] = defaultdict(list)
    entries, items = [], []
    for position, document in enumerate(parse_documents()):
        word_count = 0
        for passage_number, words in enumerate(document.passages):
            posting = _pack_posting(position, passage_number)
            word_count += len(words)
            for word in words:
                postings_by_word[word].append(posting)
        for term, passage_number in document.extra_terms:
            postings_by_term[term].append(_pack_posting(position, passage_number))
        entries.append(DocumentEntry(os.fsencode(document.key), word_count, document.summary))
        if document.details is not None:
            details_key = _DETAILS_KEY.format(position=position)
            items.append((details_key, msgspec.msgpack.encode(document.details)))
    # Both tables are emptied as they are read, to limit the peak memory.
    while postings_by_word:
        word, postings = postings_by_word.popitem()
        for term in analyze_word(word):
            postings_by_term[term] += postings
    for term in sorted(postings_by_term):
        items.append((term, array("I", sorted(postings_by_term.pop(term))).tobytes()))
    items.append((_ENTRIES_KEY, msgspec.msgpack.encode(entries)))
    items.append((_SIZE_KEY, msgspec.msgpack.encode(len(entries))))
    return entries, items


def _pack_posting(position: int, passage_number: int) -> int:
    return position << 16 | min(passage_number, _MAX_PASSAGE_NUMBER)
