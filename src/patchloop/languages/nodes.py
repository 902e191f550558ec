"""Small operations on tree-sitter nodes."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from patchloop.languages.model import Edit
from patchloop.text import decode_text, encode_text

if TYPE_CHECKING:
    from tree_sitter import Node


def get_text(node: Node | None) -> str:
    return decode_text(node.text or b"") if node else ""


def get_field_text(node: Node, field: str) -> str:
    return get_text(node.child_by_field_name(field))


def get_line(node: Node) -> int:
    return node.start_point.row + 1


def list_children(node: Node | None) -> list[Node]:
    """List the named children, without comments."""
    children = node.named_children if node else []
    return [child for child in children if not child.is_extra or child.is_error]


def walk_nodes(root: Node, is_pruned: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """Yield named nodes in source order, without the subtrees for which `is_pruned` is true."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += [child for child in reversed(list_children(node)) if not is_pruned(child)]


def list_ancestors(node: Node) -> Iterator[Node]:
    while parent := node.parent:
        yield (node := parent)


def insert_text(offset: int, text: str) -> Edit:
    return Edit(offset, offset, encode_text(text))


def replace_node(node: Node, text: str) -> Edit:
    return Edit(node.start_byte, node.end_byte, encode_text(text))


def wrap_node(node: Node, prefix: str, suffix: str) -> list[Edit]:
    return [insert_text(node.start_byte, prefix), insert_text(node.end_byte, suffix)]


def delete_list_item(node: Node) -> Edit:
    """Delete `node` and the comma after it."""
    following = node.next_sibling
    end = following.end_byte if following and following.type == "," else node.end_byte
    return Edit(node.start_byte, end, b"")
