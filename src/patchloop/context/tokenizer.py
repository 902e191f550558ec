"""Convert text into search terms, identically for files, commit messages and issues."""

import functools
import re
import unicodedata

from patchloop.text import decode_text, encode_text

MAX_WORD_BYTES = 120
COMPOUND_PREFIX = "_"  # marks the term for a whole identifier, such as `_parseconfig`
_SEPARATORS_TO_SPACES = bytes(
    byte if byte > 127 or chr(byte) == "_" or chr(byte).isalnum() else ord(" ")
    for byte in range(256)
)
_IDENTIFIER_PART = re.compile(r"[A-Z]+s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# Thai, kana, CJK ideographs and Hangul.
_UNSEGMENTED_SCRIPT = re.compile("([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+)")
_COMBINING_MARK = re.compile("[\u0300-\u036f]")
_INFLECTION_SUFFIX = re.compile(r"(?<=...)(ations?|ating|ated|ates?|ings?|ions?|ed|(?<![su])s)$")
_STOP_WORDS = frozenset(
    """a about after all also am an and any are as at be because been before being but by can could
    did do does doesn don for from had has have how i if in into is isn it its just me my no not
    of on or our self should so some such than that the their them then there these they this
    those to too us very was we were what when where which while who why will with would you your
    def return""".split()  # noqa: SIM905
)


def split_words(text: bytes) -> list[bytes]:
    return text.translate(_SEPARATORS_TO_SPACES).split()


@functools.lru_cache(maxsize=20_000)
def analyze_word(word: bytes) -> tuple[str, ...]:
    """Return the stems of the word's parts, then a compound term if it has several parts."""
    if not word.isascii():
        return _analyze_non_ascii(decode_text(word[: 10 * MAX_WORD_BYTES]))
    if len(word) > MAX_WORD_BYTES:
        return ()
    parts = [part.lower() for part in _IDENTIFIER_PART.findall(word.decode())]
    terms = [
        _stem_word(part)
        for part in parts
        if len(part) > 1 and part not in _STOP_WORDS and not part.isdigit()
    ]
    if len(parts) > 1 and not parts[0].isdigit():
        terms.append(COMPOUND_PREFIX + "".join(parts))
    elif word.isdigit() and 3 <= len(word) <= 5:
        terms.append(word.decode())  # status and error codes
    return tuple(dict.fromkeys(terms))


def extract_terms(text: str) -> list[str]:
    return [term for word in split_words(encode_text(text)) for term in analyze_word(word)]


@functools.lru_cache(maxsize=50_000)
def _stem_word(word: str) -> str:
    stem = _INFLECTION_SUFFIX.sub("", word).replace("isa", "iza")
    if len(stem) > 3 and stem[-1] == "e":
        stem = stem[:-1]
    if len(stem) > 3 and stem[-1] == stem[-2]:
        stem = stem[:-1]
    return stem[:-1] + "i" if len(stem) > 3 and stem[-1] == "y" else stem


def _analyze_non_ascii(text: str) -> tuple[str, ...]:
    """Strip accents, and split scripts that have no word separators into character bigrams."""
    terms: list[str] = []
    for index, run in enumerate(_UNSEGMENTED_SCRIPT.split(unicodedata.normalize("NFKC", text))):
        if index % 2:  # `split` puts the matches at odd indexes
            terms += (run[start : start + 2] for start in range(max(len(run) - 1, 1)))
            continue
        unaccented = _COMBINING_MARK.sub("", unicodedata.normalize("NFD", run))
        for word in re.findall(r"\w+", unaccented):
            terms += analyze_word(word.encode()) if word.isascii() else [word.casefold()[:6]]
    return tuple(dict.fromkeys(terms))
