"""Split a test file into parts, to find the changed tests and to build them in isolation."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from patchloop.languages.rust import TEST_ATTRIBUTE
from patchloop.languages.syntax import detect_language, parse_source
from patchloop.proof.patch.blend import replace_spans

if TYPE_CHECKING:
    from tree_sitter import Node

Kind = Literal["test", "helper", "import", "other"]

_CONTAINERS = ("class_definition", "class_declaration", "mod_item")
_DEFINITION_TYPE = re.compile(
    r"(function|method|type|var|const|lexical|struct|enum|static|impl|trait)_"
)
_DIRECTIVE = re.compile(rb"//\s*(go:|\+build)|.*@\w+-environment", re.DOTALL)
_JS_CALL = re.compile(r"[xf]?(describe|suite|it|test)\b[\w.]*\(\s*(['\"`])(.*?)\2", re.DOTALL)


@dataclass(frozen=True)
class Part:
    kind: Kind
    name: str  # what it defines or imports; for a Go package, with the dot that follows it
    scope: str
    text: bytes  # valid as a replacement of `span`, which the names of one import share
    span: tuple[int, int] = field(compare=False)
    words: frozenset[str] = field(compare=False, default=frozenset())  # its tokens


@functools.lru_cache(maxsize=4096)
def parse_outline(path: str, source: bytes) -> tuple[Part, ...]:
    tree = parse_source(path, source)
    if tree is None:
        return (Part("other", "", "", source, (0, len(source))),) if source else ()
    return tuple(_list_parts(tree.root_node, "", source, detect_language(path) or ""))


def isolate_tests(
    files: Mapping[str, bytes], reference_files: Mapping[str, bytes], keep: Collection[str]
) -> dict[str, bytes]:
    """Remove from `files` each test that differs in `reference_files`, unless `keep` names it.

    Helpers and imports that only the removed tests use are removed too.
    """
    parts = [(path, part) for path, text in files.items() for part in parse_outline(path, text)]
    shared = {part for path, text in reference_files.items() for part in parse_outline(path, text)}
    shared_names = {part.name for part in shared}
    kept = [(p, x) for p, x in parts if x.kind != "test" or x in shared or x.name in keep]
    while True:
        used = {word for _, part in kept for word in part.words - {part.name}}
        needed = [
            (path, part)
            for path, part in kept
            if part.kind != "helper" or part.name in used or part.name in shared_names
        ]
        if needed == kept:
            break
        kept = needed

    kept_by_path: dict[str, list[Part]] = {path: [] for path in files}
    for path, part in kept:
        kept_by_path[path].append(part)

    def rewrite_file(path: str) -> bytes:
        before, remaining = parse_outline(path, files[path]), kept_by_path[path]
        was_used, is_used = (
            {w for part in version for w in part.words} for version in (before, remaining)
        )
        texts: dict[tuple[int, int], list[bytes]] = {part.span: [] for part in before}
        for part in remaining:
            # A Rust trait or a Go package can be needed under a name that its import does not show.
            is_removable = part.name in was_used or not (
                part in shared or path.endswith((".rs", ".go"))
            )
            if (
                part.kind != "import"
                or part.name in is_used
                or part.name == "*"
                or not is_removable
            ):
                texts[part.span].append(part.text)
        separator, placeholder = (b"; ", b"pass") if path.endswith(".py") else (b" ", b"")
        edits = [
            (a, b, separator.join(new) or placeholder) for (a, b), new in texts.items() if a < b
        ]
        return replace_spans(files[path], edits)

    return {path: rewrite_file(path) for path in files}


def _list_parts(body: Node, scope: str, source: bytes, language: str) -> Iterator[Part]:
    attributes: list[Node] = []
    for node in body.named_children:
        if node.type == "attribute_item":
            attributes.append(node)
            continue
        if "comment" in node.type and not _DIRECTIVE.match(node.text or b""):
            continue
        nodes, attributes = [*attributes, node], []
        span = (nodes[0].start_byte, node.end_byte)
        text = source[span[0] : span[1]]
        if imports := list(_list_imports(node, language)):
            for name, code, own_span in imports:
                prefix = source[span[0] : node.start_byte]
                yield Part("import", name, scope, prefix + code, own_span or span)
            continue
        kind, name, inner_body = _classify_node(node, text, language)
        if inner_body:
            header = source[span[0] : inner_body.start_byte]
            words = frozenset(re.findall(r"\w+", header.decode(errors="replace")))
            yield Part("helper", name, scope, header, (span[0], span[0]), words)
            yield from _list_parts(inner_body, f"{scope}/{name}", source, language)
        else:
            yield Part(kind, name, scope, text, span, frozenset(_list_words(nodes)))


def _classify_node(node: Node, text: bytes, language: str) -> tuple[Kind, str, Node | None]:
    """Return a part's kind and name, and its body if that contains other parts."""
    node = node.child_by_field_name("definition") or node
    if node.type in _CONTAINERS:
        return (
            "other",
            _get_text(node.child_by_field_name("name")),
            node.child_by_field_name("body"),
        )
    if node.type == "expression_statement" and language != "python":
        if not (call := _JS_CALL.match(text.decode(errors="replace"))):
            return "other", "", None
        if call[1] in ("it", "test"):
            return "test", call[3], None
        return "other", call[3], next(_find_nodes(node, "statement_block"), None)
    is_assignment = node.type == "assignment" or any(c.type == "assignment" for c in node.children)
    if is_assignment and (variable := re.match(rb"(\w+)\s*[:=]", text)):
        return "helper", variable[1].decode(), None
    if not _DEFINITION_TYPE.match(node.type) and node.type != "macro_definition":
        return "other", "", None
    receiver_type = node.child_by_field_name("receiver") or node.child_by_field_name("type")
    if receiver_type and node.type in ("method_declaration", "impl_item") and language != "java":
        return "helper", _get_text(next(_find_nodes(receiver_type, "type_identifier"), None)), None
    name = _get_text(
        node.child_by_field_name("name")
        or next(_find_nodes(node, "identifier", "type_identifier"), None)
    )
    if re.match(rb"(var|const|type) *\(", text):  # it defines many names
        return "other", "", None
    is_test = {
        "python": name.startswith("test") and b"fixture" not in text.partition(b"def ")[0],
        "go": name != "TestMain" and name.startswith(("Test", "Example", "Fuzz", "Benchmark")),
        "rust": TEST_ATTRIBUTE.search(text.partition(b"fn ")[0].decode(errors="replace")),
        "java": re.search(rb"@[\w.]*Test", text.partition(b"{")[0]),
    }.get(language)
    return (
        "test" if is_test and node.type.startswith(("function", "method")) else "helper",
        name,
        None,
    )


