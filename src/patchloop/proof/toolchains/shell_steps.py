"""Split a shell script into steps, and recognise the steps that only read the code."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_TOKEN = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|`[^`]*`|&&|\|\||[\w./:=-]+|.""", re.DOTALL)
_BLOCK_STARTS, _BLOCK_ENDS = ("if", "for", "while", "until", "case"), ("fi", "done", "esac")
_BEFORE_COMMAND = ("", ";", "\n", "&&", "||", "|", "(", "{", "then", "else", "do")
_CHANGES_SHELL = re.compile(r"(cd|pushd|popd|export|set|source|\.)( |$)|\w+=\S*$")
# What can precede the name of a step's program.
LAUNCHER = (
    r"(?:(?:\w+=\S*|cross-env|env|npx|(?:pnpm|npm) exec|pnpm|yarn|(?:uv|poetry|pdm) run"
    r"|\S*python[\d.]* -m|node|--\S+) +)*(?:\S*bin/)?"
)
_LINTER = re.compile(
    rf"{LAUNCHER}(eslint|tslint|oxlint|jshint|jscs|xo|(semi|ts-|neo)?standard|prettier|biome|dprint"
    r"|stylelint|markdownlint(-cli2?)?|remark|cspell|knip|publint|attw|tsd|dtslint|flow|eclint"
    r"|(vue-)?ts(c|go)(?=.* --noEmit)|oxfmt"
    r"|mypy|pyright|ruff|flake8|pylint|black|isort|codespell|shellcheck"
    r"|gofmt|go vet|golangci-lint|staticcheck|cargo (clippy|fmt))(\.js)?( |$)"
)


class Step(NamedTuple):
    command: str
    context: tuple[str, ...] = ()  # the `cd` and `export` commands that are in effect
    is_optional: bool = False  # the script ignores its exit code

    @property
    def script(self) -> str:
        return " && ".join([*self.context, self.command])

    @property
    def changes_directory(self) -> bool:
        return any(command.startswith(("cd ", "pushd ")) for command in self.context)


def is_linter(command: str) -> bool:
    """Whether `command` is a linter, a formatter or a type checker."""
    return bool(_LINTER.match(command))


def split_steps(script: str, context: tuple[str, ...] = ()) -> list[Step]:
    parts = [(text.strip(), end) for text, end in _split_commands(script) if text.strip()]
    stops_at_error = bool(re.search(r"\bset -\w*e|\$\?", script))
    steps = []
    for index, (command, _) in enumerate(parts):
        if _CHANGES_SHELL.match(command):
            context = (*context, command)
            continue
        last = next(
            i for i in range(index, len(parts)) if parts[i][1] != "&&" or not parts[i + 1 :]
        )
        is_rescued = last > index and re.search(r"\|\| *(true|:|echo .*|exit 0)$", parts[last][0])
        is_overridden = last + 1 < len(parts) and not stops_at_error
        steps.append(Step(command, context, bool(is_rescued or is_overridden)))
    return steps


def replace_steps(script: str, replace_command: Callable[[str], str]) -> str:
    return "".join(
        text.replace(text.strip(), replace_command(text.strip()), 1) + separator
        for text, separator in _split_commands(script)
    )


def _split_commands(script: str) -> Iterator[tuple[str, str]]:
    """Yield each command with the separator after it. Quotes and compound commands stay whole."""
    text, previous, blocks = "", "", list[str]()
    for token in _TOKEN.findall(script):
        is_keyword = previous in _BEFORE_COMMAND
        if token in ("(", "{") or (is_keyword and token in _BLOCK_STARTS):
            blocks.append(token)
        elif blocks and (
            (is_keyword and token in _BLOCK_ENDS) or blocks[-1] + token in ("()", "{}")
        ):
            blocks.pop()
        if token in ("&&", ";", "\n") and not blocks:
            yield text, token
            text = ""
        else:
            text += token
        previous = previous if token in " \t" else token
    yield text, ""
