"""Classify a file by its path."""

import re
from typing import Literal

type FileKind = Literal["source", "test", "docs", "style", "image"]

_TEST_DIRECTORIES = (
    r"tests?|__tests__|__snapshots__|__mocks__|_*fixtures_*|goldens?|e2e"
    r"|test[-_]?(data|fixtures|utils?|helpers?|support)|(unit|integration|functional)[-_]?tests?"
)
_TEST_PATH = re.compile(
    rf"(^|/)({_TEST_DIRECTORIES})/"
    r"|^(testing|specs?|snapshots)/(?!.*\.go$)"
    r"|(^|/)(test_[^/]*|tests?|conftest|noxfile|sitecustomize)\.py$|^pytest\.py$"
    r"|(^|/)tests?\.(rs|sh|[cm]?[jt]s)$"
    r"|_(test\.(go|py|rb|sh|c|cc|cpp)|tests\.(py|rs)|spec\.rb)$|(^|/)test[-_][^/]*\.(sh|[cm]?js)$"
    r"|[._-](test|spec|test-d)\.[cm]?[jt]sx?$|\.(golden|snap|ambr|bats)$"
    r"|(^|/)(\.?pytest\.(ini|toml)|tox\.ini|\.coveragerc|\.mocharc\.\w+|setupTests\.\w+"
    r"|(jest|vitest)\.(config|setup|workspace)\.[\w.]+|run[-_]?tests?\.(sh|py))$"
)
_DOCS_PATH = re.compile(
    r"\.(md|markdown|rst|adoc)$|(^|/)docs?/(?!.*(requirements|constraints|cmakelists)).*\.txt$"
    r"|(^|/)(readme|licen[cs]e|copying|notice|authors|changelog|changes|news)(\.txt)?$",
    re.IGNORECASE,
)
_PATTERNS_BY_KIND: dict[FileKind, re.Pattern[str]] = {
    "test": _TEST_PATH,
    "docs": _DOCS_PATH,
    "style": re.compile(r"\.(css|scss|sass|less)$", re.IGNORECASE),
    "image": re.compile(r"\.(png|jpe?g|gif|webp|avif|ico|svg)$", re.IGNORECASE),
}
_MANIFEST_PATH = re.compile(
    r"(^|/)(pyproject\.toml|setup\.(py|cfg)|(uv|poetry|pdm|Cargo|yarn|Gemfile)\.lock|Gemfile"
    r"|[^/]*(requirements|constraints)[^/]*\.txt|requirements/[^/]+\.txt|go\.(mod|sum|work)"
    r"|package(-lock)?\.json|pnpm-(lock|workspace)\.yaml|Cargo\.toml|pom\.xml)$"
)
_FIXTURE_PATH = re.compile(r"(^|/)(test[-_]?data|_*fixtures_*|samples?|data|resources)/")


def classify_file(path: str) -> FileKind:
    """`path` is relative to the repository, with forward slashes.

    Test configuration, fixtures and golden files are tests. Dependency manifests are source, and so
    is a file that contains both kinds, such as `pyproject.toml` or a Rust module with unit tests.
    """
    if is_dependency_manifest(path):
        return "source"
    if "src/main/" in path and not _TEST_PATH.search(path.partition("src/main/")[0]):
        path = path.rpartition("/")[2]  # a Java package can be named `test`
    return next(
        (kind for kind, pattern in _PATTERNS_BY_KIND.items() if pattern.search(path)), "source"
    )


def is_dependency_manifest(path: str) -> bool:
    """Return whether a change to `path` requires reinstalling the dependencies."""
    return bool(_MANIFEST_PATH.search(path)) and not (
        _TEST_PATH.search(path) and _FIXTURE_PATH.search(path)
    )
