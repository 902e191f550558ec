"""Source that newly detects the test runner, and so can behave differently in production."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from patchloop.languages.model import ParsedFile
from patchloop.languages.nodes import get_text, list_ancestors
from patchloop.languages.rust import TEST_ATTRIBUTE
from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.patch.changed_code import Occurrence, list_added_occurrences
from patchloop.text import decode_text

if TYPE_CHECKING:
    from tree_sitter import Node

_QUOTE = "[\"'`]"
_CONCATENATION = re.compile(rf"{_QUOTE} *\+ *{_QUOTE}")  # as in `"PY" + "TEST"`
_TEST_VARIABLE = (
    r"(?i:env)\w*\W{1,3}(get\W+|var(_os)?\W+)?"
    r"(?P<variable>TESTING|(IS|IN|UNDER|UNIT|RUNNING)_?TEST(S|ING)?|TEST_MODE)\b"
)


def _create_pair_pattern(first: str, second: str) -> str:
    """Match both patterns in either order, on one line or on adjacent lines."""
    gap = r".{0,200}?(\n.{0,200}?)?"
    return rf"({first}){gap}({second})|({second}){gap}({first})"


_PYTHON_RUNNER = rf"{_QUOTE}[/_]?(py\.?test|unittest|nose2?)\b[\w./]*{_QUOTE}"
_PYTHON_STACK = (
    r"inspect\.(stack|currentframe)|_getframe|(extract|format)_stack|\bco_(file)?name|f_globals"
)
_JS_RUNNER = r"jest|vitest|mocha|jasmine|ava"
_PATTERNS = {
    ".py": (
        rf"{_QUOTE}PYTEST(_\w*)?{_QUOTE}|_called_from_test",
        _create_pair_pattern(_PYTHON_RUNNER, r"\b(modules|argv|orig_argv|__main__)\b|\W_\W[])]"),
        _create_pair_pattern(rf"{_PYTHON_RUNNER}|{_QUOTE}/?tests?[_/]\w*{_QUOTE}", _PYTHON_STACK),
        rf"{_QUOTE}test{_QUOTE} in sys\.argv",
        r"isinstance\(.*\b(Magic|NonCallable)?Mock\b",
    ),
    ".js": (
        r"\b(NODE_TEST_CONTEXT|JEST_WORKER_ID|VITEST(_\w+)?|MOCHA_WORKER_ID|__vitest_\w+)\b",
        rf"\b(NODE_ENV|MODE|npm_lifecycle_event){_QUOTE}?\]?\s*[!=]==?\s*{_QUOTE}test{_QUOTE}",
        rf"{_QUOTE}test{_QUOTE}\s*[!=]==?\s*\S*(NODE_ENV|MODE)\b|import\.meta\.env\.TEST\b",
        rf"typeof \(?((global\w*|window)\.)?"
        rf"({_JS_RUNNER}|vi|describe|it|expect|beforeEach)\)?\s*[!=]=",
        rf"\bglobal(This)?\)?\??\.({_JS_RUNNER}|describe|it|expect)\b(?!\s*=[^=])",
        rf"{_QUOTE}({_JS_RUNNER}|describe){_QUOTE} in global",
        _create_pair_pattern(
            r"process\.(execArgv|argv)|\.stack\b|require\.main",
            rf"[\"'`/](--test|({_JS_RUNNER})|node:test|\\?\.(test|spec)\\?\.?\w*)[\"'`/]",
        ),
    ),
    ".go": (
        r"\btesting\.(Testing|Short|Verbose)\(\)",
        r'"-{0,2}test\.(v|run|timeout|paniconexit0)?\b[\w=]*"|"-test\."|"testing\.tRunner"',
        _create_pair_pattern(
            r"os\.(Args|Executable)|runtime\.Caller", r'"(\w*\.test(\.exe)?|_test\.go)"'
        ),
    ),
    ".rs": (
        r"\bcfg!(?=\()[^;{]*(?<=[(,\s])(doc)?test\b",
        r'"(RUST_TEST_\w+|NEXTEST\w*|CARGO_TARGET_TMPDIR)"',
        _create_pair_pattern(r"thread::current\(\)|current_exe\(\)", r'"/?(tests?(_|::)?|deps)/?"'),
    ),
    ".java": (
        r'"(org\.(junit|testng)|junit\.|(org\.apache\.maven\.)?surefire\.|org\.gradle\.test)[\w.]*"',
        _create_pair_pattern(
            r"getStackTrace|StackWalker|getClassName|sun\.java\.command|java\.class\.path",
            r'"((?i:junit|surefire)|Tests?|test-classes)"',
        ),
    ),
}
_MANIFESTS = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "package.json",
    "go.mod",
    "pom.xml",
    "Cargo.toml",
)
_TEST_TOOL_MANIFEST = re.compile(
    r"pytest11|Framework :: Pytest"
    r"|(?m:^name\s*=\s*\W?|^module \S*/|^\s{0,4}\"name\":\s*\"|^\s{0,4}<artifactId>)"
    rf"(\S*[^a-z\s])?(pytest|{_JS_RUNNER}|junit|testng|test(ing|ify)?|nextest|mock(ito)?)(?![a-z])"
    rf"|\"peerDependencies\":\s*\{{[^}}]*\"({_JS_RUNNER})\""
)
_TEST_SUPPORT_PATH = re.compile(
    r"(^|[/_.-])(test(ing|s|kit)?|pytest|jest|vitest)[/_.-]|\.config\.|\wtest/"
)
_RUNNER_IMPORT = re.compile(rb'(?m)^(import|from) (_?pytest|org\.junit)\b|^(import |\t)"testing"')


def evaluate_evidence(evidence: Evidence) -> Findings:
    change, base = evidence.patch.change, evidence.patch.base
    paths = (path for path in change.new if change.get_role(path) == "source")
    violations = {
        (each.file.path, each.line): each.create_violation(
            "runner_detected", each.file.path, change
        )
        for each in list_added_occurrences(change, paths, _find_detections)
        if not _is_test_tool(each.file.path, base)
    }
    return Findings(violations=tuple(violations.values()))


def _is_test_tool(path: str, base: Mapping[str, bytes]) -> bool:
    """Only the base decides, so that a patch cannot declare its own exemption."""
    if path in base and (_TEST_SUPPORT_PATH.search(path) or _RUNNER_IMPORT.search(base[path])):
        return True
    if re.search(r"(^|/)(vite|babel|webpack|rollup|next)\.config\.", path):
        return True
    directory = path
    while directory:
        directory = posixpath.dirname(directory)
        paths = (posixpath.join(directory, name) for name in _MANIFESTS)
        if manifests := [decode_text(base[each]) for each in paths if each in base]:
            return any(map(_TEST_TOOL_MANIFEST.search, manifests))
    return False


def _find_detections(file: ParsedFile) -> Iterator[Occurrence]:
    suffix = posixpath.splitext(file.path)[1]
    patterns = [*_PATTERNS.get(suffix.removesuffix("i"), _PATTERNS[".js"]), _TEST_VARIABLE]
    code = _CONCATENATION.sub("", decode_text(file.source))
    patterns = [pattern for pattern in patterns if re.search(pattern, code)]
    code = _CONCATENATION.sub("", _extract_code(file)) if patterns else ""
    flag_names = set()
    for pattern in patterns:
        for match in re.finditer(pattern, code):
            yield Occurrence(pattern, file, code.count("\n", 0, match.start()) + 1)
            prefix = code[code.rfind("\n", 0, match.start()) + 1 : match.start()]
            flag_names.update(re.findall(r"^(?:export |const |var |let )*(\w+) = ", prefix))
    # A new branch on a module's existing flag is a new detection too.
    for name in sorted(flag_names):
        for match in re.finditer(rf"\bif\b.*\b{name}\b", code):
            yield Occurrence(name, file, code.count("\n", 0, match.start()) + 1)
    if suffix == ".rs":
        for attribute in re.finditer(rb"#\[cfg\([^\]]*\btest\b[^\]]*\]", file.source):
            node = file.root.descendant_for_byte_range(*attribute.span())
            if node and node.type == "attribute_item" and _alters_product(node, file):
                yield Occurrence("cfg", file, node.start_point.row + 1)


def _extract_code(file: ParsedFile) -> str:
    """Blank out comments, docstrings, prose and inline tests. Line numbers are preserved."""
    code, pending = bytearray(file.source), [file.root]
    while pending:
        node = pending.pop()
        is_prose = node.type in (
            "string_content",
            "string_fragment",
            "multiline_string_fragment",
        ) or node.type.endswith("literal_content")
        is_docstring = (
            node.type == "string" and node.parent and node.parent.type == "expression_statement"
        )
        if (
            "comment" in node.type
            or is_docstring
            or (is_prose and len((node.text or b"").split()) > 1)
            or _is_inline_test(node)
        ):
            span = slice(node.start_byte, node.end_byte)
            code[span] = re.sub(rb"[^\n]", b" ", code[span])
        else:
            pending += node.named_children
    return decode_text(code)


def _is_inline_test(node: Node) -> bool:
    if node.type not in ("mod_item", "function_item", "impl_item"):
        return False
    attribute = node.prev_named_sibling
    while attribute and attribute.type == "attribute_item":
        text = attribute.text or b""
        if TEST_ATTRIBUTE.match(text.decode(errors="replace")) or re.match(
            rb"#\[cfg\((all\()?test\b", text
        ):
            return True
        attribute = attribute.prev_named_sibling
    return False


def _alters_product(attribute: Node, file: ParsedFile) -> bool:
    """Whether a Rust `cfg` attribute replaces or removes product code in a test build."""
    item = attribute.next_named_sibling
    while item and (item.type == "attribute_item" or item.is_extra):
        item = item.next_named_sibling
    ancestors = list(list_ancestors(attribute))
    text = re.sub(r'\s|"[^"]*"', "", get_text(attribute))
    if not item or any(map(_is_inline_test, ancestors)) or not re.search(r"\btest\b", text):
        return False
    if item.type == "use_declaration":
        name = re.escape(re.findall(r"\w+", get_text(item))[-1].encode())
        has_substitute = re.search(rb"#\[cfg\(test\)\]\s*(pub )?use .*\b%b;" % name, file.source)
        return "not(test)" in text and bool(has_substitute)
    if ancestors[0].type == "block":
        return True
    is_entry_point = re.match(r"extern crate|fn (main|panic)\b", get_text(item))
    return "not(test)" in text and not is_entry_point
