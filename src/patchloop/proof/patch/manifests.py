"""Tell a change of dependencies from a change to what a manifest installs or exports."""

import json
import re
import tomllib
from typing import Any

from patchloop.proof.patch.change import File
from patchloop.text import decode_text

_PRODUCT_KEYS = {
    "package.json": """main module exports imports bin type browser files sideEffects
        scripts.preinstall scripts.install scripts.postinstall scripts.prepare scripts.build""",
    "pyproject.toml": """project.scripts project.gui-scripts project.entry-points tool.setuptools
        tool.poetry.scripts tool.poetry.plugins tool.poetry.packages tool.hatch.build""",
    "Cargo.toml": "features lib bin package.build profile.release",
}
# A string that is a requirement, a version or a classifier, with the comma after it.
_METADATA = re.compile(r"""(["'])([\w.\[\], -]+([<>=!~;][^"':]*)?|.* :: .*)\1,?|#.*|\s""")


def changes_product(path: str, old: File | None, new: File | None) -> bool:
    name = path.rpartition("/")[2]
    return _extract_product_settings(name, old) != _extract_product_settings(name, new)


def _extract_product_settings(name: str, file: File | None) -> object:
    text = decode_text(file.data) if file else ""
    if name == "setup.py":
        return _METADATA.sub("", text)
    if name not in _PRODUCT_KEYS:
        return None
    try:
        document = json.loads(text or "{}") if name.endswith(".json") else tomllib.loads(text)
    except ValueError, RecursionError:
        return text
    return [_get_nested_value(document, key) for key in _PRODUCT_KEYS[name].split()]


def _get_nested_value(document: Any, dotted_key: str) -> object:
    for key in dotted_key.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document
