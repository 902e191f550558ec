"""Bundle the toolbar's JavaScript and CSS.

The JavaScript files are concatenated into one function and share its scope, so that a page
needs one classic `<script>` tag and the package needs no build step.
"""

import gzip
import json
from functools import cache
from pathlib import Path

# In initialization order: a file's top-level statements may use only the files before it.
_TOOLBAR_FILES = (
    "dom.js",
    "storage.js",
    "inspect.js",
    "sync.js",
    "picker.js",
    "forms.js",
    "cards.js",
    "pins.js",
    "layout.js",
    "main.js",
)
_PAGE_FUNCTION_FILES = ("inspect.js", "capture.js")


@cache
def build_toolbar_script() -> bytes:
    lines = [
        "(() => {",
        '"use strict";',
        "if (window.patchloopToolbar) return;",
        "window.patchloopToolbar = true;",
        f"const TOOLBAR_CSS = {json.dumps(_read_asset('style.css'))};",
        *map(_read_asset, _TOOLBAR_FILES),
        "})();\n",
    ]
    return "\n".join(lines).encode()


@cache
def build_gzipped_toolbar_script() -> bytes:
    return gzip.compress(build_toolbar_script(), mtime=0)


def build_page_function(function_name: str) -> str:
    """Return a one-argument function of `capture.js` as source for Playwright's `evaluate`."""
    definitions = "\n".join(map(_read_asset, _PAGE_FUNCTION_FILES))
    return f"(argument) => {{\n{definitions}\nreturn {function_name}(argument);\n}}"


def _read_asset(filename: str) -> str:
    return Path(__file__).with_name(filename).read_text(encoding="utf-8")