def _list_imports(node: Node, language: str) -> Iterator[tuple[str, bytes, tuple[int, int] | None]]:
    """Yield each name that a statement imports, with code that imports only that name."""
    if not node.type.startswith(("import_", "use_")):
        return
    code = _get_text(node)
    if language == "go":
        for spec in _find_nodes(node, "import_spec"):
            alias = _get_text(spec.child_by_field_name("name"))
            path = re.sub(r"[/.]v\d+$", "", _get_text(spec.child_by_field_name("path"))[1:-1])
            name = "*" if alias in ("_", ".") else f"{alias or re.split('[/-]', path)[-1]}."
            item_node = node if spec.parent == node else spec
            yield name, item_node.text or b"", (item_node.start_byte, item_node.end_byte)
    elif language == "python" and (names := node.children_by_field_name("name")):
        start = re.split(r"\bimport\b", code)[0]
        for item in filter(None, map(_get_text, names)):  # error recovery inserts empty names
            yield item.split()[-1].split(".")[0], f"{start}import {item}".encode(), None
    elif listed := re.fullmatch(r"([^{,]*)\{([\w\s,:$]*)\}([^{]*)", code):
        for item in filter(None, map(str.strip, listed[2].split(","))):
            name = ["*", *re.findall(r"[\w$]+", listed[1] if item == "self" else item)][-1]
            yield name, f"{listed[1]}{{{item}}}{listed[3].rstrip(';')};".encode(), None
    else:
        single = re.fullmatch(r"[^{,]*?(?<![\w$])([\w$]+)(\s+from\s.*|\s*;)", code)
        yield single[1] if single else "*", node.text or b"", None


def _list_words(nodes: list[Node]) -> Iterator[str]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        pending += node.named_children
        if not node.named_child_count and "comment" not in node.type:
            yield (word := _get_text(node))
            if node.type.endswith("identifier") and (after := node.next_sibling):
                yield from [f"{word}."] if after.type == "." else []


def _find_nodes(node: Node, *types: str) -> Iterator[Node]:
    pending = [node]
    while pending:
        if (node := pending.pop()).type in types:
            yield node
        pending += reversed(node.named_children)


def _get_text(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""
