"""Which model to call, where, and at what price."""

from typing import Annotated, Literal, get_args

from pydantic import Field, JsonValue, PositiveFloat

from probe_resume.pipeline.core.plain import Plain

ApiName = Literal["chat", "responses", "messages"]
CLIENTS = dict.fromkeys(get_args(ApiName), "probe_resume.pipeline.agents.models.http_client:HttpClient")
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(Plain):
    """US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None  # read from the cache; None: as input
    cache_write: Dollars | None = None  # None: as input


class ModelSettings(Plain):
    name: str
    base_url: str | None = None
    api: str | None = None  # an ApiName, or a ModelClient as module:attribute; None: the endpoint's own
    key_variable: str | None = None  # None: the API's usual one. The key itself is never in settings.
    effort: Effort | None = None  # None: the provider's default
    price: Price | None = None  # None: ask genai-prices
    options: dict[str, JsonValue] = {}  # added to every request, such as a temperature
    reply_timeout: PositiveFloat = 900  # seconds; a reply that takes longer has stalled
    patience: PositiveFloat = 180  # seconds of failures, for one reply, before the trial is an `error`
