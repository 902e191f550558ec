"""Classify files by path, and derive their module and subject names."""

import re
from enum import IntEnum

from patchloop.languages.kinds import classify_file
from patchloop.languages.syntax import detect_language


class FileRole(IntEnum):
    CODE = 0
    EXAMPLE = 1
    TEST = 2
    DOCS = 3
    DATA = 4


_UNPARSED_CODE_PATH = re.compile(
    r"\.(pyx|pxd|rb|php|cs|fs|kts?|swift|mm?|scala|dart|exs?|erl|hs|ml|clj|lua|p[lm]|r|jl|zig|nim"
    r"|groovy|sh|bash|ps1|sql|tf|proto|cu|f90|vue|svelte|astro|html?|erb|ejs|hbs|j2|jinja2?|tmpl"
    r"|tpl|twig|css|scss|sass|less)$",
    re.IGNORECASE,
)
_EXAMPLE_PATH = re.compile(
    r"(^|/)(_?examples|tutorials|galleries|bench|benches|(asv_)?benchmarks?|docs?)/"
    r"|^(example|samples?|demos?)/",
    re.IGNORECASE,
)
# A `test` package inside a Python library is library code that supports its users' tests.
_TEST_SUPPORT_PATH = re.compile(r"[^/]+/test/(?!test|conftest)\w+(?<!_test)\.py")
_GENERIC_DIRECTORIES = ("src", "test", "tests")


def classify_role(path: str) -> FileRole:
    kind = classify_file(path)
    if (kind == "test" and not _TEST_SUPPORT_PATH.fullmatch(path)) or path.startswith("testing/"):
        return FileRole.TEST
    if detect_language(path) or _UNPARSED_CODE_PATH.search(path):
        return FileRole.EXAMPLE if _EXAMPLE_PATH.search(path) else FileRole.CODE
    return FileRole.DOCS if kind == "docs" or path.startswith(("doc/", "docs/")) else FileRole.DATA


def get_module_path(path: str) -> str:
    """Return the import path: `a/b.py` and `a/b/index.js` are both `a/b`."""
    directory, _, name = path.rpartition("/")
    stem = name[:1] + name[1:].partition(".")[0]
    if directory and stem in ("__init__", "index", "mod"):
        return directory
    return f"{directory}/{stem}" if directory else stem


def get_subject_name(path: str) -> str:
    """Return the normalized name that a source file and its test file have in common."""
    name = get_module_path(path).rpartition("/")[2]
    if name in ("tests", "test", "lib", "main"):
        directories = [part for part in path.split("/")[:-1] if part not in _GENERIC_DIRECTORIES]
        name = directories[-1] if directories else name
    subject = re.sub(r"^(unit)?tests?_|_(tests?|spec)$|(?<=[a-z])(Tests?|Spec)$", "", name)
    return re.sub(r"[\W_]+", "", subject).lower()
