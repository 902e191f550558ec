"""Decode a file for editing, and encode the result so that unchanged lines keep their bytes."""

import codecs
import io
import re
from difflib import SequenceMatcher

_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # an invalid byte, as `surrogateescape` decodes it
_REPLACEMENT_CHARACTER = "\ufffd"


def decode_for_editing(data: bytes) -> str:
    """Drop the BOM, convert CRLF to LF, and replace each invalid byte with one U+FFFD."""
    text = _decode_losslessly(data).replace("\r\n", "\n")
    return text if text.isascii() else _ESCAPED_BYTE.sub(_REPLACEMENT_CHARACTER, text)


def split_lines(text: str) -> list[str]:
    """Split only at LF, as git does, and keep the line endings."""
    return io.StringIO(text, newline="\n").readlines()


def encode_edited_text(data: bytes, text: str) -> bytes:
    """Invert `decode_for_editing`: `text` is the edited form of the original `data`."""
    raw_lines = split_lines(_decode_losslessly(data))
    old_lines, new_lines = split_lines(decode_for_editing(data)), split_lines(text)
    # SequenceMatcher is quadratic, so it gets only the lines between the common prefix and suffix.
    prefix_length = _count_common_prefix(old_lines, new_lines)
    old_lines, new_lines = old_lines[prefix_length:], new_lines[prefix_length:]
    suffix_length = _count_common_prefix(old_lines[::-1], new_lines[::-1])
    old_lines, new_lines = old_lines[: -suffix_length or None], new_lines[: -suffix_length or None]
    chunks = raw_lines[:prefix_length]
    opcodes = SequenceMatcher(None, old_lines, new_lines).get_opcodes()
    for tag, old_start, old_end, new_start, new_end in opcodes:
        original_lines = raw_lines[prefix_length + old_start : prefix_length + old_end]
        if tag == "equal":
            chunks += original_lines
        else:
            chunk = _restore_invalid_bytes(new_lines[new_start:new_end], original_lines)
            line_ending = _detect_line_ending(original_lines[:1] + chunks[-1:] + raw_lines[:1])
            chunks.append(chunk.replace("\n", line_ending))
    chunks += raw_lines[len(raw_lines) - suffix_length :]
    bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    return bom + "".join(chunks).encode("utf-8", "surrogateescape")


def _decode_losslessly(data: bytes) -> str:
    """Unlike `decode_text`, keep invalid bytes so that they can be written back."""
    return data.decode("utf-8-sig", "surrogateescape")


def _count_common_prefix(left: list[str], right: list[str]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(left), len(right)))


def _detect_line_ending(lines: list[str]) -> str:
    """Return the line ending of the first of `lines` that has one. The default is LF."""
    line = next((line for line in lines if line.endswith("\n")), "")
    return "\r\n" if line.endswith("\r\n") else "\n"


def _restore_invalid_bytes(new_lines: list[str], original_lines: list[str]) -> str:
    """Join `new_lines`, replacing each U+FFFD with the next invalid byte of `original_lines`."""
    invalid_bytes = iter(_ESCAPED_BYTE.findall("".join(original_lines)))
    return re.sub(
        _REPLACEMENT_CHARACTER, lambda match: next(invalid_bytes, match[0]), "".join(new_lines)
    )
