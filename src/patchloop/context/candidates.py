"""The second ranking stage: select candidate files, and compute their costlier signals."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Self

from patchloop.context import graph
from patchloop.context.index import RepositoryIndex
from patchloop.context.matching import QueryMatches
from patchloop.context.query import IssueQuery
from patchloop.context.roles import FileRole, get_module_path, get_subject_name
from patchloop.context.scores import Scores, select_top
from patchloop.context.tokenizer import COMPOUND_PREFIX, extract_terms, split_words

_CANDIDATE_COUNTS = {
    FileRole.CODE: 60,
    FileRole.EXAMPLE: 3,
    FileRole.TEST: 8,
    FileRole.DOCS: 3,
    FileRole.DATA: 3,
}
# These weights only need high recall, because the ranker orders the candidates.
_RETRIEVAL_WEIGHTS = {
    "text": 1.0,
    "title": 0.6,
    "names": 0.4,
    "path": 0.4,
    "defines": 0.4,
    "history": 0.5,
    "history_words": 0.5,
    "mentioned": 1.0,
    "module": 0.4,
    "frame": 0.6,
}
_NON_CODE_ROLES = (FileRole.TEST, FileRole.DOCS, FileRole.DATA)
_QUOTATION_PASSAGE_COUNT = 4  # per file
# How many of the best matches pass their score on along each kind of relation.
_DEPENDENCY_SEED_COUNT = 4
_TEST_SEED_COUNT = 5
_COCHANGE_SEED_COUNT = 20


class CandidateSet:
    """The candidate files. It adds their signals to `matches.signals`."""

    def __init__(
        self, matches: QueryMatches, file_ids: list[int], contents: dict[int, bytes]
    ) -> None:
        self.matches = matches
        self.index = matches.index
        self.signals = matches.signals
        self.file_ids = file_ids
        self.contents = contents
        self.passage_scores: dict[int, Scores] = {}  # by file id, then passage number

    @classmethod
    async def from_query(
        cls,
        index: RepositoryIndex,
        query: IssueQuery,
        *,
        min_count: int = 0,
        required_ids: Iterable[int] = (),
    ) -> Self:
        matches = await index.cache.run_in_thread(QueryMatches, index, query)
        file_ids = sorted({*_select_candidates(matches, min_count), *required_ids})
        candidates = cls(matches, file_ids, await index.read_contents(file_ids))
        await index.cache.run_in_thread(candidates._compute_signals)
        return candidates

    def _compute_signals(self) -> None:
        for file_id in self.file_ids:
            self._add_term_signals(file_id)
            self._add_metadata_signals(file_id)
            self._add_history_signals(file_id)
        self._add_quotation_signal()
        self._add_test_signals()
        self._add_non_code_cochange_signal()
        self._add_neighbor_signals()
        self._add_callee_signal()

    def _add_term_signals(self, file_id: int) -> None:
        matches, query, signals = self.matches, self.matches.query, self.signals
        passage_lengths = self.index.load_details(file_id).passage_lengths
        passage_norms = [0.5 + length / 200 for length in passage_lengths]
        passage_scores = self.passage_scores[file_id] = defaultdict[int, float](float)
        passage_title_scores: Scores = defaultdict(float)
        for term, counts in matches.term_counts.items():
            if not (count := counts.get(file_id)):
                continue
            idf, term_weight = matches.idf[term], query.term_weights[term]
            weight = idf * term_weight
            bm25_score = weight * count / (count + matches.length_norms[file_id])
            signals["prose"][file_id] += bm25_score * (term in query.prose_terms)
            signals["rare"][file_id] += term_weight * math.log1p(count) / len(counts)
            signals["rare_code"][file_id] += weight * idf * math.log1p(count) / 20
            if is_title_term := term in query.title_terms:
                signals["rare_title"][file_id] += math.log1p(count) / math.sqrt(len(counts))
                signals["title_coverage"][file_id] += idf
            if idf > 0.5 or is_title_term or len(self.index.paths) < 50:
                for passage, frequency in matches.postings[term].count_by_passage(file_id).items():
                    norm = passage_norms[min(passage, len(passage_norms) - 1)]
                    saturation = frequency / (frequency + norm)
                    passage_scores[passage] += weight * saturation
                    if is_title_term:
                        passage_title_scores[passage] += idf * saturation
        descending_scores = sorted(passage_scores.values(), reverse=True)
        signals["passage"][file_id] = sum(descending_scores[:1])
        signals["passage_next"][file_id] = sum(descending_scores[1:4])
        signals["passage_title"][file_id] = max(passage_title_scores.values(), default=0)

    def _add_metadata_signals(self, file_id: int) -> None:
        index, query, signals = self.index, self.matches.query, self.signals
        path = index.paths[file_id]
        module_name = get_module_path(path).rpartition("/")[2]
        name_terms = {
            term for term in extract_terms(module_name) if not term.startswith(COMPOUND_PREFIX)
        }
        for signal, terms in (("name_title", query.title_terms), ("name_prose", query.prose_terms)):
            has_full_name = COMPOUND_PREFIX + get_subject_name(path) in terms
            coverage = len(name_terms & terms) / (len(name_terms) or 1)
            signals[signal][file_id] = 1 if has_full_name else coverage
        if (role := index.roles[file_id]) is not FileRole.CODE:
            signals[f"is_{role.name.lower()}"][file_id] = 1
        signals["is_package_index"][file_id] = module_name not in path.rpartition("/")[2]
        signals["is_declaration"][file_id] = path.endswith((".d.ts", ".pyi", ".h", ".hpp"))
        signals["issue_length"][file_id] = len(query.trigrams) / 20
        signals["size"][file_id] = index.catalog.files.lengths[file_id] / 100
        definitions = index.load_details(file_id).definitions
        signals["functions"][file_id] = sum(each.kind == "function" for each in definitions)

    def _add_history_signals(self, file_id: int) -> None:
        catalog = self.index.catalog
        for commit_id in catalog.commits_by_file[file_id]:
            share = 1 / len(catalog.files_by_commit[commit_id])
            self.signals["changes"][file_id] += math.sqrt(share)
            self.signals["fixes"][file_id] += share * catalog.is_fix_by_commit[commit_id]
            self.signals["recent"][file_id] += math.sqrt(share) / (1 + commit_id / 100)

    def _add_quotation_signal(self) -> None:
        """Error messages and pasted code share word trigrams with the file that contains them."""
        files_by_trigram = defaultdict(list)
        for file_id in self.file_ids:
            words = split_words(self._join_top_passages(file_id, _QUOTATION_PASSAGE_COUNT).lower())
            trigrams = zip(words, words[1:], words[2:], strict=False)
            for trigram in sorted(self.matches.query.trigrams.intersection(trigrams)):
                files_by_trigram[trigram].append(file_id)
        for file_ids in files_by_trigram.values():
            for file_id in file_ids:
                self.signals["quoted"][file_id] += 1 / len(file_ids) ** 2

    def _add_test_signals(self) -> None:
        """Credit the source files of matching tests, as tests often use an issue's wording."""
        index, signals = self.index, self.signals
        test_ids = self._filter_by_role(FileRole.TEST)
        for rank, test_id in enumerate(select_top(signals["passage"], _TEST_SEED_COUNT, test_ids)):
            rank_weight = 1 / (1 + rank)
            for source_id in graph.find_test_counterparts(index, test_id)[:1]:
                signals["test_name"][source_id] += rank_weight
            for source_id, score in graph.score_cochanged_files(index, test_id).items():
                signals["test_history"][source_id] += rank_weight * score

    def _add_non_code_cochange_signal(self) -> None:
        """Credit the files that change together with matching tests, documents and data."""
        scores = _combine_signals(self.matches, {"text": 1.0, "title": 1.0, "path": 0.3})
        non_code_ids = [each for each in scores if self.index.roles[each] in _NON_CODE_ROLES]
        for rank, seed_id in enumerate(select_top(scores, _COCHANGE_SEED_COUNT, non_code_ids)):
            for file_id, score in graph.score_cochanged_files(self.index, seed_id).items():
                self.signals["non_code_cochange"][file_id] += score * 10 / (3 + rank)

    def _add_neighbor_signals(self) -> None:
        """Credit the best code files' dependencies, co-changed files and file extensions."""
        index, signals = self.index, self.signals
        scores = _combine_signals(self.matches, _RETRIEVAL_WEIGHTS | {"passage": 1.0})
        seed_ids = select_top(scores, _COCHANGE_SEED_COUNT, self._filter_by_role(FileRole.CODE))
        extension_scores: dict[str, float] = defaultdict(float)
        for rank, seed_id in enumerate(seed_ids):
            rank_weight = 1 / (1 + rank)
            extension_scores[index.paths[seed_id].rpartition(".")[2]] += rank_weight
            for file_id, score in graph.score_cochanged_files(index, seed_id).items():
                signals["cochange"][file_id] += rank_weight * score * 10
            if rank < _DEPENDENCY_SEED_COUNT:
                source = self._join_top_passages(seed_id, 2)
                for file_id, score in graph.score_defining_files(index, source).items():
                    if file_id != seed_id:
                        signals["referenced"][file_id] += rank_weight * math.log1p(score)
                for file_id in graph.find_imported_files(index, seed_id):
                    signals["imported"][file_id] += rank_weight
        for file_id in self.file_ids:
            signals["language"][file_id] = extension_scores[index.paths[file_id].rpartition(".")[2]]

    def _add_callee_signal(self) -> None:
        """The bug is often in a function that is called by the one that the issue names."""
        named_functions = []
        for file_id in self.file_ids:
            if weights := self.matches.defined_identifiers.get(file_id):
                for definition in self.index.load_details(file_id).definitions:
                    weight = weights.get(definition.full_name, 0) + weights.get(definition.name, 0)
                    if weight and definition.kind == "function":
                        named_functions.append((weight, file_id, definition))
        named_functions.sort(reverse=True)
        for weight, file_id, function in named_functions[:_DEPENDENCY_SEED_COUNT]:
            body = b"\n".join(self.contents[file_id].split(b"\n")[function.start : function.end])
            for other_id, score in graph.score_defining_files(self.index, body).items():
                if other_id != file_id:
                    self.signals["called"][other_id] += weight * math.log1p(score)

    def _filter_by_role(self, role: FileRole) -> list[int]:
        return [file_id for file_id in self.file_ids if self.index.roles[file_id] is role]

    def _join_top_passages(self, file_id: int, count: int) -> bytes:
        bounds = self.index.load_details(file_id).passage_bounds
        lines = self.contents[file_id].split(b"\n")
        return b"\n".join(
            line
            for passage in select_top(self.passage_scores[file_id], count)
            for line in lines[bounds[passage] : bounds[passage + 1]]
        )


