"""Find the product's functions that some names lead to, by the names in their bodies."""

import functools
import re

from patchloop.languages.model import Function, Language, ParsedFile
from patchloop.languages.nodes import get_text
from patchloop.languages.registry import find_language, parse_file
from patchloop.proof.patch.analysis import PatchAnalysis

_MAX_DEPTH, _MAX_FUNCTIONS, _MAX_FILES = 3, 120, 40
_NOT_PRODUCT = re.compile(
    r"(^|/)(vendor|node_modules|third[-_]party|dist|docs?|examples?|bench\w*)/|\.d\.ts$|\.min\.js$"
)


@functools.lru_cache(maxsize=4)
def find_reachable_functions(
    patch: PatchAnalysis, language: Language, names: tuple[str, ...]
) -> list[tuple[ParsedFile, Function]]:
    """List functions of the patched source, in the order of `names`, and then their callees."""
    change, words = patch.change, {}
    for path in {*patch.base, *change.new}:
        file = change.new.get(path)
        if (
            find_language(path) == language
            and change.get_role(path) == "source"
            and not _NOT_PRODUCT.search(path)
        ):
            words[path] = file.data if file else b"" if path in change.new else patch.base[path]
    parsed: dict[str, list[tuple[ParsedFile, Function]]] = {}
    found: dict[Function, ParsedFile] = {}
    pending, visited = list(names), set(names)
    for _ in range(_MAX_DEPTH):
        pattern = _compile_definition_pattern(pending)
        for path in sorted(words):
            if path not in parsed and len(parsed) < _MAX_FILES and pattern.search(words[path]):
                file_syntax = parse_file(path, words[path])
                parsed[path] = (
                    [(file_syntax, f) for f in language.list_functions(file_syntax)]
                    if file_syntax
                    else []
                )
        order = {name: index for index, name in enumerate(pending)}
        named = [
            (order[n], file, f)
            for pairs in parsed.values()
            for file, f in pairs
            if (n := _get_call_name(f)) in order
        ]
        level = {
            f: file for _, file, f in sorted(named, key=lambda item: item[0]) if f not in found
        }
        found |= level
        callees = dict.fromkeys(
            word for function in level for word in re.findall(r"\w+", get_text(function.body))
        )
        pending = [word for word in callees if word not in visited]
        visited.update(pending)
    return [(file, function) for function, file in found.items()][:_MAX_FUNCTIONS]


def _get_call_name(function: Function) -> str:
    """A special method is called through its class."""
    is_special = function.name.startswith("__") or function.name == "constructor"
    return function.qualified_name.split(".")[-2:][0] if is_special else function.name


def _compile_definition_pattern(names: list[str]) -> re.Pattern[bytes]:
    alternatives = (
        "|".join(re.escape(name) for name in names[:500] if name.isidentifier()) or "(?!)"
    )
    assigned = r"\s*[=:]\s*(?:async|function|\(|\w+ =>)"
    declared = r"[\[<(].*[{:(]\s*$|.*\)\s*(?:\{|:|->|=>)|:\s*$| \{"
    return re.compile(rf"\b(?:{alternatives})\b(?:{assigned}|{declared})".encode(), re.MULTILINE)
