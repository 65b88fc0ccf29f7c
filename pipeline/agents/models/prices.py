"""What a reply cost, by the user's price or by the table that ships in genai-prices."""

from contextlib import suppress

from pydantic import NonNegativeInt

from probe_resume.pipeline.agents.models.settings import ModelSettings
from probe_resume.pipeline.agents.models.wire import MALFORMED, Json
from probe_resume.pipeline.core.plain import Plain
from probe_resume.pipeline.core.records import Usage


class Tokens(Plain):
    input: NonNegativeInt  # the cache's reads and writes included
    output: NonNegativeInt
    cache_read: NonNegativeInt = 0
    cache_write: NonNegativeInt = 0
    service_tier: str = ""


def tokens_in(body: Json) -> Tokens | None:
    """The counts in a body of either API. None if they are missing, broken or mere placeholders."""
    with suppress(*MALFORMED):
        usage = body["usage"]
        read, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
        total = usage[f"{read}_tokens"]
        details = usage.get(f"{read}_tokens_details") or {}
        cached = min(total, details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0)
        tokens = Tokens(
            input=total,
            # Some providers count reasoning, which is billed as output, in the total alone.
            output=max(usage[f"{written}_tokens"], (usage.get("total_tokens") or 0) - total),
            cache_read=cached,
            cache_write=min(total - cached, details.get("cache_write_tokens") or 0),
            service_tier=body.get("service_tier") or "",
        )
        return tokens if tokens.input else None
    return None


def usage_of(tokens: Tokens | None, settings: ModelSettings, url: str) -> Usage:
    if tokens is None:
        price = settings.price
        free = price is not None and not (price.input or price.output or price.cached)
        return Usage(replies=1, cost_usd=0.0 if free else None)
    return Usage(
        replies=1,
        input_tokens=tokens.input,
        cached_tokens=tokens.cache_read,
        output_tokens=tokens.output,
        cost_usd=cost_of(tokens, settings, url),
    )


def cost_of(tokens: Tokens, settings: ModelSettings, url: str) -> float | None:
    if price := settings.price:
        cached = tokens.cache_read * (price.input if price.cached is None else price.cached)
        return (
            (tokens.input - tokens.cache_read) * price.input + cached + tokens.output * price.output
        ) / 1e6

    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=tokens.input,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
        output_tokens=tokens.output,
    )
    context = {"service_tier": tokens.service_tier} if tokens.service_tier else None
    # An address that the table does not know is taken for a proxy in front of the model's maker.
    for provider in (f"{url}/", None):
        with suppress(LookupError):
            found = genai_prices.calc_price(
                usage, settings.name, provider_api_url=provider, price_context=context
            )
            return float(found.total_price)
    return None
