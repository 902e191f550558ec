"""Stored sessions: `ID.json` holds the header, and `ID.jsonl` holds one message per line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from patchloop.agent.backend import SessionInfo
from patchloop.errors import PatchloopError
from patchloop.workspace.atomic import write_atomically
from patchloop.workspace.locks import try_lock

FORMAT_VERSION = 1


@dataclass
class SessionHeader:
    """The content of `ID.json`, under these field names."""

    info: SessionInfo
    system: str | None = None  # the user's system prompt
    format: int = FORMAT_VERSION


@dataclass(frozen=True)
class SessionStore:
    directory: Path

    def save_header(self, header: SessionHeader) -> None:
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        content = msgspec.json.encode(header, enc_hook=str)
        write_atomically(self._get_path(header.info.id, "json"), content)

    def load_header(self, session_id: str) -> SessionHeader:
        path = self._get_path(session_id, "json")
        try:
            fields = msgspec.json.decode(path.read_bytes(), type=dict)
            if fields.get("format") != FORMAT_VERSION:
                raise PatchloopError(f"{path} is from a later patchloop. Upgrade to open it.")
            return msgspec.convert(fields, SessionHeader, dec_hook=lambda _, text: Path(text))
        except FileNotFoundError:
            raise _build_not_found_error(session_id) from None
        except msgspec.DecodeError as error:
            raise PatchloopError(f"{path} is corrupt ({error}). Delete that session.") from error

    def list_sessions(self) -> list[SessionInfo]:
        sessions = []
        for path in self.directory.glob("*.json"):
            with suppress(PatchloopError):  # one corrupt file must not hide the other sessions
                sessions.append(self.load_header(path.stem).info)
        return sorted(sessions, key=lambda info: info.updated, reverse=True)

    def delete_session(self, session_id: str) -> None:
        if not self._get_path(session_id, "json").exists():
            raise _build_not_found_error(session_id)
        for extension in ("json", "jsonl", "lock"):
            self._get_path(session_id, extension).unlink(missing_ok=True)

    def read_complete_lines(self, session_id: str, offset: int = 0) -> bytes:
        """Read the message log from `offset`, omitting a partial last line left by a crash."""
        with suppress(FileNotFoundError), self._get_path(session_id, "jsonl").open("rb") as file:
            file.seek(offset)
            data = file.read()
            return data[: data.rfind(b"\n") + 1]
        return b""

    @contextmanager
    def open_writer(self, session_id: str) -> Iterator[BinaryIO]:
        """Open the message log for appending, under a lock that excludes all other turns."""
        with try_lock(self._get_path(session_id, "lock")) as is_locked:
            if not is_locked:
                raise PatchloopError(
                    f"Session {session_id} is in a turn elsewhere. Wait for that turn to end."
                )
            with self._get_path(session_id, "jsonl").open("ab", buffering=0) as file:
                yield file

    def _get_path(self, session_id: str, extension: str) -> Path:
        if not re.fullmatch(r"[\w-]{1,100}", session_id):
            raise _build_not_found_error(session_id)
        return self.directory / f"{session_id}.{extension}"


def _build_not_found_error(session_id: str) -> PatchloopError:
    return PatchloopError(f"There is no session `{session_id}`. See `agent.sessions()`.")
