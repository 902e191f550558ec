"""Decide which untracked files are build output or secrets, and so are excluded from a patch."""

import re
from pathlib import Path

from patchloop.languages.kinds import classify_file

MAX_NEW_FILE_BYTES = 5_000_000

CACHE_DIRECTORIES = (
    *("__pycache__", "node_modules", "*.egg-info", "htmlcov"),
    *(".venv", ".tox", ".nox", ".hypothesis", ".mypy_cache", ".pytest_cache", ".ruff_cache"),
)
_BUILD_OUTPUT_PATH = re.compile(
    r"\.(log|out|prof|orig|rej|bak|swp|tmp)$|(^|/)(\.coverage[^/r]*|coverage\.\w{3,4}|junit\.xml)$"
    r"|^(build/lib[^/]*|target/(debug|release|classes|surefire-reports))/|^target/[.A-Z]"
)
_SECRET_PATH = re.compile(
    r"(^|/)(\.env(\.(?!example|sample|template)[^/]+)?|\.envrc|\.netrc|\.npmrc|\.pypirc"
    r"|id_(rsa|ecdsa|ed25519)|(credentials|secrets?)(\.(json|ya?ml|toml))?)$|\.(pem|key|p12|pfx)$",
    re.IGNORECASE,
)
_EXECUTABLE_MAGIC_NUMBERS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # ELF, Mach-O


def is_secret_path(path: str) -> bool:
    return bool(_SECRET_PATH.search(path))


def should_ignore_file(root: Path, path: str) -> bool:
    """Return whether the untracked file `root / path` must be excluded from a patch."""
    file = root / path
    if file.is_symlink():
        return False
    if not file.is_file() or file.stat().st_size > MAX_NEW_FILE_BYTES:
        return True
    with file.open("rb") as stream:
        header = stream.read(8000)
    if classify_file(path) in ("test", "image"):
        return header.startswith(_EXECUTABLE_MAGIC_NUMBERS)
    return b"\0" in header or is_secret_path(path) or bool(_BUILD_OUTPUT_PATH.search(path))
