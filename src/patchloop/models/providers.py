"""Build the pydantic-ai model for a provider. SDK imports are slow, so only one SDK is imported."""

from pydantic_ai.models import Model

from patchloop.models import names
from patchloop.settings import Settings


def build_model(name: str, settings: Settings) -> Model:
    names.validate_model(name, settings)
    provider_name, model_name = names.split_model_name(name)
    api, url, api_key = names.get_endpoint(provider_name, settings)
    if api == "messages":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        anthropic_provider = AnthropicProvider(api_key=api_key, base_url=url.removesuffix("/v1"))
        return AnthropicModel(model_name, provider=anthropic_provider)

    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.ollama import OllamaProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    provider_class = OllamaProvider if provider_name == "ollama" else OpenAIProvider
    provider = provider_class(api_key=api_key, base_url=url)
    if api == "responses":
        return OpenAIResponsesModel(model_name, provider=provider)
    return OpenAIChatModel(model_name, provider=provider)
