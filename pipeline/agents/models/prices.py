"""What a reply cost: by the provider's own figure, the user's price, or the table in genai-prices."""

from contextlib import suppress

from probe_resume.pipeline.agents.models.interface import Tokens
from probe_resume.pipeline.agents.models.settings import ModelSettings, address_of
from probe_resume.pipeline.core.records import Usage


def usage_of(tokens: Tokens | None, settings: ModelSettings) -> Usage:
    if tokens is None:
        free = settings.price is not None and not any(settings.price.model_dump().values())
        return Usage(replies=1, cost_usd=0.0 if free else None)
    return Usage(
        replies=1,
        input_tokens=tokens.input,
        cached_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        output_tokens=tokens.output,
        reasoning_tokens=tokens.reasoning,
        cost_usd=_priced(tokens, settings) if tokens.cost_usd is None else tokens.cost_usd,
    )


def has_price(settings: ModelSettings) -> bool:
    """The first call loads the table."""
    return _priced(Tokens(input=1, output=1), settings) is not None


def _priced(tokens: Tokens, settings: ModelSettings) -> float | None:
    if price := settings.price:
        micro_dollars = (
            (tokens.input - tokens.cache_read - tokens.cache_write) * price.input
            + tokens.cache_read * (price.input if price.cached is None else price.cached)
            + tokens.cache_write * (price.input if price.cache_write is None else price.cache_write)
            + tokens.output * price.output
        )
        return micro_dollars / 1e6
    address = address_of(settings)
    if address.is_private:  # whoever sells a model of this name does not bill for this one
        return None

    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=tokens.input,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        cache_write_1h_tokens=tokens.cache_write_1h or None,
        output_tokens=tokens.output,
    )
    context = {"service_tier": tokens.service_tier} if tokens.service_tier else None
    # A public address that the table does not know is taken for a proxy in front of the model's maker.
    for provider in (f"{address.url}/", None):
        with suppress(LookupError):
            found = genai_prices.calc_price(
                usage, settings.name, provider_api_url=provider, price_context=context
            )
            return float(found.total_price)
    return None
