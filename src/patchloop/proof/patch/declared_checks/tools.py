"""Recognize the commands that are checks, and the options that relax or narrow them."""

import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from patchloop.proof.patch.declared_checks.model import (
    CALL_EXTERNAL,
    Command,
    RelaxationKind,
    Relaxations,
)
from patchloop.proof.patch.declared_checks.shell import split_words

type Purpose = Literal["test", "lint", "types", "format", "coverage", "custom"]


class Tool(NamedTuple):
    """Tools with the same `ecosystem` and purpose can replace each other."""

    pattern: str  # matches the start of the command
    ecosystem: str
    purposes: tuple[Purpose, ...]
    filter_options: str = ""  # a pattern for the options that select a subset


_JS_FILTERS = (
    r"-[tgfo]|--(test-?(Name|Path|name-|skip-)\w*|f?grep|invert|ignore|exclude|match|changed\w*"
    r"|onlyChanged|onlyFailures|findRelatedTests|test-only|project|selectProjects)"
)
_TOOLS = (
    Tool(r"py\.?test", "python", ("test",), r"-[km]|--(ignore(-glob)?|deselect|lf|last-failed)"),
    Tool(r"unittest|nose2|nosetests|trial|stestr", "python", ("test",), r"-[kp]"),
    Tool(r"(manage\.py|django-admin|setup\.py|hatch) test", "python", ("test",), r"-k|--\S*tag"),
    Tool(r"ruff[ -]format|black|isort|yapf|autopep8", "python", ("format",)),
    Tool(r"ruff([ -]check)?|flake8|pylint|pyflakes|pycodestyle", "python", ("lint",)),
    Tool(r"mypy|(based)?pyright|pytype|pyre(fly)?|ty( check)?", "python", ("types",)),
    Tool(r"coverage report(?=.*--fail-under)|diff-cover", "python", ("coverage",)),
    Tool(
        r"jest|vitest( run)?(?! bench)|_?mocha|ava|tape?|jasmine|uvu|karma|borp|playwright test"
        r"|(node|tsx)(?=.* --test( |$))|(bun|deno|react-scripts|ng|vp) test|cypress run",
        "javascript",
        ("test",),
        _JS_FILTERS,
    ),
    Tool(r"biome([ -](check|ci))?(?! format)|xo|standard", "javascript", ("lint", "format")),
    Tool(r"eslint|oxlint|tslint|jshint|(deno|next|vp) lint", "javascript", ("lint",)),
    Tool(r"prettier|oxfmt|dprint|biome format|(deno|vp) fmt", "javascript", ("format",)),
    Tool(r"tsc|tsgo|vue-tsc|tsd|flow|svelte-check|deno check", "javascript", ("types",)),
    Tool(r"(go|richgo) test|gotestsum|ginkgo", "go", ("test",), r"--?(run|skip|short)"),
    Tool(r"golangci-lint( run)?", "go", ("lint", "format")),
    Tool(r"go[ -]vet|staticcheck|golint|revive", "go", ("lint",)),
    Tool(r"gofmt|gofumpt|goimports|go[ -]fmt", "go", ("format",)),
    Tool(
        r"(cargo|cross) (hack |miri )?(test|nextest( run)?|llvm-cov|tarpaulin)",
        "rust",
        ("test",),
        r"-[pE]|--(package|exclude|skip|lib|bins?|doc|test|ignored|exact)",
    ),
    Tool(r"(cargo[ -](hack )?)?clippy", "rust", ("lint",)),
    Tool(r"cargo[ -]fmt|rustfmt", "rust", ("format",)),
    Tool(
        r"mvnw?(?=.* (test|verify|package|install|deploy)( |$))"
        r"|gradlew?(?=.* (\S*:)?(\w*[tT]est|check|build)( |$))",
        "java",
        ("test",),
        r"-D(test|groups|excludedGroups)|-pl|--(projects|tests)",
    ),
    Tool(r"(mvnw?|gradlew?)(?=.*(checkstyle|spotless|spotbugs|pmd))", "java", ("lint",)),
    Tool(r"ctest|meson test", "c", ("test",), r"-[RELI]|-LE"),
    Tool(r"rspec|rake (test|spec)", "ruby", ("test",)),
    Tool(r"rubocop", "ruby", ("lint",)),
    Tool(r"phpunit", "php", ("test",), r"--filter"),
    Tool(r"dotnet test", "dotnet", ("test",), r"--filter"),
)
CUSTOM_TOOL = Tool("", "unknown", ("custom",))  # only its name shows that it is a check
_RELAXING_OPTIONS: dict[RelaxationKind, str] = {
    "failure_ignored": r"--exit-zero|--issues-exit-code[= ]0|--suppress-tests-failed-exit-code"
    r"|-D(maven\.test\.failure\.ignore|testFailureIgnore)(=true)?|-fn|--fail-never|--cap-lints\S*"
    r"|--dangerouslyIgnoreUnhandledErrors|-A ?(warnings|clippy::all)",
    "never_runs": r"-D(skipTests|maven\.test\.skip(\.exec)?)(=true)?|(-x|--exclude-task) :?test"
    r"|--(collect-only|co|no-run|listTests|dry-run|noCheck|version|help|setup-only|setup-plan)",
    "passes_without_tests": r"--pass(WithNoTests|-with-no-tests)(=true)?|--no-tests[= ]pass"
    r"|--suppress-no-test-exit-code",
    "updates_snapshots": r"-u|--?update(Snapshot|-snapshots?|-goldens?)?|--force-regen"
    r"|--(snapshot-update|test-update-snapshots|inline-snapshot=\S*(fix|update)\S*)"
    r"|(UPDATE_(SNAPSHOTS?|EXPECT|GOLDEN)|INSTA_UPDATE|SNAPSHOTS|TRYBUILD)=(1|true|always|overwrite)",
    "retries_failures": r"--(reruns|retry|retries|flake-attempts)[= ][1-9]\d*|--rerun-fails\S*"
    r"|--force-flaky|-D\S*rerunFailingTestsCount=[1-9]\d*",
}
_OPTION_VARIABLES = {
    "python": "PYTEST_ADDOPTS",
    "go": "GOFLAGS",
    "java": "MAVEN_ARGS",
    "javascript": "NODE_OPTIONS",
}
_OPTIONS_WITHOUT_VALUE = re.compile(
    r"-([vqxs]+|r\w+|race|cover|short|failfast|json)|--(test|verbose|quiet|coverage|ci|run|all\S*"
    r"|workspace|release|locked|lib|doc|bail|recursive|strict\S*|no-\S+|runInBand|check|nocapture|)"
)


