"""What the base's own coverage settings exclude. Such code needs no test."""

import configparser
import json
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import yaml

from patchloop.languages.model import Function, ParsedFile
from patchloop.proof.patch.file_roles import matches_path
from patchloop.text import decode_text

_PRAGMA = r"(?i:pragma[:\s]*no\s*cover)|(istanbul|c8|v8|node:coverage) ignore|coverage\(off\)"
_INVALID_SETTINGS = (
    ValueError,
    TypeError,
    AttributeError,
    RecursionError,
    configparser.Error,
    yaml.YAMLError,
)


@dataclass
class CoverageSettings:
    path_globs: list[str] = field(default_factory=list)
    line_patterns: list[str] = field(default_factory=list)

    def excludes_path(self, path: str) -> bool:
        globs = (glob.removeprefix("./").replace("**/", "*") for glob in self.path_globs)
        return any(matches_path(path, glob) or fnmatchcase(f"/{path}", glob) for glob in globs)

    def excludes_function(self, file: ParsedFile, function: Function, *, is_on_base: bool) -> bool:
        """A pragma counts only on the base, so that a patch cannot exempt its own code."""
        start = file.source.rfind(
            b"\n", 0, max(file.source.rfind(b"\n", 0, function.node.start_byte), 0)
        )
        header = decode_text(file.source[start + 1 : function.body.start_byte + 1])
        if not is_on_base:
            header = re.sub(
                r"(?m)(#|//|/\*).*", "", decode_text(function.node.text or b"").partition("\n")[0]
            )
        for pattern in (_PRAGMA, *self.line_patterns):
            with suppress(re.error):
                if re.search(pattern, header, re.MULTILINE):
                    return True
        return False


def read_coverage_settings(base: Mapping[str, bytes]) -> CoverageSettings:
    settings = CoverageSettings()
    for name in (".coveragerc", "setup.cfg", "tox.ini", "pyproject.toml"):
        with suppress(*_INVALID_SETTINGS):
            for section in _parse_coverage_py(name, decode_text(base.get(name, b""))):
                settings.path_globs += _split_lines(section.get("omit"), ",")
                for key in ("exclude_lines", "exclude_also"):
                    settings.line_patterns += _split_lines(section.get(key), "\n")
    for name in ("codecov.yml", ".codecov.yml", ".github/codecov.yml"):
        with suppress(*_INVALID_SETTINGS):
            settings.path_globs += map(str, yaml.safe_load(base.get(name, b"{}")).get("ignore", []))
    for name, keys in (("package.json", ("nyc", "c8")), (".nycrc", ()), (".c8rc.json", ())):
        with suppress(*_INVALID_SETTINGS):
            document = json.loads(base.get(name, b"{}"))
            for section in [document.get(key, {}) for key in keys] or [document]:
                settings.path_globs += _split_lines(section.get("exclude"), ",")
    return settings


def _parse_coverage_py(name: str, text: str) -> list[Mapping[str, Any]]:
    if name.endswith(".toml"):
        table = tomllib.loads(text).get("tool", {}).get("coverage", {})
        return [table.get("run", {}), table.get("report", {})]
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text)
    prefix = "" if name == ".coveragerc" else "coverage:"
    return [parser[key] for key in (f"{prefix}run", f"{prefix}report") if key in parser]


def _split_lines(value: object, separator: str) -> list[str]:
    items = value if isinstance(value, list) else re.split(f"[\n{separator}]", str(value or ""))
    return [text for item in items if (text := str(item).strip())]
