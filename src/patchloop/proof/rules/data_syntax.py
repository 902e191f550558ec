"""A JSON, TOML or YAML file that parses on the base and no longer does."""

import json
import re
import tomllib
from collections import deque
from typing import NamedTuple

from patchloop.proof.evidence import Evidence
from patchloop.proof.findings import Findings
from patchloop.proof.project_checks.syntax import list_parsed_paths
from patchloop.proof.violations import Violation
from patchloop.text import decode_text

# The programs that read these files accept comments and trailing commas.
_JSONC_PATH = re.compile(
    r"(^|/)(\.[\w.-]+/.*|\.[\w.-]+|[^/]*[tj]sconfig[^/]*|(deno|biome|turbo|tslint|typedoc|nx|rush"
    r"|cspell|renovate|devcontainer|api-extractor|language-configuration|appsettings)[\w.]*)\.json$"
)
_JSONC_EXTENSION = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[]}])')
# Valid input that our parsers reject: TOML 1.1, and YAML that is a template.
_TOML_1_1 = re.compile(r"(?m)= *\{[^}\n]*$(?=[^\[]*\}|[^}]*\n *\})|, *\}|\\e|\\x[0-9a-fA-F]{2}")
_TEMPLATE = re.compile(r"(?<!\$)\{\{|\{%|<%")


class _ParseError(NamedTuple):
    line: int
    message: str


def evaluate_evidence(evidence: Evidence) -> Findings:
    change, violations = evidence.patch.change, []
    for path in list_parsed_paths(change):
        old, new = change.old[path], change.new[path]
        if not (old and new and path.endswith((".json", ".toml", ".yaml", ".yml"))):
            continue
        error = _find_parse_error(path, decode_text(new.data))
        if error and not _find_parse_error(path, decode_text(old.data)):
            violations.append(
                Violation(
                    kind="syntax_error",
                    subject=path,
                    file=path,
                    line=error.line,
                    output=error.message,
                )
            )
    return Findings(violations=tuple(violations))


def _find_parse_error(path: str, text: str) -> _ParseError | None:
    try:
        if path.endswith(".json"):
            json.loads(_convert_jsonc(text) if _JSONC_PATH.search(path) else text, parse_int=str)
        elif path.endswith(".toml"):
            tomllib.loads(text)
        elif not _TEMPLATE.search(text):
            return _find_yaml_error(text)
    except json.JSONDecodeError as error:
        return _ParseError(error.lineno, error.msg)
    except tomllib.TOMLDecodeError as error:
        return None if _TOML_1_1.search(text) else _ParseError(error.lineno, error.msg)
    except RecursionError, ValueError:  # a limit of our parser
        pass
    return None


def _convert_jsonc(text: str) -> str:
    text = _JSONC_EXTENSION.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    return _TRAILING_COMMA.sub(lambda match: match[1] or "", text).strip(" ") or "{}"


def _find_yaml_error(text: str) -> _ParseError | None:
    """Parse without constructing values, so that an application's own tags are valid."""
    import yaml

    try:
        deque(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), maxlen=0)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        return _ParseError(line, error.problem or "")
    except yaml.YAMLError as error:
        return _ParseError(0, str(error))
    return None
