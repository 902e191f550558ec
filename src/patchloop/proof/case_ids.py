"""Give stable ids to the cases of a test whose ids hold an address, a time or a random value."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator

from patchloop.proof.observations import Test


def get_case_prefix(test: Test) -> str:
    """Return the name up to the id of the case, or an empty string if `test` is not a case."""
    start = len(test.group) if test.name.startswith(f"{test.group}::") else 0
    for separator in "[/" if test.function else ():
        if (index := test.name.find(test.function + separator, start)) >= 0:
            return test.name[: index + len(test.function) + 1]
    return ""


def find_unstable_prefixes(first: Collection[Test], second: Collection[Test]) -> set[str]:
    """Compare two runs of one tree. In each, an unstable test has a case that the other lacks."""
    prefixes = {get_case_prefix(test) for test in first if test not in second} - {""}
    if not prefixes:
        return prefixes
    return prefixes.intersection(get_case_prefix(test) for test in second if test not in first)


def number_cases(tests: Iterable[Test], prefixes: Container[str]) -> Iterator[Test]:
    """Yield `tests`, with its position as the id of each case whose prefix is in `prefixes`."""
    counts = Counter[str]()
    for test in tests:
        if (prefix := get_case_prefix(test)) in prefixes:
            counts[prefix] += 1
            suffix = "]" if prefix.endswith("[") else ""
            test = test._replace(name=f"{prefix}#{counts[prefix]}{suffix}")
        yield test
