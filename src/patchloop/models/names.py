"""Resolve a `provider/model` name to an endpoint, and choose the default model of a tier."""

import re
from typing import Literal, NamedTuple

from patchloop.errors import PatchloopError
from patchloop.settings import Settings

type Tier = Literal["fast", "strong"]

PROVIDERS = ("openai", "anthropic", "ollama")
OPENAI_URL = "https://api.openai.com/v1"

_PLACEHOLDER_API_KEY = "none"  # without one, an SDK sends a key from the environment
_DEFAULT_MODELS = {
    "anthropic": {"fast": "claude-haiku-5-5", "strong": "claude-sonnet-5-5"},
    "openai": {"fast": "gpt-5.4-mini", "strong": "gpt-5.4"},
}


class ProviderEndpoint(NamedTuple):
    api: Literal["messages", "responses", "chat"]
    url: str
    api_key: str

    @property
    def display_url(self) -> str:
        """The URL without its user name and password."""
        return re.sub(r"//[^/]*@", "//", self.url)


def get_endpoint(provider: str, settings: Settings) -> ProviderEndpoint:
    """Return the endpoint of `provider`, which must be one of `PROVIDERS`."""
    if provider == "anthropic":
        url = _ensure_v1_suffix(settings.anthropic_base_url or "https://api.anthropic.com")
        return ProviderEndpoint("messages", url, settings.anthropic_api_key or _PLACEHOLDER_API_KEY)
    if provider == "ollama":
        return ProviderEndpoint(
            "chat", _ensure_v1_suffix(settings.ollama_base_url), _PLACEHOLDER_API_KEY
        )
    # OpenAI's reasoning models support tools only through its Responses API.
    url = (settings.openai_base_url or OPENAI_URL).rstrip("/")
    api_key = settings.openai_api_key or _PLACEHOLDER_API_KEY
    return ProviderEndpoint("responses" if url == OPENAI_URL else "chat", url, api_key)


def get_configured_model(settings: Settings, tier: Tier) -> str | None:
    """Return the model that the settings specify for `tier`, or None."""
    fast, strong = settings.model_fast, settings.model_strong
    tier_model, other_tier_model = (fast, strong) if tier == "fast" else (strong, fast)
    return (
        tier_model
        or settings.model
        or (None if _find_provider_with_key(settings) else other_tier_model)
    )


def choose_model(settings: Settings, tier: Tier) -> str:
    if name := get_configured_model(settings, tier):
        return name
    if provider := _find_provider_with_key(settings):
        return f"{provider}/{_DEFAULT_MODELS[provider][tier]}"
    raise PatchloopError(
        "No model is set up. Set ANTHROPIC_API_KEY or OPENAI_API_KEY, "
        "or PATCHLOOP_MODEL=ollama/NAME for a local one."
    )


def split_model_name(name: str) -> tuple[str, str]:
    provider, _, model = name.strip().partition("/")
    return provider.lower(), model


def validate_model(name: str, settings: Settings) -> None:
    """Raise unless the built-in client can call `name`."""
    provider, model = split_model_name(name)
    if not model or provider not in PROVIDERS:
        raise PatchloopError(
            f"Unknown model `{name}`. Write openai/NAME, anthropic/NAME or ollama/NAME; "
            "for any other server, openai/NAME with OPENAI_BASE_URL."
        )
    if provider == "anthropic" and not settings.anthropic_api_key:
        raise PatchloopError(f"{name} needs a key. Set ANTHROPIC_API_KEY.")
    if provider == "openai" and not (settings.openai_api_key or settings.openai_base_url):
        raise PatchloopError(f"{name} needs a key. Set OPENAI_API_KEY.")


def _ensure_v1_suffix(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1") + "/v1"


def _find_provider_with_key(settings: Settings) -> str | None:
    if settings.anthropic_api_key:
        return "anthropic"
    return "openai" if settings.openai_api_key else None
