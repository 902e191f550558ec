"""Compute the cost of a model call from the price list of `genai-prices`."""

from dataclasses import replace

import genai_prices

from patchloop.events import Usage
from patchloop.models import names
from patchloop.settings import Settings

CHARS_PER_TOKEN = 4  # an estimate for servers that report no usage
PRICE_CHECK_INTERVAL_CHARS = 2000  # between budget checks of a streaming reply


def add_price(name: str, usage: Usage, settings: Settings) -> Usage:
    """Return the `usage` of one call with its cost, or marked as unpriced."""
    provider, model = names.split_model_name(name)
    url = names.get_endpoint(provider, settings).url if provider in names.PROVIDERS else "unset"
    token_counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        try:
            price = genai_prices.calc_price(token_counts, model, provider_api_url=url)
        except LookupError:
            price = genai_prices.calc_price(token_counts, model, provider_id=provider)
    except LookupError, ValueError:
        return replace(usage, steps=1, unpriced_steps=1)
    return replace(usage, steps=1, priced_usd=float(price.total_price))
