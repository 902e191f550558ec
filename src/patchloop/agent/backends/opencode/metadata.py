"""What patchloop stores with a session on the server, so that any process can resume it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import msgspec

from patchloop.agent.backends.opencode.models import from_server_model_name
from patchloop.agent.backends.opencode.schemas import JsonObject, ServerSession
from patchloop.agent.proxy.metering import ensure_price
from patchloop.errors import PatchloopError
from patchloop.events import Usage
from patchloop.settings import Settings

FORMAT_VERSION = 1
_METADATA_KEY = "patchloop"


@dataclass(frozen=True, kw_only=True)
class SessionMetadata:
    """The field names are the stored JSON keys."""

    system: str | None = None
    model: str | None = None
    agent: str | None = None
    budget_usd: float | None = None
    read_only: bool = False
    usage: Usage = field(default_factory=Usage)
    format: int = FORMAT_VERSION

    @classmethod
    def from_session(cls, session: ServerSession) -> Self:
        if (stored_fields := session.metadata.get(_METADATA_KEY)) is None:
            return cls(model=session.model, agent=session.agent_name)  # Another client created it.
        try:
            metadata = msgspec.convert(stored_fields, cls)
        except msgspec.ValidationError:
            metadata = None
        if metadata is None or metadata.format != FORMAT_VERSION:
            raise PatchloopError(
                f"Session {session.id} was stored by a later patchloop version. Upgrade to open it."
            )
        return metadata

    def merge_into(self, server_metadata: JsonObject) -> JsonObject:
        """Return `server_metadata` with this added. The keys of other clients are kept."""
        return {**server_metadata, _METADATA_KEY: msgspec.to_builtins(self)}


def compute_total_usage(
    session: ServerSession, descendants: Sequence[ServerSession], settings: Settings
) -> Usage:
    """Add to the stored usage what only the server has counted: a crashed or foreign turn."""
    metadata = SessionMetadata.from_session(session)
    stored = metadata.usage
    reported = sum((descendant.usage for descendant in descendants), session.usage)
    if reported.tokens <= stored.tokens:
        return stored
    unrecorded = Usage(
        input_tokens=max(reported.input_tokens - stored.input_tokens, 0),
        output_tokens=max(reported.output_tokens - stored.output_tokens, 0),
        cache_read_tokens=max(reported.cache_read_tokens - stored.cache_read_tokens, 0),
        cache_write_tokens=max(reported.cache_write_tokens - stored.cache_write_tokens, 0),
        priced_usd=max(reported.priced_usd - stored.priced_usd, 0),
    )
    model = from_server_model_name(session.model, metadata.model)
    return stored + ensure_price(unrecorded, model, settings)
