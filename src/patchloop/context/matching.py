"""The first ranking stage: match an issue's terms, identifiers and paths against every file."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from patchloop.context.documents import DEFINITION_PREFIX, NAME_TERM_PREFIX
from patchloop.context.index import RepositoryIndex
from patchloop.context.query import IssueQuery, StackFrame
from patchloop.context.roles import FileRole, get_module_path
from patchloop.context.scores import Scores, select_top

_SIMILAR_COMMIT_COUNT = 40
_MAX_FILES_PER_MENTION = 8  # a path that matches more files is ambiguous


class QueryMatches:
    """`signals` maps the name of each ranking feature to its value by file id."""

    def __init__(self, index: RepositoryIndex, query: IssueQuery) -> None:
        self.index = index
        self.query = query
        self.signals: dict[str, Scores] = defaultdict(lambda: defaultdict(float))
        self.postings = {
            term: postings
            for term, postings in index.load_postings(query.term_weights).items()
            if postings.by_segment
        }
        self.term_counts = {
            term: postings.count_by_document() for term, postings in self.postings.items()
        }
        self.idf: dict[str, float] = {}  # the inverse document frequency of each term
        self.length_norms: list[float] = []  # BM25's length normalization, by file id
        # By file id: the issue's identifiers that the file defines, and its stack frames.
        self.defined_identifiers: dict[int, dict[str, float]] = defaultdict(dict)
        self.frames: dict[int, list[StackFrame]] = defaultdict(list)
        self._code_ids = {
            file_id for file_id, role in enumerate(index.roles) if role is FileRole.CODE
        }
        self._match_text()
        self._match_definitions()
        self._match_path_terms()
        self._match_stack_frames()
        self._match_mentioned_paths()
        self._match_history()

    def _match_text(self) -> None:
        """Score by BM25, with document frequencies taken mostly from the code files."""
        lengths = self.index.catalog.files.lengths
        reference_ids = self._code_ids or range(len(lengths))
        total_length = sum(lengths[file_id] for file_id in reference_ids)
        norms = _compute_length_norms(lengths, total_length / max(len(reference_ids), 1))
        text_scores, title_scores = [0.0] * len(lengths), [0.0] * len(lengths)
        for term, counts in self.term_counts.items():
            code_idf = _compute_idf(len(counts.keys() & self._code_ids), len(reference_ids))
            idf = self.idf[term] = 0.7 * code_idf + 0.3 * _compute_idf(len(counts), len(lengths))
            targets = [(text_scores, idf * self.query.term_weights[term])]
            if term in self.query.title_terms:
                targets.append((title_scores, idf))
            for scores, weight in targets:
                for file_id, count in counts.items():
                    scores[file_id] += weight * count / (count + norms[file_id])
        self.length_norms = norms
        self.signals["text"].update(_iter_nonzero(text_scores))
        self.signals["title"].update(_iter_nonzero(title_scores))

    def _match_definitions(self) -> None:
        query = self.query
        definition_terms = (DEFINITION_PREFIX + name for name in query.identifier_weights)
        for term, postings in self.index.load_postings(definition_terms).items():
            name, file_ids = term.removeprefix(DEFINITION_PREFIX), postings.count_by_document()
            for file_id in file_ids:
                weight = query.identifier_weights[name] / len(file_ids)
                self.defined_identifiers[file_id][name] = weight
                self.signals["defines"][file_id] += weight
                self._update_maximum("defines_best", file_id, weight)
                if name in query.title_identifiers:
                    self.signals["defines_title"][file_id] += weight
        name_terms = (NAME_TERM_PREFIX + term for term in query.term_weights)
        for term, postings in self.index.load_postings(name_terms).items():
            counts = postings.count_by_document()
            idf = _compute_idf(len(counts), len(self._code_ids) + 1)
            for file_id, count in counts.items():
                score = idf * count / (count + self.length_norms[file_id])
                self._add_term_score("names", term.removeprefix(NAME_TERM_PREFIX), file_id, score)

    def _match_path_terms(self) -> None:
        for term in self.query.term_weights:
            file_ids = self.index.catalog.files_by_path_term.get(term, ())
            idf = _compute_idf(len(self._code_ids.intersection(file_ids)), len(self._code_ids) + 1)
            for file_id in file_ids:
                self._add_term_score("path", term, file_id, idf)

    def _match_stack_frames(self) -> None:
        for frame in self.query.frames:
            for file_id, confidence in self._resolve_path(frame.path):
                if confidence > 0.3:
                    self.frames[file_id].append(frame)
                    self._update_maximum("frame", file_id, confidence)
        code_ids = [file_id for file_id in self.frames if file_id in self._code_ids]
        code_ids.sort(key=lambda file_id: self.frames[file_id][0].depth)
        for rank, file_id in enumerate(code_ids):
            self.signals["frame_depth"][file_id] = 1 / (1 + rank)

    def _match_mentioned_paths(self) -> None:
        # Such as README, which is written without its extension.
        upper_case_names = [name for name in self.query.title_identifiers if name.isupper()]
        for mention in [*self.query.paths, *upper_case_names]:
            for file_id, confidence in self._resolve_path(mention):
                self._update_maximum("mentioned", file_id, confidence)
                if mention in self.query.title:
                    self._update_maximum("mentioned_title", file_id, confidence)
            for file_id, confidence in self._resolve_module(mention):
                self._update_maximum("module", file_id, confidence)

    def _resolve_path(self, mention: str) -> Iterator[tuple[int, float]]:
        """Yield the files that share the longest path suffix with `mention`, with a confidence."""
        parts = mention.rstrip("./").lower().split("/")
        module_name = get_module_path("/".join(parts)).rpartition("/")[2]
        matches = {}
        for file_id in self.index.find_modules(module_name):
            file_parts = self.index.paths[file_id].lower().split("/")
            if mention.isupper():
                file_parts[-1] = file_parts[-1].partition(".")[0]
            if suffix_length := _count_common_suffix(file_parts, parts):
                # If both paths have further directories, it may be another project's file.
                is_complete = suffix_length in (len(file_parts), len(parts))
                matches[file_id] = (suffix_length, is_complete)
        if not matches:
            return
        best_match = suffix_length, is_complete = max(matches.values())
        file_ids = [file_id for file_id, match in matches.items() if match == best_match]
        if len(file_ids) <= _MAX_FILES_PER_MENTION:
            confidence = (1 if is_complete or suffix_length > 1 else 0.25) / len(file_ids)
            yield from ((file_id, confidence) for file_id in file_ids)

    def _resolve_module(self, mention: str) -> Iterator[tuple[int, float]]:
        """Yield the files of a qualified name, with a confidence: `a.b.c.D` is in `a/b/c`."""
        parts = mention.lower().replace("/", ".").split(".")[:20]
        for end in range(len(parts), 1, -1):
            file_ids = []
            for file_id in self.index.find_modules(parts[end - 1]):
                module_parts = get_module_path(self.index.paths[file_id]).lower().split("/")
                if _count_common_suffix(module_parts, parts[:end]) > 1:
                    file_ids.append(file_id)
            if file_ids:
                yield from ((file_id, 1 / len(file_ids)) for file_id in file_ids)
                return

    def _match_history(self) -> None:
        """Score commit messages by BM25, and credit the files that those commits changed."""
        catalog, query = self.index.catalog, self.query
        commit_count, lengths = len(catalog.files_by_commit), catalog.commits.lengths
        norms = _compute_length_norms(lengths, sum(lengths) / (commit_count or 1))
        text_scores, title_scores = [0.0] * commit_count, [0.0] * commit_count
        posting_lists = catalog.commits.load_postings(self.index.cache, query.term_weights)
        for term, postings in posting_lists.items():
            counts = postings.count_by_document()
            if len(counts) > max(commit_count // 5, 20):
                continue
            idf = _compute_idf(len(counts), commit_count)
            for commit_id, count in counts.items():
                score = idf * count / (count + norms[commit_id])
                text_scores[commit_id] += score * query.term_weights[term]
                title_scores[commit_id] += score * (term in query.title_terms)
            if term in query.prose_terms and len(counts) <= 300:
                score = idf * query.term_weights[term] / (len(counts) + 3)
                for commit_id in counts:
                    for file_id in (file_ids := catalog.files_by_commit[commit_id]):
                        self.signals["history_words"][file_id] += score / math.sqrt(len(file_ids))
        self._credit_similar_commits("history", text_scores)
        self._credit_similar_commits("history_title", title_scores)

    def _credit_similar_commits(self, signal: str, commit_scores: Iterable[float]) -> None:
        files_by_commit = self.index.catalog.files_by_commit
        scores = {
            commit_id: score
            for commit_id, score in _iter_nonzero(commit_scores)
            if files_by_commit[commit_id]
        }
        for rank, commit_id in enumerate(select_top(scores, _SIMILAR_COMMIT_COUNT)):
            file_ids = files_by_commit[commit_id]
            score = scores[commit_id] / math.sqrt(len(file_ids)) / (3 + rank)
            for file_id in file_ids:
                self.signals[signal][file_id] += score

    def _add_term_score(self, signal: str, term: str, file_id: int, score: float) -> None:
        self.signals[signal][file_id] += score * self.query.term_weights[term]
        if term in self.query.title_terms:
            self.signals[f"{signal}_title"][file_id] += score

    def _update_maximum(self, signal: str, file_id: int, value: float) -> None:
        self.signals[signal][file_id] = max(self.signals[signal][file_id], value)


def _compute_idf(matching_count: int, total_count: int) -> float:
    return math.log(1 + (max(total_count - matching_count, 0) + 0.5) / (matching_count + 0.5))


def _compute_length_norms(lengths: Iterable[int], mean_length: float) -> list[float]:
    """BM25 with k1 = 1.2 and b = 0.75."""
    return [1.2 * (0.25 + 0.75 * length / (mean_length or 1)) for length in lengths]


def _iter_nonzero(scores: Iterable[float]) -> Iterator[tuple[int, float]]:
    return ((index, score) for index, score in enumerate(scores) if score)


def _count_common_suffix(first: list[str], second: list[str]) -> int:
    pairs = list(zip(reversed(first), reversed(second), strict=False))
    return next((count for count, (left, right) in enumerate(pairs) if left != right), len(pairs))
