"""Finding out, before anything is built or spent, that a model cannot be used."""

import socket
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from probe_resume.pipeline.agents.models.prices import has_price
from probe_resume.pipeline.agents.models.settings import (
    ANTHROPIC_KEY,
    OPENAI_KEY,
    Address,
    ModelSettings,
    address_of,
    api_of,
    is_built_in,
)
from probe_resume.pipeline.core.errors import InputError

CONNECT_SECONDS = 10
OURS = ("model", "messages", "input", "tools")


def preflight(settings: ModelSettings, *, need_price: bool) -> None:
    """Raises InputError. Sends no request, so a wrong key or model name shows only at the first one."""
    address = address_of(settings)
    if not settings.name.strip():
        raise InputError("The model's name is empty.")
    if taken := [name for name in OURS if name in settings.options]:
        raise InputError(
            f"The options of {settings.name} cannot set `{taken[0]}`: every request has its own."
        )
    if settings.effort == "minimal" and api_of(settings) == "messages":
        raise InputError("The Messages API has no effort `minimal`. Its lowest are `none` and `low`.")
    if not is_built_in(settings):
        return  # the endpoint, the key and the price are that client's business
    address.check_holds_no_secret()
    scheme, host, port = _parts(address.url)
    _check_key(settings, address, self_hosted=scheme == "http" or address.is_private)
    if need_price and host != "openrouter.ai" and not has_price(settings):  # it reports each reply's cost
        raise InputError(
            f"The price of {settings.name} at {address.url} is unknown, so a cost cap cannot be enforced. "
            "Give its price, in dollars for a million tokens, or leave the cap out."
        )
    proxies = getproxies()
    if (scheme in proxies or "all" in proxies) and not proxy_bypass(f"{host}:{port}"):
        return  # only the proxy can tell
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot reach the model endpoint {address.url}: {error}.") from None


def _parts(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or " " in url or not url.isprintable():
            raise ValueError
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except ValueError:
        raise InputError(
            f"The model endpoint {url!r} is not a URL such as http://localhost:8000/v1."
        ) from None
    for route in ("/chat/completions", "/responses", "/messages"):
        if url.endswith(route):
            raise InputError(f"Give the model endpoint without {route}: {url.removesuffix(route)}")
    return parts.scheme, parts.hostname, port


def _check_key(settings: ModelSettings, address: Address, self_hosted: bool) -> None:
    variable = address.key_variable
    named = variable not in (OPENAI_KEY, ANTHROPIC_KEY)
    if not address.key and (named or not self_hosted):
        raise InputError(f"No API key for {settings.name} at {address.url}: set {variable}.")
    if not (address.key.isascii() and address.key.isprintable()):
        raise InputError(f"The API key in {variable} holds a character that no key has. Copy it again.")
