"""Where a model's requests go, in which API and with which key, once the environment has had its say."""

import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from probe_resume.pipeline.agents.models.settings import CLIENTS, ModelSettings

OPENAI_URL, OPENAI_KEY = "https://api.openai.com/v1", "OPENAI_API_KEY"
ANTHROPIC_URL, ANTHROPIC_KEY = "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"
# Endings of names that the public DNS does not have.
_PRIVATE_DOMAINS = ("localhost", "localdomain", "local", "internal", "lan", "home", "arpa", "corp", "svc")


@dataclass(frozen=True)
class Address:
    url: str
    key_variable: str
    key: str = field(repr=False)

    def without_key(self, text: str) -> str:
        # A local server's key is a placeholder such as "x" or "anything", which a reply may well contain.
        placeholder = len(self.key) < (20 if self.key.isalpha() else 8)
        return text if placeholder else text.replace(self.key, "[key]")

    @property
    def is_private(self) -> bool:
        """Whether it is this machine or on a private network, by the URL alone: nothing is looked up."""
        host = ""
        with suppress(ValueError):
            host = (urlsplit(self.url).hostname or "").rstrip(".")
            return not ipaddress.ip_address(host).is_global
        ending = host.rpartition(".")[2]
        return (
            ending in (host, *_PRIVATE_DOMAINS) or ending.isdecimal() or host == socket.gethostname().lower()
        )


def address_of(settings: ModelSettings) -> Address:
    url = _url_of(settings)
    variable = settings.key_variable or (
        ANTHROPIC_KEY if url == ANTHROPIC_URL or api_of(settings) == "messages" else OPENAI_KEY
    )
    return Address(url, variable, os.environ.get(variable, "").strip())


def api_of(settings: ModelSettings) -> str:
    if settings.api:
        return settings.api
    url = _url_of(settings)
    if url in (ANTHROPIC_URL, _tidy(os.environ.get("ANTHROPIC_BASE_URL", ""))):
        return "messages"
    return "responses" if url == OPENAI_URL else "chat"


def is_built_in(settings: ModelSettings) -> bool:
    return api_of(settings) in CLIENTS


def is_claude(name: str) -> bool:
    """By Anthropic's own name for it, which is enough to find the endpoint."""
    return name.startswith("claude")


def _url_of(settings: ModelSettings) -> str:
    """Empty for an outside client that was given none."""
    if settings.base_url or settings.api not in (None, *CLIENTS):
        return _tidy(settings.base_url or "")
    # The SDKs' own variables are honoured, or a key meant for another provider would go to the maker.
    openai, anthropic = (os.environ.get(f"{maker}_BASE_URL") for maker in ("OPENAI", "ANTHROPIC"))
    if settings.api == "messages":
        return _tidy(anthropic or ANTHROPIC_URL)
    if is_claude(settings.name) and settings.api is None:
        return _tidy(anthropic or openai or ANTHROPIC_URL)
    return _tidy(openai or (ANTHROPIC_URL if is_claude(settings.name) else OPENAI_URL))


def _tidy(url: str) -> str:
    url = url.strip().rstrip("/")
    return ANTHROPIC_URL if f"{url}/v1" == ANTHROPIC_URL else url  # Anthropic's own docs leave /v1 out
