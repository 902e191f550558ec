"""Screenshots and pasted images. They are stored as files, so that an agent can open them."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from patchloop.annotations.schema import Picture, Refused

MAX_PICTURE_BYTES = 10 * 2**20
_FILE_SIGNATURES = {"png": rb"\x89PNG\r\n", "jpeg": rb"\xff\xd8\xff", "webp": rb"(?s)RIFF....WEBP"}


def save_picture(store_directory: Path, data: bytes, label: str = "") -> Picture:
    filename = f"{hashlib.sha256(data).hexdigest()[:32]}.{_detect_format(data)}"
    directory = store_directory / "pictures"
    directory.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(directory / filename)
    return Picture(f"/pictures/{filename}", label)


def read_picture(store_directory: Path, filename: str) -> bytes:
    path = store_directory / "pictures" / filename
    if not re.fullmatch(r"[0-9a-f]{32}\.[a-z]{3,4}", filename) or not path.is_file():
        raise Refused(404, f"The picture {filename[:80]!r} does not exist.")
    return path.read_bytes()


def _detect_format(data: bytes) -> str:
    for format_name, signature in _FILE_SIGNATURES.items():
        if re.match(signature, data):
            return format_name
    raise Refused(415, "The request body is not a PNG, JPEG or WebP image.")
