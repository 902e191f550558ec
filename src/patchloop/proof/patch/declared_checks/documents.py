"""Parse configuration files. A malformed file is scanned line by line instead."""

import json
import re
import tomllib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from patchloop.languages.nodes import get_field_text, get_text, list_ancestors, walk_nodes
from patchloop.languages.syntax import detect_language, parse_source
from patchloop.text import decode_text, encode_text

_MAX_ENTRIES = 20_000  # YAML aliases can expand exponentially
_PARSE_ERRORS = (ValueError, RecursionError, yaml.YAMLError, ElementTree.ParseError)
_JSON_EXTENSIONS = re.compile(r'("(?:\\.|[^"\\])*")|//.*|/\*(?s:.*?)\*/')
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[}\]])')
_ASSIGNMENT = re.compile(r"""(\s*)["']?([\w.:/*@-]+?)["']?\s*(?:=|:(?![\w:]))\s*(.*)""")
_NO_CODE = re.compile(r"\s*(#|//|(- )?name:|\.PHONY)")
_GRADLE_TOKEN = re.compile(r"([^{}\n;]*)([{}\n;])")


class Entry(NamedTuple):
    """One scalar of a document. The items of a list share their `keys`."""

    keys: tuple[str, ...]
    value: str


class Location(NamedTuple):
    """A line, identified by fragments of text that occur in this order, the last one on it."""

    path: str
    fragments: tuple[str, ...]

    def find_line(self, text: str) -> tuple[int, str]:
        """Return the number and the content of the line."""
        lines, index = text.split("\n"), 0
        for fragment in filter(None, self.fragments):
            pattern = re.compile(rf"(?<!\w){re.escape(fragment)}(?!\w)")
            matches = (
                number
                for number in range(index, len(lines))
                if pattern.search(lines[number]) and not _NO_CODE.match(lines[number])
            )
            index = next(matches, index)
        return index + 1, lines[index].strip()


def normalize_text(data: bytes) -> str:
    return decode_text(data).replace("\r\n", "\n")


def parse_document(path: str, text: str) -> dict[str, Any] | None:
    """Parse YAML, TOML or JSON with comments. Return `None` if it is malformed."""
    try:
        if path.endswith((".yml", ".yaml")):
            # Every scalar stays a string, so that the key `on` is not read as true.
            document = yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        elif path.endswith(".toml"):
            document = tomllib.loads(text)
        else:
            document = json.loads(_TRAILING_COMMA.sub(r"\1", _JSON_EXTENSIONS.sub(r"\1", text)))
    except _PARSE_ERRORS:
        return None
    return as_mapping(document)


def as_mapping(value: object) -> dict[str, Any]:
    """Apply YAML merge keys. Any value other than a mapping is an empty one."""
    if not isinstance(value, dict):
        return {}
    merged = [parent for parent in as_list(value.get("<<")) if isinstance(parent, dict)]
    return {k: v for each in (*merged, value) for k, v in each.items() if k != "<<"}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else _format_scalar(value)


def _format_scalar(value: object) -> str:
    return str(value) if isinstance(value, str | int | float) else ""


def list_entries(path: str, text: str) -> list[Entry]:
    if detect_language(path):
        return list(_list_object_properties(path, text))
    if ".gradle" in path:
        return list(_list_gradle_properties(text))
    if path.endswith(".xml"):
        try:
            return list(_flatten_element(ElementTree.fromstring(text.strip()), ()))
        except _PARSE_ERRORS:
            return [Entry((k,), v) for k, v in re.findall(r"<([\w.]+)>([^<]+)</", text)]
    is_structured = path.endswith((".yml", ".yaml", ".toml")) or text.lstrip().startswith(
        ("{", "/")
    )
    document = parse_document(path, text) if is_structured else None
    return list(scan_entries(text)) if document is None else flatten_value(document)


def flatten_value(root: object) -> list[Entry]:
    def walk_value(value: object, keys: tuple[str, ...]) -> Iterator[Entry]:
        if isinstance(value, dict):
            for key, child in as_mapping(value).items():
                yield from walk_value(child, (*keys, key))
        elif isinstance(value, list):
            for child in value:
                # A list item has no key, so its name identifies it.
                item = as_mapping(child)
                names = [as_text(name) for name in as_list(item.get("module", item.get("name")))]
                yield from walk_value(child, (*keys, ",".join(names)) if names else keys)
        else:
            yield Entry(keys, as_text(value))

    return list(islice(walk_value(root, ()), _MAX_ENTRIES))


def scan_entries(text: str) -> Iterator[Entry]:
    """Read INI sections and assignments. Each continuation line is an entry."""
    section: tuple[str, ...] = ()
    key, indent = "", 0
    for line in re.sub(r"\\\n\s*", " ", text).split("\n"):
        if not (content := line.strip()) or content.startswith(("#", ";")):
            continue
        if header := re.match(r"\[+([^\]]+)\]", line):
            section, key = (header[1],), ""
        elif key and len(line) - len(line.lstrip()) > indent:
            yield Entry((*section, key), _strip_quotes(content))
        elif assignment := _ASSIGNMENT.match(line):
            opens_block = assignment[3].startswith("{") and assignment[3].count("}") == 0
            key, indent = "" if opens_block else assignment[2], len(assignment[1])
            yield Entry((*section, assignment[2]), _strip_quotes(assignment[3]))
        else:
            yield Entry(section, content)


def _strip_quotes(value: str) -> str:
    quoted = re.fullmatch(r"""\[?(["'])(.*)\1\]?,?""", value)
    return quoted[2] if quoted else re.sub(r"\s+#.*|,$", "", value)


def _flatten_element(element: ElementTree.Element, keys: tuple[str, ...]) -> Iterator[Entry]:
    names = [element.findtext(f"{{*}}{tag}") for tag in ("artifactId", "id", "counter")]
    keys = (*keys, element.tag.rpartition("}")[2], *filter(None, names if keys else ()))
    if not len(element):
        yield Entry(keys, (element.text or "").strip())
    for child in element:
        yield from _flatten_element(child, keys)


def _list_object_properties(path: str, text: str) -> Iterator[Entry]:
    tree = parse_source(path, encode_text(text))
    for node in walk_nodes(tree.root_node) if tree else ():
        value = node.child_by_field_name("value") if node.type == "pair" else None
        if value and value.type != "object":
            pairs = [each for each in (node, *list_ancestors(node)) if each.type == "pair"]
            keys = tuple(get_field_text(pair, "key").strip("\"'") for pair in reversed(pairs))
            items = value.named_children if value.type == "array" else [value]
            yield from (Entry(keys, get_text(item).strip("\"'`")) for item in items)


def _list_gradle_properties(text: str) -> Iterator[Entry]:
    blocks: list[str] = []
    for statement, delimiter in _GRADLE_TOKEN.findall(re.sub(r"(?m)(^|\s)//.*", "", text) + "\n"):
        if delimiter == "{":
            blocks.append(statement.strip())
        elif assignment := re.match(r"\s*([^=]+?)\s*(?:=|\.set\()\s*(.*)", statement):
            yield Entry((*blocks, assignment[1]), assignment[2].strip("\"') "))
        elif words := statement.split(maxsplit=1):
            yield Entry((*blocks, *words[:-1]), words[-1].strip())
        if delimiter == "}":
            del blocks[-1:]
