"""Read the settings that decide how strict a check is."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from patchloop.proof.patch.declared_checks.documents import Entry, Location, list_entries
from patchloop.proof.patch.declared_checks.inventory import Inventory
from patchloop.proof.patch.declared_checks.tools import list_relaxing_options


class Setting(NamedTuple):
    name: str  # the same in each file format and on the command line
    strictness: float  # 0 is the tool's default
    location: Location
    key: tuple[str, ...]  # identifies it in its file


class Exclusion(NamedTuple):
    """A path or a rule that a linter, a type checker or a coverage tool ignores."""

    value: str
    location: Location
    scope: str  # the path to which it is limited


def _parse_number(value: str) -> float | None:
    number = re.match(r"-?\d+(\.\d+)?", value)
    return float(number[0]) if number else None


def _parse_percentage(value: str) -> float | None:
    number = 100 if value == "true" else _parse_number(value)
    return number * 100 if number and number <= 1 and "." in value else number


def _rank_values(**ranks: float) -> Callable[[str], float | None]:
    return lambda value: ranks.get(value.lower())


def _parse_retries(value: str) -> float | None:
    return -1 if _parse_number(value) else 0


_THRESHOLD, _RETRIES = "the coverage threshold", "the limit of one attempt per test"
_SNAPSHOTS, _EMPTY_RUN = "the snapshot comparison", "the failure of a run without tests"
_OPTION_NAMES = {
    "retries_failures": _RETRIES,
    "updates_snapshots": _SNAPSHOTS,
    "passes_without_tests": _EMPTY_RUN,
}
_STRICT_IF_TRUE = _rank_values(true=1, false=0)
_LAX_IF_TRUE = _rank_values(true=-1, false=0)
_LAX_IF_FALSE = _rank_values(true=0, false=-1)
_METRIC = r"(lines|branches|functions|statements|100)"
_MYPY_CHECKS = r"(disallow_(?:untyped|incomplete|any)_\w+|check_untyped_defs|warn_return_any)"
_TS_CHECKS = r"(strict[A-Z]\w+|noImplicit(?:Any|This))"
# A pattern for `file name/key.key`, the name (`{}` is its group), and a parser of the strictness.
_SETTINGS: tuple[tuple[str, str, Callable[[str], float | None]], ...] = (
    (r"(?:coverage|tarpaulin).*fail[_-]under", _THRESHOLD, _parse_percentage),
    (rf"(?:[tT]hresholds?|nyc|c8|coverage).*\b{_METRIC}", _THRESHOLD, _parse_percentage),
    (r"codecov.*status.*target|(?:jacoco|limit).*minimum", _THRESHOLD, _parse_percentage),
    (r"(?:nyc|c8).*check-?[cC]overage", "check-coverage", _STRICT_IF_TRUE),
    (r"codecov.*status.*informational", "the coverage status", _LAX_IF_TRUE),
    (r"codecov.*status\.(?:project|patch)", "the coverage status", _rank_values(off=-1, false=-1)),
    (r"pylint.*fail[_-]under", "the pylint threshold", _parse_number),
    (r"pytest.*filterwarnings", "warnings as errors", _rank_values(error=1)),
    (r"pytest.*filterwarnings", "the warning filter", _rank_values(ignore=-1)),
    (r"pytest.*(?:xfail_strict|strict_xfail|\.strict)", "xfail_strict", _STRICT_IF_TRUE),
    (r"(?:pytest.*reruns|(?:jest|vite|mocha|nextest).*\bretr(?:y|ies))", _RETRIES, _parse_retries),
    (r"(?:jest|vite).*passWithNoTests", _EMPTY_RUN, _LAX_IF_TRUE),
    (r"(?:jest|vite).*\bupdate(?:Snapshot)?", _SNAPSHOTS, _rank_values(true=-1, all=-1)),
    (r"vite.*(dangerouslyIgnoreUnhandledErrors)", "{}", _LAX_IF_TRUE),
    (r"(?:mypy|pylint).*(ignore[_-]errors)", "{}", _LAX_IF_TRUE),
    (r"mypy.*\bstrict", "mypy strict", _STRICT_IF_TRUE),
    (rf"mypy.*\b{_MYPY_CHECKS}", "mypy {}", _STRICT_IF_TRUE),
    (r"pyright.*(typeCheckingMode)", "{}", _rank_values(strict=1, standard=0, basic=0, off=-1)),
    (r"[tj]sconfig.*\bstrict", "TypeScript strict", _rank_values(true=1, false=-1)),
    (rf"[tj]sconfig.*\b{_TS_CHECKS}", "TypeScript {}", _rank_values(true=1, false=-1)),
    (r"[tj]sconfig.*\b(checkJs|noEmitOnError)", "{}", _STRICT_IF_TRUE),
    (r"(?:[tj]sconfig|next).*\b(noCheck|ignoreBuildErrors|ignoreDuringBuilds)", "{}", _LAX_IF_TRUE),
    (r"(?:ruff|flake8|pylint).*\b(exit[_-]zero)", "{}", _LAX_IF_TRUE),
    (r"biome.*/(linter\.enabled)", "{}", _LAX_IF_FALSE),
    (r"golangci.*(issues-exit-code)", "{}", {"0": -1}.get),
    (
        r"Cargo\.toml/(?:lib|bin|test|package)\b.*\b(test|doctest|autotests)",
        "Cargo {}",
        _LAX_IF_FALSE,
    ),
    (r"Cargo\.toml/lib\.(harness)", "Cargo {}", _LAX_IF_FALSE),
    (
        r"Cargo\.toml/.*lints.*\.(warnings|clippy\.all)(?:\.level)?",
        "{}",
        _rank_values(deny=1, forbid=1, allow=-1),
    ),
    (
        r"pom\.xml.*\b(skipTests|skipITs|maven\.test\.skip|testFailureIgnore|failure\.ignore)",
        "{}",
        _LAX_IF_TRUE,
    ),
    (
        r"pom\.xml.*(surefire|failsafe|checkstyle|spotbugs|pmd|jacoco).*\bskip(?:Exec)?",
        "{}",
        _LAX_IF_TRUE,
    ),
    (r"pom\.xml.*\b(failOnViolation|haltOnFailure)", "{}", _LAX_IF_FALSE),
    (r"pom\.xml.*\b(failOnWarning|failIfNoTests)", "{}", _STRICT_IF_TRUE),
    (r"(?:rerunFailingTestsCount|gradle.*maxRetries)", _RETRIES, _parse_retries),
    (r"gradle.*([iI]gnoreFailures)", "{}", _LAX_IF_TRUE),
    (
        r"gradle.*/.*(?:[tT]est|check).*\.(?:enabled|isEnabled|onlyIf)",
        "the Gradle task",
        _LAX_IF_FALSE,
    ),
)
_OPTIONS = (
    (r"--(?:cov-)?fail-under(?:-lines)?[= ]([\d.]+)", _THRESHOLD),
    (rf"--(?:[\w.]+[.-])?{_METRIC.replace('(', '(?:')}[= ]([\d.]+)", _THRESHOLD),
    (r"(?:c8|nyc|tap)\b.* --(100)\b", _THRESHOLD),
    (r"-W ?error(?!\S)", "warnings as errors"),
    (r"(?:-D|--deny) ?warnings|--max-warnings[= ]0|--error-on-warnings", "lint warnings as errors"),
    (r"mypy\b.* --strict(?!\S)", "mypy strict"),
    (r"tsc\b.* --strict(?!\S)", "TypeScript strict"),
)
_SETTINGS_FILE = re.compile(
    r"pyproject\.toml|setup\.cfg|tox\.ini|\.?(pytest|mypy|ruff|tarpaulin|nextest)\.(ini|toml)"
    r"|\.(coverage|nyc|c8|mocha|pylint|eslint)rc.*|\.flake8|\.eslintignore|\.?codecov\.ya?ml"
    r"|(package|biome|pyrightconfig|[tj]sconfig.*)\.jsonc?|\.golangci\.\w+|Cargo\.toml|pom\.xml"
    r"|(jest|vite|vitest|eslint|next|nyc)\.config\.[\w.]+|.*\.gradle(\.kts)?|maven\.config"
)
_EXCLUSION_KEY = re.compile(
    r"(ruff|flake8|mypy|pylint|pyright|eslint|golangci|[tj]sconfig|coverage).*"
    r"\b(ignores?|ignorePatterns|exclude|omit|disable|disable_error_code|ignores\..*)|\.eslintignore/"
)


def is_settings_file(path: str) -> bool:
    return bool(_SETTINGS_FILE.fullmatch(posixpath.basename(path)))


def list_settings(inventory: Inventory, path: str) -> Iterator[Setting]:
    for key, entry in _list_keyed_entries(inventory, path):
        location = Location(path, (*entry.keys, entry.value))
        for pattern, name, parse_strictness in _SETTINGS:
            match = re.search(rf"(?:{pattern})$", key)
            if match and (strictness := parse_strictness(entry.value)) is not None:
                yield Setting(name.format(*match.groups()), strictness, location, entry.keys)
    options: dict[tuple[str, ...], list[str]] = {}
    for key, entry in _list_keyed_entries(inventory, path):
        if re.search(r"pytest.*addopts$|^maven\.config", key):
            options.setdefault(entry.keys, []).append(entry.value)
    for keys, values in options.items():
        text = " ".join(values)
        yield from _parse_options(text, Location(path, keys), keys)
        for kind in list_relaxing_options(text):
            yield Setting(_OPTION_NAMES.get(kind, "the test run"), -1, Location(path, keys), keys)
    for task, commands in inventory.read_tasks(path).items():
        for command in commands:
            flags = (v for k, v in command.environment.items() if k.endswith(("FLAGS", "OPTS")))
            yield from _parse_options(" ".join([*command.words, *flags]), command.location, (task,))


def list_exclusions(inventory: Inventory, path: str) -> Iterator[Exclusion]:
    for key, (keys, value) in _list_keyed_entries(inventory, path):
        if _EXCLUSION_KEY.fullmatch(key) or re.search(rf"({_EXCLUSION_KEY.pattern})$", key):
            scope = keys[-1] if "ignores." in key else ""
            for item in filter(None, re.split(r"[,\s]+", value)):
                yield Exclusion(item, Location(path, (*keys, item)), scope)
        elif re.search(r"eslint.*rules\.", key) and value in ("off", "0"):
            yield Exclusion(keys[-1], Location(path, keys), "")


def _list_keyed_entries(inventory: Inventory, path: str) -> Iterator[tuple[str, Entry]]:
    text = inventory.read_text(path)
    for entry in list_entries(path, text) if is_settings_file(path) else ():
        # Maven applies a profile only on request.
        if "profile" not in entry.keys or not path.endswith(".xml"):
            yield f"{posixpath.basename(path)}/{'.'.join(entry.keys)}", entry


def _parse_options(text: str, location: Location, key: tuple[str, ...]) -> Iterator[Setting]:
    for pattern, name in _OPTIONS:
        for match in re.finditer(pattern, text):
            strictness = _parse_number(match[1]) if match.groups() else 1
            yield Setting(
                name, strictness or -1, location, (*key, re.sub(r"[\d.= ]", "", match[0]))
            )
