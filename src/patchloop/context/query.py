"""Parse an issue into weighted terms, identifiers, paths and stack frames."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

from patchloop.context.tokenizer import COMPOUND_PREFIX, analyze_word, extract_terms, split_words
from patchloop.errors import PatchloopError
from patchloop.text import decode_text, encode_text, strip_ansi

MAX_ISSUE_CHARS = 30_000
MAX_TERMS = 250
MAX_MENTIONS = 300  # of each kind: identifiers, paths and stack frames
_MAX_LINE_CHARS = 2000
_MAX_TITLE_CHARS = 300

_HTML_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
_URL = re.compile(r"https?://[^\s)>\]]+")
_TEMPLATE_LINE = re.compile(r"\s*(#{1,6} [^`_.]{0,45}|\*\*[^*`_]{1,60}\*\*:?|[-*] \[[ xX]\] .*)\s*")
_VERSION_LINE = re.compile(r"[\s*`-]*[\w .()/*-]{1,30}[:= ]\s*(v?\d+\.\d[\w.+-]*|None)[\s`]*")
_CODE_LINE = re.compile(r"\t| {4}|\s*(>>>|\.\.\. |\$ |In \[|(from \S+ )?import )|.*( = |[;{(]\s*$)")
_PATH = re.compile(r"(?<![\w@./-])[\w@./-]*[\w-][./][\w-][\w./-]*")
_QUALIFIED_NAME = re.compile(r"[^\W\d]\w*(?:(?:\.|::|#)[^\W\d]\w*)*")
_STACK_FRAME = re.compile(
    r'File "?(?P<python_path>[^"\n]{1,300}?\.py)"?(?:, line |:)(?P<python_line>\d+)'
    r"|(?<![\w@./-])(?P<other_path>[\w@./-]+\.[a-z]{1,4})(?::|\(|#L)(?P<other_line>\d+)"
    r"|(?<![\w@./-])(?P<notebook_path>[\w@./-]+\.py) in \w"
)
# Common in any issue, so they get a lower weight.
_BOILERPLATE_TERMS = frozenset(
    extract_terms(
        """actual behavior behaviour bug description describe expected happen hello hi issue like
        problem please reproduce seem step thank think tried using version work want believe"""
    )
)


@dataclass(frozen=True)
class StackFrame:
    path: str
    line: int | None
    depth: int  # 0 for the innermost frame


@dataclass(frozen=True)
class IssueQuery:
    title: str
    text: str
    term_weights: dict[str, float]
    title_terms: frozenset[str]
    prose_terms: frozenset[str]
    identifier_weights: dict[str, float]  # verbatim words, by how likely each is an identifier
    title_identifiers: frozenset[str]
    paths: list[str]  # includes dotted module names; excludes the paths of stack frames
    frames: list[StackFrame]
    trigrams: frozenset[tuple[bytes, ...]]

    @classmethod
    def from_text(cls, issue: str) -> Self:
        # The round trip removes a BOM and lone surrogates.
        text = _truncate_issue(decode_text(encode_text(issue)).strip())
        if not text:
            raise PatchloopError("The issue is empty. Describe the bug or the requested change.")
        text = strip_ansi(_HTML_COMMENT.sub("", text)).strip() or text
        first_line, *body_lines = text.splitlines()
        prose, code = _split_prose_and_code(body_lines)
        # The whole issue may be one long line. Its remainder counts as prose.
        title = first_line[:_MAX_TITLE_CHARS]
        prose = f"{first_line[_MAX_TITLE_CHARS:]}\n{prose}"

        title_terms = extract_terms(_URL.sub(" ", title))
        prose_counts, code_counts = Counter(extract_terms(prose)), Counter(extract_terms(code))
        weights = {}
        for term in [*title_terms, *prose_counts, *code_counts]:
            frequency_weight = math.log2(1 + prose_counts[term] + code_counts[term] / 2)
            weight = 3 * (term in title_terms) + frequency_weight
            weights[term] = weight * (0.3 if term in _BOILERPLATE_TERMS else 1)
        title_variants, prose_variants = _expand_compounds(title), _expand_compounds(prose)
        variant_weights = {
            term: 2.2 if term in title_variants else 0.7
            for term in (title_variants | prose_variants) - weights.keys()
        }

        posix_text = re.sub(r"\\+", "/", text)
        paths = _PATH.findall(_STACK_FRAME.sub(" ", posix_text.replace("::", ".")))
        words = split_words(text.lower().encode())
        return cls(
            title=title,
            text=text,
            term_weights=_keep_largest(variant_weights, MAX_TERMS)
            | _keep_largest(weights, MAX_TERMS),
            title_terms=frozenset([*title_terms, *title_variants]),
            prose_terms=frozenset([*title_terms, *title_variants, *prose_counts, *prose_variants]),
            identifier_weights=_extract_identifiers(title, prose, code),
            title_identifiers=frozenset(_extract_identifiers(title)),
            paths=list(dict.fromkeys(paths))[:MAX_MENTIONS],
            frames=_extract_frames(posix_text),
            trigrams=frozenset(zip(words, words[1:], words[2:], strict=False)),
        )

    @cached_property
    def words_by_term(self) -> dict[str, str]:
        """The shortest word of the issue that produces each term."""
        words = sorted(set(split_words(self.text.encode())), key=lambda word: (-len(word), word))
        return {
            term: word.decode() for word in words if len(word) < 50 for term in analyze_word(word)
        }


def _truncate_issue(text: str) -> str:
    """Shorten a long log: drop lines that differ only in numbers, then drop the middle."""
    if len(text) > MAX_ISSUE_CHARS:
        lines_by_pattern: dict[str, str] = {}
        for line in text.splitlines():
            pattern = re.sub(r"\w*\d\w*", "", re.sub(r"\w{60,}", "", line[:_MAX_LINE_CHARS]))
            lines_by_pattern.setdefault(pattern, line)
        text = "\n".join(lines_by_pattern.values())
    if len(text) > MAX_ISSUE_CHARS:
        text = f"{text[: MAX_ISSUE_CHARS * 2 // 3]}\n{text[-MAX_ISSUE_CHARS // 3 :]}"
    return "\n".join(line[:_MAX_LINE_CHARS] for line in text.splitlines())


def _split_prose_and_code(lines: list[str]) -> tuple[str, str]:
    """Omit URLs, version listings, and the headings and checkboxes of an issue template."""
    prose_lines: list[str] = []
    code_lines: list[str] = []
    is_fenced = False
    for line in lines:
        if line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2:
            is_fenced = not is_fenced
            continue
        is_template = not is_fenced and _TEMPLATE_LINE.fullmatch(line[:200])
        if not (is_template or _VERSION_LINE.fullmatch(line[:200])):
            target = code_lines if is_fenced or _CODE_LINE.match(line) else prose_lines
            target.append(_URL.sub(" ", line))
    return "\n".join(prose_lines), "\n".join(code_lines)


def _expand_compounds(text: str) -> set[str]:
    """Return terms that match "query set", "queryset" and `QuerySet` with each other."""
    tokens = [token.lower() for token in re.findall(r"[A-Za-z]+|[^\sA-Za-z-]", text[:3000])]
    # Punctuation and stop words become empty, so no pair is joined across them.
    words = [token if analyze_word(token.encode()) and token.isascii() else "" for token in tokens]
    joined_pairs = {first + second for first, second in pairwise(words) if first and second}
    compounds = joined_pairs | {word for word in words if len(word) > 5}
    compound_terms = {
        COMPOUND_PREFIX + form for word in compounds for form in (word, word.removesuffix("s"))
    }
    return compound_terms | {term for word in compounds for term in analyze_word(word.encode())}


def _extract_identifiers(title: str, prose: str = "", code: str = "") -> dict[str, float]:
    weights: dict[str, float] = {}
    for text, section_weight in ((title, 2.0), (prose, 1.0), (code, 0.5)):
        for match in _QUALIFIED_NAME.finditer(text):
            parts = re.split(r"\.|::|#", match[0])
            before = text[match.start() - 1 : match.start()]
            after = text[match.end() : match.end() + 1]
            is_code = len(parts) > 1 or "`" in (before, after) or after == "("
            for index, part in enumerate(parts):
                is_compound = "_" in part or part[1:] != part[1:].lower()
                likelihood = 1 if is_code or is_compound else 0.4 if part[0].isupper() else 0.15
                for name in {part, ".".join(parts[max(index - 1, 0) : index + 1])}:
                    weight = section_weight * likelihood * (2 if "." in name else 1)
                    weights[name] = max(weights.get(name, 0), weight)
    return _keep_largest(
        {name: weight for name, weight in weights.items() if len(name) > 1}, MAX_MENTIONS
    )


def _extract_frames(text: str) -> list[StackFrame]:
    """Return the innermost frame first. Python prints it last, and other languages first."""
    locations = [
        (
            match["python_path"] or match["other_path"] or match["notebook_path"],
            int((match["python_line"] or match["other_line"] or "0")[:9]),
        )
        for match in _STACK_FRAME.finditer(text)
    ]
    python_locations = [(path, line) for path, line in reversed(locations) if path.endswith(".py")]
    ordered = list(dict.fromkeys([*python_locations, *locations]))[:MAX_MENTIONS]
    return [StackFrame(path, line or None, depth) for depth, (path, line) in enumerate(ordered)]


def _keep_largest(weights: dict[str, float], limit: int) -> dict[str, float]:
    return dict(sorted(weights.items(), key=lambda item: (-item[1], item[0]))[:limit])
