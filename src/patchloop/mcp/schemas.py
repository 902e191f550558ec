"""Rewrite input schemas so that model providers accept them.

The server still validates the arguments against the original schema.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from patchloop.mcp.names import MAX_NAME_LENGTH, sanitize_name

type JsonSchema = dict[str, Any]
type _ObjectFields = tuple[JsonSchema, list[str]]  # `properties` and `required`

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_SUBSCHEMA_KEYWORDS = (
    "items",
    "additionalProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
)
_SUBSCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
_DROPPED_KEYWORDS = ("$schema", "$id", "id", "$ref", "$defs", "definitions", "additionalItems")


@dataclass(frozen=True)
class PortableSchema:
    schema: JsonSchema
    original_names: Mapping[str, str]  # of the renamed parameters, by new name

    def restore_argument_names(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {self.original_names.get(name, name): value for name, value in arguments.items()}


def make_portable_schema(original: JsonSchema) -> PortableSchema:
    """Return valid JSON Schema 2020-12 whose root is a plain object with valid parameter names."""
    rewriter = _SchemaRewriter(original)
    properties, required = rewriter.flatten_object(original)
    new_names = _assign_valid_names(list(dict.fromkeys([*properties, *required])))
    schema: JsonSchema = {
        "type": "object",
        "properties": {
            new_name: rewriter.rewrite_subschema(properties.get(name))
            for name, new_name in new_names.items()
        },
    }
    if required:
        schema["required"] = [new_names[name] for name in required]
    if isinstance(additional := original.get("additionalProperties"), bool):
        schema["additionalProperties"] = additional
    elif isinstance(additional, dict):
        schema["additionalProperties"] = rewriter.rewrite_subschema(additional)
    sentences = [original.get("description"), *rewriter.union_descriptions]
    if description := " ".join(sentence for sentence in sentences if isinstance(sentence, str)):
        schema["description"] = description
    if definitions := rewriter.build_definitions():
        schema["$defs"] = definitions
    return PortableSchema(schema, {new: old for old, new in new_names.items() if new != old})


class _SchemaRewriter:
    def __init__(self, root: JsonSchema) -> None:
        self.union_descriptions: list[str] = []  # the constraints that flattening removed
        self._root = root
        self._fields_by_reference: dict[str, _ObjectFields] = {}
        self._references: list[str] = []

    def flatten_object(self, schema: Any) -> _ObjectFields:
        """Merge `$ref`, `allOf`, `anyOf` and `oneOf` into the fields of one object."""
        if not isinstance(schema, dict):
            return {}, []
        own_properties = schema.get("properties")
        if not isinstance(own_properties, dict):
            own_properties = {}
        parts = [(own_properties, _get_unique_strings(schema.get("required")))]
        if isinstance(reference := schema.get("$ref"), str):
            if reference not in self._fields_by_reference:
                self._fields_by_reference[reference] = {}, []  # terminates a cyclic reference
                target = self._resolve_reference(reference)
                self._fields_by_reference[reference] = self.flatten_object(target)
            parts.append(self._fields_by_reference[reference])
        parts += map(self.flatten_object, _coerce_to_list(schema.get("allOf")))
        for keyword in ("anyOf", "oneOf"):
            if branches := _coerce_to_list(schema.get(keyword)):
                parts.append(self._merge_union(list(map(self.flatten_object, branches))))
        properties: JsonSchema = {}
        for part_properties, _ in parts:
            for name, subschema in part_properties.items():
                properties.setdefault(name, subschema)
        return properties, list(dict.fromkeys(name for _, required in parts for name in required))

    def _merge_union(self, branches: list[_ObjectFields]) -> _ObjectFields:
        """Keep the properties of every branch. Require only those that all branches require."""
        variants_by_name: dict[str, dict[str, Any]] = {}
        for properties, _ in branches:
            for name, subschema in properties.items():
                variants_by_name.setdefault(name, {})[repr(subschema)] = subschema
        merged_properties = {}
        for name, variants in variants_by_name.items():
            subschemas = list(variants.values())
            merged_properties[name] = {"anyOf": subschemas} if subschemas[1:] else subschemas[0]
        required_lists = [required for _, required in branches]
        alternatives = dict.fromkeys(f"({', '.join(required)})" for required in required_lists)
        if len(alternatives) > 1:
            self.union_descriptions.append(
                f"Give one of these sets of parameters: {' or '.join(alternatives)}."
            )
        always_required = [
            name
            for name in required_lists[0]
            if all(name in required for required in required_lists)
        ]
        return merged_properties, always_required

    def rewrite_subschema(self, original: Any) -> JsonSchema:
        if not isinstance(original, dict):
            return {}
        schema = {
            keyword: value
            for keyword, value in original.items()
            if keyword not in _DROPPED_KEYWORDS
            and (value is not None or keyword in ("const", "default"))
        }
        _normalize_keywords(schema)
        for keyword, value in list(schema.items()):
            if keyword == "additionalProperties" and isinstance(value, bool):
                continue
            if keyword in _SUBSCHEMA_KEYWORDS:
                schema[keyword] = self.rewrite_subschema(value)
            elif keyword in _SUBSCHEMA_LIST_KEYWORDS and _coerce_to_list(value):
                schema[keyword] = [self.rewrite_subschema(item) for item in value]
            elif keyword in _SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                schema[keyword] = {key: self.rewrite_subschema(item) for key, item in value.items()}
            elif keyword in _SUBSCHEMA_LIST_KEYWORDS or keyword in _SUBSCHEMA_MAP_KEYWORDS:
                del schema[keyword]
        reference = original.get("$ref")
        if isinstance(reference, str) and self._resolve_reference(reference) is not None:
            if reference not in self._references:
                self._references.append(reference)
            schema["$ref"] = f"#/$defs/{self._get_definition_name(reference)}"
        return schema

    def build_definitions(self) -> JsonSchema:
        """Return `$defs` with the target of every reference."""
        definitions = {}
        for reference in self._references:  # `rewrite_subschema` appends to it during the loop
            name = self._get_definition_name(reference)
            definitions[name] = self.rewrite_subschema(self._resolve_reference(reference))
        return definitions

    def _get_definition_name(self, reference: str) -> str:
        return f"{sanitize_name(reference.rpartition('/')[2])}_{self._references.index(reference)}"

    def _resolve_reference(self, reference: str) -> Any:
        """Return the target of a local JSON Pointer, or None if it has none."""
        document, *tokens = unquote(reference).split("/")
        target: Any = self._root if document == "#" else None
        with suppress(LookupError, TypeError, ValueError):
            for token in tokens:
                key = token.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
        return None


def _normalize_keywords(schema: JsonSchema) -> None:
    """Convert older drafts' keywords, and correct common mistakes, in place."""
    declared_type = schema.pop("type", None)
    declared_types = _coerce_to_list(declared_type) or [declared_type]
    type_names = list(dict.fromkeys(str(name).lower() for name in declared_types))
    if all(name in _JSON_TYPES for name in type_names):
        schema["type"] = type_names if len(type_names) > 1 else type_names[0]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if "array" in type_names:
        schema.setdefault("items", {})
    if "object" in type_names and "properties" not in schema:
        schema["properties"] = {}
        schema.setdefault("additionalProperties", True)
    if required := _get_unique_strings(schema.pop("required", None)):
        schema["required"] = required
    # In draft 4, `exclusiveMinimum` is a boolean that modifies `minimum`.
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _assign_valid_names(names: list[str]) -> dict[str, str]:
    """Map each parameter name to a unique name that providers accept."""
    new_names, used_names = {}, set(names)
    for name in names:
        new_name = name
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name):
            new_name = stem = sanitize_name(name)[: MAX_NAME_LENGTH - 8] or "_"
            suffix = 1
            while new_name in used_names:
                suffix += 1
                new_name = f"{stem}_{suffix}"
        new_names[name] = new_name
        used_names.add(new_name)
    return new_names


def _coerce_to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _get_unique_strings(value: Any) -> list[str]:
    return list(dict.fromkeys(item for item in _coerce_to_list(value) if isinstance(item, str)))
