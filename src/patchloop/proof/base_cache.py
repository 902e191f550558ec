"""The outcomes of a whole run of the base, kept for later proofs against the same commit."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from patchloop.proof.evidence import RunRequest
from patchloop.proof.observations import EVERY_GROUP, Outcome, Report, Selection, Test
from patchloop.proof.patch.change import BASE
from patchloop.proof.toolchains.suite import Suite
from patchloop.workspace.atomic import write_atomically

_StoredReport = tuple[list[tuple[Test, Outcome]], dict[str, str]]  # outcomes and unbuilt groups


class BaseCache:
    def __init__(
        self, directory: Path, scopes: Mapping[Suite, Selection], *, network: bool
    ) -> None:
        self._paths: dict[RunRequest, Path] = {}
        for suite, scope in scopes.items():
            request = RunRequest(suite, BASE, suite.narrowed(scope))
            key = repr((suite, network, request.selection.all_groups)).encode()
            self._paths[request] = directory / f"{hashlib.sha256(key).hexdigest()[:16]}.json"
        self._taken: set[RunRequest] = set()

    def has_report(self, suite: Suite) -> bool:
        return any(
            request.suite == suite and path.exists() for request, path in self._paths.items()
        )

    def take_report(self, request: RunRequest) -> Report | None:
        """Return a report only once, because a repeated request asks for a real repetition."""
        if request not in self._paths or request in self._taken:
            return None
        self._taken.add(request)
        try:
            outcomes, unbuilt = msgspec.json.decode(
                self._paths[request].read_bytes(), type=_StoredReport
            )
        except OSError, msgspec.DecodeError:
            return None
        return Report(dict(outcomes), unbuilt)

    def save_report(self, request: RunRequest, report: Report) -> None:
        is_complete = not (EVERY_GROUP in report.unbuilt or report.error or report.timed_out)
        if is_complete and request in self._paths:
            outcomes = [
                (test, outcome._replace(output="")) for test, outcome in report.outcomes.items()
            ]
            with suppress(UnicodeError):  # a name that JSON cannot hold
                stored = msgspec.json.encode((outcomes, dict.fromkeys(report.unbuilt, "")))
                write_atomically(self._paths[request], stored)