@dataclass(frozen=True, eq=False)
class Check:
    name: str
    tool: Tool
    command: Command
    relaxations: Relaxations
    filters: frozenset[str]
    operands: tuple[str, ...]  # paths; none selects everything


@functools.lru_cache(maxsize=4096)
def find_tool(words: tuple[str, ...]) -> tuple[Tool, str] | None:
    """Return the tool that `words` start, and the words that name it."""
    # A toolchain, as in `cargo +nightly test`, is not part of the name.
    text = " ".join([normalize_program(words[0]), *(w for w in words[1:] if w[:1] != "+")])
    matches = ((tool, re.match(rf"({tool.pattern})(?= |$)", text)) for tool in _TOOLS)
    return next(((tool, match[0]) for tool, match in matches if match), None)


def normalize_program(word: str) -> str:
    return re.sub(r"^\$\{\w+\}|@.*|\.(exe|cmd|bat|[cm]?js)$", "", posixpath.basename(word))


def recognize_check(command: Command) -> Check | None:
    words = command.words
    if words[0] == CALL_EXTERNAL:
        names = (re.sub(r"-(action|check|system)$", "", part) for part in words[1].split("/"))
        words = (next((name for name in names if find_tool((name,))), ""), *words[2:])
    if not (found := find_tool(words)):
        return None
    tool, name = found
    arguments = [word for word in words if word[:1] != "+"][len(name.split()) :]
    arguments += split_words(command.environment.get(_OPTION_VARIABLES.get(tool.ecosystem, ""), ""))
    variables = (f"{key}={value}" for key, value in command.environment.items())
    options = dict.fromkeys(list_relaxing_options(" ".join([*arguments, *variables])))
    pairs = list(_pair_options(arguments))
    # Cargo's operands are test names, and Maven's are goals.
    filters = (
        f"{option} {value}".strip()
        for option, value in pairs
        if "$" not in value
        and (re.fullmatch(tool.filter_options, option) if option else tool.ecosystem == "rust")
    )
    has_paths = tool.ecosystem not in ("rust", "java")
    operands = [value for option, value in pairs if has_paths and not option]
    return Check(
        name,
        tool,
        command,
        {**options, **command.relaxations},
        frozenset(filters),
        tuple(operand for operand in operands if operand not in ("discover", "run", "start")),
    )


def list_relaxing_options(arguments: str) -> list[RelaxationKind]:
    return [
        kind
        for kind, pattern in _RELAXING_OPTIONS.items()
        if re.search(rf"(?<!\S)({pattern})(?!\S| (tdd|bdd|exports))", arguments)
    ]


def _pair_options(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each option with its value. An operand is a value with an empty option."""
    pending = list(reversed(arguments))
    while pending:
        option, separator, value = pending.pop().partition("=")
        if not option.startswith("-"):
            yield "", option + separator + value
            continue
        has_value = not (separator or _OPTIONS_WITHOUT_VALUE.fullmatch(option))
        if has_value and pending and not pending[-1].startswith("-"):
            value = pending.pop()
        yield option, value
