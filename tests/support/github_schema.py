"""Validate requests and responses against GitHub's OpenAPI description (`@octokit/openapi`)."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft4Validator

OPENAPI_PATH = Path(__file__).parents[2] / ".tools/github-openapi/api.github.com.json"
PLACEHOLDERS = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": []}


@cache
def _load_openapi():
    return json.loads(OPENAPI_PATH.read_bytes(), object_hook=_rewrite_nullable)


def _rewrite_nullable(node):
    """Rewrite OpenAPI 3.0's `nullable`, which JSON Schema validators ignore."""
    if node.get("nullable") is True:
        del node["nullable"]
        return {"anyOf": [{"type": "null"}, node]}
    return node


def _resolve_reference(node):
    while "$ref" in node:
        *_, section, name = node["$ref"].split("/")
        node = _load_openapi()["components"][section][name]
    return node


def _find_errors(schema, value):
    validator = Draft4Validator({**schema, "components": _load_openapi()["components"]})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]


def _fill_required_fields(schema, value):
    """Return `value` with every missing required field. `...` stands for a placeholder value.

    Raise `LookupError` for a field that is not in `schema`.
    """
    schema = _resolve_reference(schema)
    if alternatives := schema.get("anyOf") or schema.get("oneOf"):
        for alternative in alternatives:
            try:
                completed = _fill_required_fields(alternative, value)
            except LookupError:
                continue
            if not _find_errors(alternative, completed):
                return completed
        raise LookupError(f"no alternative of the schema matches {value}")
    if value is ...:
        if "enum" in schema:
            return schema["enum"][0]
        if schema.get("type") == "null":
            return None
        if schema.get("type") in PLACEHOLDERS:
            return PLACEHOLDERS[schema["type"]]
        value = {}
    if isinstance(value, list):
        return [_fill_required_fields(schema["items"], item) for item in value]
    if isinstance(value, dict) and "properties" in schema:
        fields = dict.fromkeys(schema.get("required", []), ...) | value
        return {
            name: _fill_required_fields(schema["properties"][name], item)
            for name, item in fields.items()
        }
    return value


class OpenApiOperation:
    def __init__(self, method, template):
        self.spec = _load_openapi()["paths"][template][method.lower()]

    def find_request_errors(self, query, body):
        parameters = {
            spec["name"]: spec for spec in map(_resolve_reference, self.spec.get("parameters", []))
        }
        errors = [f"unknown parameter {name}" for name in query if name not in parameters]
        for name in query.keys() & parameters.keys():
            is_integer = parameters[name]["schema"].get("type") == "integer"
            errors += _find_errors(
                parameters[name]["schema"], int(query[name]) if is_integer else query[name]
            )
        if body is not None:
            schema = self.spec["requestBody"]["content"]["application/json"]["schema"]
            fields = schema.get("anyOf", [schema])[-1]["properties"]
            errors += [f"unknown field {name}" for name in body if name not in fields]
            errors += _find_errors(schema, body)
        return errors

    def build_response(self, status, value):
        """Return the complete, validated response body that contains `value`."""
        schema = _resolve_reference(self.spec["responses"][str(status)])
        schema = schema["content"]["application/json"]["schema"]
        if errors := _find_errors(schema, value := _fill_required_fields(schema, value)):
            raise LookupError("; ".join(errors))
        return value


def build_webhook_payload(schema_name, value):
    """Return a complete payload. `schema_name` is, for example, `issues-labeled`."""
    return _fill_required_fields({"$ref": f"#/components/schemas/webhook-{schema_name}"}, value)
