"""Extract the definitions and imports of a source file."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from patchloop.languages.syntax import parse_source
from patchloop.text import decode_text

if TYPE_CHECKING:
    from tree_sitter import Node

type SymbolKind = Literal["function", "type", "value"]


class Definition(NamedTuple):
    name: str
    owner: str  # the enclosing class or function, or a method's receiver
    kind: SymbolKind
    start: int  # 1-based line numbers, inclusive
    end: int

    @property
    def full_name(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name


class Outline(NamedTuple):
    definitions: list[Definition]  # sorted by `start`
    imports: list[str]  # separated by slashes; a relative import starts with a dot


_MAX_DEPTH = 24
# tree-sitter's node types. The grammars use consistent names, so one table covers them all.
_NODE_TYPES_BY_KIND: dict[SymbolKind, str] = {
    "function": """function_definition function_declaration generator_function_declaration
        method_declaration method_definition constructor_declaration function_item
        function_signature_item macro_definition preproc_function_def""",
    "type": """class_definition class_declaration abstract_class_declaration interface_declaration
        enum_declaration record_declaration type_alias_declaration type_spec type_alias
        struct_item enum_item trait_item type_item type_definition
        struct_specifier class_specifier enum_specifier""",
    "value": """assignment assignment_expression variable_declarator pair public_field_definition
        field_definition const_spec var_spec const_item static_item preproc_def""",
}
_KIND_BY_NODE_TYPE = {
    node: kind for kind, node_types in _NODE_TYPES_BY_KIND.items() for node in node_types.split()
}
_CONTAINER_NODE_TYPES = frozenset(
    """ERROR block decorated_definition expression_statement if_statement else_clause try_statement
    type_declaration const_declaration var_declaration var_spec_list import_spec_list
    export_statement lexical_declaration variable_declaration statement_block return_statement
    arrow_function function_expression call_expression arguments parenthesized_expression object
    class class_body internal_module ambient_declaration mod_item declaration_list
    field_declaration enum_body_declarations namespace_definition template_declaration
    linkage_specification preproc_if preproc_ifdef preproc_else import_declaration""".split()  # noqa: SIM905
)
_CLOSURE_NODE_TYPES = ("arrow_function", "function_expression", "generator_function")
_NAME_FIELDS = ("name", "declarator", "left", "key", "property")
_IDENTIFIER = re.compile(r"[^\W\d][\w$]*")


def extract_outline(path: str, source: bytes) -> Outline:
    """Return an empty outline if there is no grammar for `path`."""
    outline = Outline([], [])
    if tree := parse_source(path, source):
        _collect_symbols(tree.root_node, outline, "", 0, first_line=1, is_local=False)
    outline.definitions.sort(key=lambda definition: definition.start)
    return outline


def _collect_symbols(
    parent: Node, outline: Outline, owner: str, depth: int, *, first_line: int, is_local: bool
) -> None:
    if depth > _MAX_DEPTH:
        return
    for node in parent.named_children:
        node_type = node.type
        nested_node, nested_owner, is_nested_local = None, owner, is_local
        if kind := _KIND_BY_NODE_TYPE.get(node_type):
            value = node.child_by_field_name("value") or node.child_by_field_name("right")
            if value and value.type in _CLOSURE_NODE_TYPES:
                kind = "function"
            body = node.child_by_field_name("body")
            *scope, name = _get_declared_names(node) or [""]
            is_type_reference = node_type.endswith("_specifier") and not body
            if name and not is_type_reference and not (is_local and kind == "value"):
                start_node = parent if parent.type == "decorated_definition" else node
                start = start_node.start_point[0] + first_line
                end = node.end_point[0] + first_line - (node.end_point[1] == 0)
                definition_owner = _get_receiver_type(node) or (scope[-1] if scope else owner)
                outline.definitions.append(Definition(name, definition_owner, kind, start, end))
            # Only in JavaScript are definitions inside functions and expressions common.
            if kind == "type" or (body and body.type == "statement_block"):
                nested_node = body
            elif value and value.type in _CONTAINER_NODE_TYPES:
                nested_node = node
            nested_owner, is_nested_local = name or owner, kind != "type"
        elif node_type == "impl_item":
            nested_node, nested_owner = node, _get_type_name(node)
        elif (
            node_type == "macro_invocation" and (text := node.children[-1].text or b"")[:1] == b"{"
        ):
            # The grammar does not parse the items inside a Rust macro such as `cfg_if! { … }`.
            if tree := parse_source(".rs", text[1:-1]):
                line = first_line + node.children[-1].start_point[0]
                _collect_symbols(
                    tree.root_node, outline, owner, depth + 6, first_line=line, is_local=is_local
                )
        else:
            outline.imports.extend(_extract_imports(node))
            if node_type in _CONTAINER_NODE_TYPES:
                nested_node, is_nested_local = node, is_local or node_type in _CLOSURE_NODE_TYPES
        if nested_node:
            _collect_symbols(
                nested_node,
                outline,
                nested_owner,
                depth + 1,
                first_line=first_line,
                is_local=is_nested_local,
            )


def _get_declared_names(node: Node) -> list[str]:
    """Return the parts of the declared name: `a.b = …` and `void a::b()` give `a` and `b`."""
    for field in _NAME_FIELDS:
        if name_node := node.child_by_field_name(field):
            while declarator := name_node.child_by_field_name("declarator"):
                name_node = declarator
            if name_node.type in ("object_pattern", "array_pattern", "pattern_list", "subscript"):
                return []
            head = _get_text(name_node).partition("(")[0]
            return [name for name in _IDENTIFIER.findall(head) if name != "prototype"]
    return []


def _get_receiver_type(node: Node) -> str:
    if (receiver := node.child_by_field_name("receiver")) and receiver.named_children:
        return _get_type_name(receiver.named_children[0])
    return ""


def _get_type_name(node: Node) -> str:
    """Return the name in the `type` field of `node`, without a pointer or type arguments."""
    return next(iter(_find_identifiers(node.child_by_field_name("type"))), "")


def _extract_imports(node: Node) -> Iterator[str]:
    get_field = node.child_by_field_name
    match node.type:
        case "import_statement" | "export_statement" if source := get_field("source"):
            yield _get_text(source).strip("'\"")
        case "import_statement" | "import_from_statement":
            module = _get_text(get_field("module_name"))
            dot_count = len(module) - len(module.lstrip("."))
            start = ["."] * bool(dot_count) + [".."] * (dot_count - 1) + _IDENTIFIER.findall(module)
            names = [
                _get_text(name).partition(" ")[0] for name in node.children_by_field_name("name")
            ]
            for name in names or [""]:
                yield "/".join([*start, *_IDENTIFIER.findall(name)])
        case "call_expression" if _get_text(get_field("function")) in ("require", "import"):
            yield _get_text(get_field("arguments")).strip("('\"`)")
        case "import_spec" | "preproc_include":
            yield _get_text(get_field("path")).strip('"`<>')
        case "import_declaration" if node.named_children[-1:] and b'"' not in (node.text or b""):
            yield "/".join(_find_identifiers(node.named_children[0]))
        case "mod_item" if not get_field("body"):
            yield _get_text(get_field("name"))
        case "use_declaration":
            head, _, group = _get_text(get_field("argument")).partition("{")
            for tail in group.split(","):
                parts = _IDENTIFIER.findall(f"{head} {tail}".partition(" as ")[0])
                yield "/".join(part for part in parts if part not in ("crate", "self", "super"))


def _find_identifiers(node: Node | None) -> list[str]:
    return _IDENTIFIER.findall(_get_text(node))


def _get_text(node: Node | None) -> str:
    return decode_text((node.text or b"")[:2000]) if node else ""