def _combine_signals(matches: QueryMatches, weights: Mapping[str, float]) -> Scores:
    """Return the weighted sum of signals, each divided by its maximum among the code files."""
    roles = matches.index.roles
    scores: Scores = defaultdict(float)
    for name, weight in weights.items():
        values = matches.signals[name]
        code_values = [value for each, value in values.items() if roles[each] is FileRole.CODE]
        scale = weight / (max(code_values or values.values(), default=0) or 1)
        for file_id, value in values.items():
            scores[file_id] += value * scale
    return scores


def _select_candidates(matches: QueryMatches, min_count: int) -> list[int]:
    index, scores = matches.index, _combine_signals(matches, _RETRIEVAL_WEIGHTS)
    files_by_role = defaultdict(list)
    for file_id, role in enumerate(index.roles):
        files_by_role[role].append(file_id)
        if role is FileRole.CODE:  # if no term matches, often changed files are the best prior
            scores[file_id] += 0.05 * math.log1p(len(index.catalog.commits_by_file[file_id]))
    file_ids = [
        file_id
        for role, count in _CANDIDATE_COUNTS.items()
        for file_id in select_top(scores, count, files_by_role[role])
    ]
    missing_count = max(min_count - len(file_ids), 0)
    return file_ids + select_top(scores, missing_count, scores.keys() - set(file_ids))
