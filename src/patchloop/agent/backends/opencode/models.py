"""Selects models, and names those that a started server reaches through the model proxy."""

from collections.abc import Collection

from patchloop.agent.backends.opencode.options import OpenCodeOptions
from patchloop.agent.backends.opencode.schemas import JsonObject
from patchloop.agent.proxy.model_proxy import build_provider_url
from patchloop.errors import PatchloopError
from patchloop.models import names
from patchloop.settings import Settings

# 1.x calls only models that were configured at its start. Any other model goes by this name,
# which the model proxy replaces. Stored sessions contain both this name and the prefix.
PLACEHOLDER_MODEL = "other"
_PROVIDER_PREFIX = "patchloop-"  # OpenCode special-cases these providers under their own names.
_SDK_PACKAGES = {"messages": "anthropic", "responses": "openai", "chat": "openai-compatible"}


class ModelSelector:
    def __init__(self, options: OpenCodeOptions, settings: Settings) -> None:
        self.proxied_models: set[str] = set()  # validated so far; a new server is told of these
        self._options = options
        self._settings = settings

    def get_default_model(self, tier: names.Tier) -> str | None:
        """None means that the attached server, which has its own providers, chooses."""
        if model := self._settings.opencode_model or self._options.config.model:
            return model
        return names.choose_model(self._settings, tier) if self._options.starts_server else None

    def is_proxied(self, model: str | None) -> bool:
        """Return whether the server reaches `model` through the model proxy."""
        provider, _ = names.split_model_name(model or "")
        return (
            self._options.starts_server
            and provider in names.PROVIDERS
            and provider not in self._options.config.provider_names
        )

    def validate_model(self, model: str | None, tier: names.Tier) -> None:
        """Raise if `model` cannot be called. Otherwise add it to `proxied_models` if it is one."""
        if (model := model or self.get_default_model(tier)) is None:
            return
        if not names.split_model_name(model)[1]:
            raise PatchloopError(f"`{model}` names no provider. Use the form provider/model.")
        if self.is_proxied(model):
            names.validate_model(model, self._settings)
            self.proxied_models.add(model)


def build_provider_configs(
    models: Collection[str], settings: Settings, endpoint_url: str, token: str
) -> JsonObject:
    """Return the `provider` entries that point a started server at the model proxy."""
    model_config = {
        "tool_call": True,
        "modalities": {"input": ["text", "image", "pdf"], "output": ["text"]},
        "limit": {
            "context": settings.context_tokens + settings.max_output_tokens,
            "output": settings.max_output_tokens,
        },
    }
    split_names = [names.split_model_name(model) for model in models]
    configs = {}
    for provider in names.PROVIDERS:
        model_names = [name for model_provider, name in split_names if model_provider == provider]
        configs[_PROVIDER_PREFIX + provider] = {
            "npm": f"@ai-sdk/{_SDK_PACKAGES[names.get_endpoint(provider, settings).api]}",
            "options": {"baseURL": build_provider_url(endpoint_url, provider), "apiKey": token},
            "models": dict.fromkeys([PLACEHOLDER_MODEL, *model_names], model_config),
        }
    return configs


def to_server_model_name(model: str, configured_models: Collection[str]) -> str:
    """Return the name of `model` on a server that was started with `configured_models`."""
    provider, name = names.split_model_name(model)
    server_name = name if model in configured_models else PLACEHOLDER_MODEL
    return f"{_PROVIDER_PREFIX}{provider}/{server_name}"


def from_server_model_name(server_model: str | None, requested_model: str | None) -> str | None:
    """Invert `to_server_model_name`. The placeholder and None stand for `requested_model`."""
    if server_model is None or (
        server_model.startswith(_PROVIDER_PREFIX) and server_model.endswith(f"/{PLACEHOLDER_MODEL}")
    ):
        return requested_model
    return server_model.removeprefix(_PROVIDER_PREFIX)
