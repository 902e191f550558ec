"""Update a file's imports after splicing. A small model omits some imports and invents others."""

import re
import sys
from collections.abc import Mapping
from pathlib import PurePosixPath

from patchloop.languages.outline import extract_outline
from patchloop.loop.coders.small_model.definitions import list_definitions

_IMPORT_LINE = re.compile(r"^(?:import|from|use) [^\n(]+$", re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r"#.*|\"[^\"\n]*\"|'[^'\n]*'")
_PYTHON_FROM_IMPORT = re.compile(r"^\s*from ([\w.]+) import ([\w, ]+)$", re.MULTILINE)
_PYTHON_PREAMBLE = re.compile(r'(#.*\n)*("""[\s\S]*?"""\n+)?(from __future__.*\n+)?')
_KNOWN_PYTHON_MODULES = sys.stdlib_module_names | {"pytest"}
_GO_IMPORT = re.compile(r'^import (\(\n(?:\t"[^"\n]+"\n)*\)|"[^"\n]+")\n+', re.MULTILINE)
_COMMON_GO_PACKAGES = frozenset(
    ["errors", "fmt", "math", "reflect", "sort", "strconv", "strings", "testing", "time"]
)


def update_imports(
    path: str, text: str, original_text: str, block: str, sources: Mapping[str, str]
) -> str:
    """Import exactly the names that the new lines of `text` use. `block` is the model's code."""
    if path.endswith(".go"):
        return _update_go_imports(text, block)
    original_lines = set(original_text.split("\n"))
    new_code = "\n".join(line for line in text.split("\n") if line not in original_lines)
    new_code = _COMMENT_OR_STRING.sub("", new_code)
    if path.endswith(".py"):
        imports_by_name = _resolve_python_imports(new_code, block, sources)
    else:
        imports_by_name = _parse_block_imports(block)
    used_names = set(re.findall(r"(?<![.\w])\w+", new_code)) - {"import", "from", "as"}
    missing_names = (used_names - _list_bound_names(path, text)) & imports_by_name.keys()
    import_lines = "".join(sorted({f"{imports_by_name[name]}\n" for name in missing_names}))
    return _insert_imports(text, import_lines) if import_lines else text


def _list_bound_names(path: str, text: str) -> set[str]:
    """Return the words in the file's imports, and the names of its top-level definitions."""
    outline = extract_outline(path, text.encode())
    import_text = " ".join([*outline.imports, *_IMPORT_LINE.findall(text)])
    defined_names = (definition.name for definition in outline.definitions if not definition.owner)
    return {*re.findall(r"\w+", import_text), *defined_names}


def _insert_imports(text: str, import_lines: str) -> str:
    if first_import := re.search(r"^(import|from|use) (?!__future__)", text, re.MULTILINE):
        return text[: first_import.start()] + import_lines + text[first_import.start() :]
    preamble = _PYTHON_PREAMBLE.match(text)
    offset = preamble.end() if preamble else 0
    return f"{text[:offset]}{import_lines}\n\n{text[offset:]}"


def _parse_block_imports(block: str) -> dict[str, str]:
    """Map each name that `block` imports to its import line."""
    lines = _IMPORT_LINE.findall(block)
    by_last_word = {line.split()[-1].strip(";"): line for line in lines}
    return by_last_word | {name: line for line in lines for name in re.findall(r"(\w+)[,} ]", line)}


def _resolve_python_imports(code: str, block: str, sources: Mapping[str, str]) -> dict[str, str]:
    """Map names to import lines. A definition in `sources` overrides the model's import."""
    imports_by_name = {}
    for name in _KNOWN_PYTHON_MODULES.intersection(re.findall(r"(?<![.\w])(\w+)\.\w", code)):
        if not re.search(rf"\b{name}\b(?!\.\w)", code):  # a bare use means it is a variable
            imports_by_name[name] = f"import {name}"
    for module, imported_names in _PYTHON_FROM_IMPORT.findall(block):
        for name in re.findall(r"\w+", imported_names):
            imports_by_name[name] = f"from {module} import {name}"
    for path, text in sources.items():
        if not path.endswith(".py"):
            continue
        module_parts = PurePosixPath(path.removeprefix("src/")).with_suffix("").parts
        module = ".".join(module_parts).removesuffix(".__init__")
        for definition in list_definitions(path, text):
            if not definition.owner and re.search(rf"\b{definition.name}\b(?!\s*=[^=])", code):
                imports_by_name[definition.name] = f"from {module} import {definition.name}"
    return imports_by_name


def _update_go_imports(text: str, block: str) -> str:
    """Rewrite the import declaration, because Go rejects unused imports as well as missing ones."""
    if len(_GO_IMPORT.findall(text)) != len(re.findall(r"^import ", text, re.MULTILINE)):
        return text  # a rewrite would lose import groups or aliases
    current_packages = _list_go_imports(text)
    body = _GO_IMPORT.sub("", text)
    code = re.sub(r"//.*", "", body)
    packages = {
        package
        for package in current_packages | _COMMON_GO_PACKAGES | _list_go_imports(block)
        # A third-party package is always kept, because its name may differ from its path.
        if "." in package or re.search(rf"(?<![.\w]){package.split('/')[-1]}\.[A-Z]", code)
    }
    if packages == current_packages:
        return text
    import_lines = "".join(f'\t"{package}"\n' for package in sorted(packages))
    declaration = f"import (\n{import_lines})\n\n" if packages else ""
    return re.sub(r"(?m)^package \w+\n+", lambda match: match[0] + declaration, body, count=1)


def _list_go_imports(text: str) -> set[str]:
    return set(extract_outline("file.go", text.encode()).imports)
