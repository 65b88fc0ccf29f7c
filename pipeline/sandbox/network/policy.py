"""Who may reach which hosts. Pure decisions: nothing here looks up a name or opens a connection."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, model_validator

from probe_resume.pipeline.core.options import Option, Options
from probe_resume.pipeline.core.plain import Plain

PUBLIC = "*"  # as a pattern: every host that has a public address
Mode = Literal["none", "verifier", "task"]
_NAME = re.compile(r"[a-z0-9_](?:[a-z0-9_-]{0,62})(?:\.[a-z0-9_][a-z0-9_-]{0,62})*")
# `is_global` passes these. They hold Azure's and Oracle's metadata services, and IPv6's old private range.
_ALSO_INNER = tuple(map(ip_network, ("168.63.129.16/32", "192.0.0.0/24", "fec0::/10")))
_NAT64 = ip_network("64:ff9b::/96")


def host_name(text: str) -> str:
    """The one spelling of a name or address. Raises ValueError where it is neither."""
    host = text.strip().lower().removesuffix(".")
    with suppress(ValueError):
        if "%" not in host:
            return ip_address(host.removeprefix("[").removesuffix("]")).compressed
    if len(host) > 253 or not _NAME.fullmatch(host):
        raise ValueError("give a host name or an address, with no scheme, port or path")
    return host


def host_pattern(text: str) -> str:
    """As in Harbor: a name, *.name, an address or a range of addresses."""
    if (text := text.strip()) == PUBLIC:
        return text
    if "/" in text:
        with suppress(ValueError):
            return ip_network(text).compressed
    return f"*.{host_name(text[2:])}" if text.startswith("*.") else host_name(text)


HostPattern = Annotated[str, AfterValidator(host_pattern)]


def is_address(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host) is not None
    return False


def is_public(text: str) -> bool:
    """False for loopback, private, link-local and metadata addresses, in every form that IPv6 gives them."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in each for each in _ALSO_INNER):
        return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


class Access(Plain):
    """What one sandbox may reach. Empty, and false, where that is nothing."""

    hosts: tuple[str, ...] = ()  # patterns
    mirrors: dict[str, str] = {}  # URLs, by the host that they stand for

    def __bool__(self) -> bool:
        return bool(self.hosts or self.mirrors)

    def allows(self, host: str) -> bool:
        return host in self.mirrors or any(_matches(pattern, host) for pattern in self.hosts)


class DeclaredNetwork(Plain):
    """The patterns that a task asks for. The defaults are for a task that says nothing."""

    agent: tuple[str, ...] = ()
    verifier: tuple[str, ...] = (PUBLIC,)


def _mirror(text: str) -> str:
    host, _, url = text.partition("=")
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("give HOST=URL, such as files.example.org=http://10.0.0.5:8080/files")
    if "@" in parts.netloc:
        raise ValueError("the URL cannot hold a login, since the run's manifest keeps it")
    if parts.port == 0 or not re.fullmatch("[!-~]+", parts.geturl()):
        raise ValueError("the URL is not valid")
    return f"{host_name(host)}={parts.geturl().rstrip('/')}"


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


_ONE_OR_MORE = BeforeValidator(_as_list)
_IN_ORDER = AfterValidator(lambda given: tuple(sorted(set(given))))  # or the order would be part of a run


class NetworkOptions(Options):
    network: Annotated[
        Mode,
        Option(
            None,
            "verifier: record the verifier's downloads once, and replay them. "
            "task: also give agents the access that the task declares.",
        ),
    ] = "none"
    allow_host: Annotated[
        tuple[HostPattern, ...],
        _ONE_OR_MORE,
        _IN_ORDER,
        Option("HOST", "With --network: allow this host, in place of all public ones; repeatable."),
    ] = ()
    mirror: Annotated[
        tuple[Annotated[str, AfterValidator(_mirror)], ...],
        _ONE_OR_MORE,
        _IN_ORDER,
        Option("HOST=URL", "With --network: allow this host, and serve it from that URL; repeatable."),
    ] = ()

    @model_validator(mode="after")
    def _takes_effect(self) -> Self:
        if self.network == "none" and (self.allow_host or self.mirror):
            raise ValueError("--allow-host and --mirror need --network verifier or --network task.")
        if len(self._mirrors()) < len(self.mirror):
            raise ValueError("--mirror gives two URLs for one host.")
        return self

    def for_verifier(self, declared: DeclaredNetwork) -> Access:
        return Access() if self.network == "none" else self._access(declared.verifier)

    def for_agents(self, declared: DeclaredNetwork) -> Access:
        """The reference solution gets the same."""
        return self._access(declared.agent) if self.network == "task" else Access()

    def _access(self, declared: tuple[str, ...]) -> Access:
        kept = set(declared) - {PUBLIC} if self.allow_host else set(declared)
        return Access(hosts=tuple(sorted(kept.union(self.allow_host))), mirrors=self._mirrors())

    def _mirrors(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.mirror)


def _matches(pattern: str, host: str) -> bool:
    if "/" in pattern:
        return is_address(host) and ip_address(host) in ip_network(pattern)
    return pattern in (PUBLIC, host) or (pattern.startswith("*.") and host.endswith(pattern[1:]))
