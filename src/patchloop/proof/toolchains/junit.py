"""Read JUnit XML."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from patchloop.proof.observations import Outcome, Report, Test
from patchloop.proof.toolchains.suite import OUTPUT_PER_TEST, text_of

Namer = Callable[[ElementTree.Element, tuple[str, ...]], Test]  # a case, and the suites around it


def read_junit(files: Iterable[Path], root: Path, identify: Namer) -> Report:
    report = Report()
    for file in sorted(files):
        if file.resolve().is_relative_to(root.resolve()):
            with suppress(ElementTree.ParseError, RecursionError, ValueError):
                for case, suites in _cases(ElementTree.fromstring(text_of(file).lstrip()), ()):
                    report.add(identify(case, suites), _outcome(case))
    return report


def _cases(
    element: ElementTree.Element, suites: tuple[str, ...]
) -> Iterator[tuple[ElementTree.Element, tuple[str, ...]]]:
    if element.tag == "testcase":
        yield element, suites
    for child in element:
        yield from _cases(
            child, (*suites, element.get("name", "")) if element.tag == "testsuite" else suites
        )


def _outcome(case: ElementTree.Element) -> Outcome:
    seconds = 0.0
    with suppress(ValueError):
        seconds = float(case.get("time", "0"))
    if case.find("skipped") is not None:
        return Outcome("skipped")
    for problem in case:
        if problem.tag in ("failure", "error", "flakyFailure", "flakyError"):
            text = (problem.text or "").strip() or problem.get("message", "")
            return Outcome("failed", text[:OUTPUT_PER_TEST], seconds)
    return Outcome("passed", "", seconds)
