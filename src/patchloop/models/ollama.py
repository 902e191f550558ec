"""Query Ollama's context length, beyond which it silently drops the oldest messages."""

from contextlib import suppress

import httpx2
import msgspec

from patchloop.models import names
from patchloop.settings import Settings

MIN_RECOMMENDED_CONTEXT_TOKENS = 32_000
SMALL_CONTEXT_REMEDY = (
    "Start Ollama with OLLAMA_CONTEXT_LENGTH=64000, or set the context length in its app."
)


class _LoadedModel(msgspec.Struct):
    name: str
    context_length: int = 0


class _RunningModels(msgspec.Struct):
    models: list[_LoadedModel]


async def fetch_context_length(model: str, settings: Settings) -> int | None:
    """Load `model` and return its context length, or None if unreported, as for a cloud model."""
    url = names.get_endpoint("ollama", settings).url.removesuffix("/v1")
    timeout = httpx2.Timeout(settings.llm_timeout, connect=10)
    with suppress(httpx2.HTTPError, msgspec.DecodeError):  # the model request reports the error
        async with httpx2.AsyncClient(base_url=url, timeout=timeout) as client:
            await client.post("/api/generate", json={"model": model})  # no prompt: load only
            response = await client.get("/api/ps")
        running = msgspec.json.decode(response.content, type=_RunningModels)
        for loaded in running.models:
            if loaded.name.lower() in (model.lower(), f"{model.lower()}:latest"):
                return loaded.context_length or None
    return None
