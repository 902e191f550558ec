import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from patchloop.mcp.schemas import make_portable_schema

STRING, NUMBER = {"type": "string"}, {"type": "number"}


def test_portable_schema_is_unchanged():
    properties = {"id": {**STRING, "default": None}, "items": {"type": "array", "items": NUMBER}}
    schema = {"type": "object", "properties": properties, "required": ["id"]}
    assert make_portable_schema({**schema, "$schema": "draft-07"}).schema == schema


def test_missing_properties_are_filled_in():
    assert make_portable_schema({"type": "object"}).schema == {"type": "object", "properties": {}}


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_root_union_is_flattened_to_one_object(keyword):
    by_id = {"properties": {"kind": {"const": "id"}, "id": NUMBER}, "required": ["kind", "id"]}
    by_name = {
        "properties": {"kind": {"const": "name"}, "name": STRING},
        "required": ["kind", "name"],
    }
    schema = {
        keyword: [by_id, {"$ref": "#/definitions/ByName"}],
        "definitions": {"ByName": by_name},
    }
    assert make_portable_schema(schema).schema == {
        "type": "object",
        "properties": {
            "kind": {"anyOf": [{"const": "id"}, {"const": "name"}]},
            "id": NUMBER,
            "name": STRING,
        },
        "required": ["kind"],
        "description": "Give one of these sets of parameters: (kind, id) or (kind, name).",
    }


def test_references_to_any_subschema_still_resolve():
    tree = {"properties": {"name": STRING, "alias": {"$ref": "#/allOf/0/properties/name"}}}
    schema = {"allOf": [tree, {"properties": {"child": {"$ref": "#"}}}]}
    validator = Draft202012Validator(make_portable_schema(schema).schema)
    assert validator.is_valid({"child": {"child": {"alias": "a"}}})
    assert not validator.is_valid({"child": {"child": {"alias": 1}}})


@pytest.mark.parametrize(
    ("subschema", "expected"),
    [
        (True, {}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"items": [STRING]}, {"prefixItems": [STRING]}),
        ({"type": "String", "required": True, "description": None}, STRING),
        ({"type": "any"}, {}),
        ({"minimum": 0, "exclusiveMinimum": True}, {"exclusiveMinimum": 0}),
        ({"$ref": "other.json#/a"}, {}),
        ({"$ref": "#/$defs/Missing"}, {}),
    ],
)
def test_mistakes_and_older_drafts_are_normalized(subschema, expected):
    portable = make_portable_schema({"properties": {"a": subschema}})
    assert portable.schema["properties"] == {"a": expected}


def test_invalid_parameter_names_are_renamed_and_restored():
    portable = make_portable_schema(
        {"properties": {"$top": NUMBER, "_top": STRING}, "required": ["$top"]}
    )
    assert portable.schema["properties"] == {"_top_2": NUMBER, "_top": STRING}
    assert portable.schema["required"] == ["_top_2"]
    assert portable.restore_argument_names({"_top_2": 1, "_top": "a"}) == {"$top": 1, "_top": "a"}


PROPERTY_NAMES = st.sampled_from(["a", "b", "$a", "_a", "", "type", "x" * 70])


def build_schema_strategy(subschemas):
    keywords = {
        "type": st.sampled_from(["object", "array", "any", ["string", "null"], None]),
        "properties": st.dictionaries(PROPERTY_NAMES, subschemas, max_size=3),
        "required": st.lists(PROPERTY_NAMES, max_size=3) | st.booleans(),
        "items": subschemas | st.lists(subschemas, max_size=2),
        "$ref": st.sampled_from(["#", "#/properties/a", "#/anyOf/0", "#/type", "elsewhere"]),
        "anyOf": st.lists(subschemas, max_size=2),
        "allOf": st.lists(subschemas, max_size=2),
    }
    return st.fixed_dictionaries({}, optional=keywords)


@pytest.mark.slow
@given(build_schema_strategy(st.recursive(st.booleans(), build_schema_strategy, max_leaves=5)))
def test_any_schema_becomes_a_valid_plain_object(schema):
    original = copy.deepcopy(schema)
    portable = make_portable_schema(schema).schema
    assert schema == original
    Draft202012Validator.check_schema(portable)
    assert set(portable) <= {"type", "properties", "required", "description", "$defs"}
    assert set(portable.get("required", ())) <= set(portable["properties"])
    assert all(re.fullmatch(r"[\w.-]{1,64}", name) for name in portable["properties"])
    references = re.findall(r'"#/\$defs/(\w+)"', json.dumps(portable))
    assert set(references) == set(portable.get("$defs", ()))
