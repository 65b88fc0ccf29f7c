"""Which model to call, where, and at what price."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, PositiveFloat

from probe_resume.pipeline.core.plain import Plain

ApiName = Literal["chat", "responses"]
Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(Plain):
    """US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None  # None: as input


class ModelSettings(Plain):
    name: str
    base_url: str | None = None
    api: ApiName | None = None  # None: chat with a base_url, else responses
    key_variable: str = "OPENAI_API_KEY"  # the key itself is never in settings
    price: Price | None = None  # None: ask genai-prices
    options: dict[str, JsonValue] = {}  # added to every request, such as a temperature
    reply_timeout: PositiveFloat = 900  # seconds; a reply that takes longer has stalled
    patience: PositiveFloat = 180  # seconds of failures, for one reply, before the trial is an `error`
