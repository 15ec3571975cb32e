"""Which proxy a connection goes through, by client-go's rules."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from kubewire.api.resources import parse_ip
from kubewire.errors import ConfigError
from kubewire.runtime import flags

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_HOST_AND_PORT = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<host>[^:]*)):(?P<port>[0-9]+)")


@dataclass(frozen=True, slots=True)
class Proxy:
    """The address and credentials of an HTTP, HTTPS or SOCKS5 proxy."""

    scheme: str
    host: str
    port: int
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str) -> Proxy:
        """Parses a proxy's URL. Raises ValueError, without quoting the URL: it may hold a password."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            if parts.scheme in _DEFAULT_PORTS and "@" not in parts.path + parts.query + parts.fragment:
                host = flags.host((parts.hostname or "").removesuffix("."))
                return cls(parts.scheme, host, port, unquote(parts.username or ""), unquote(parts.password or ""))
        except (ValueError, KeyError):
            pass
        raise ValueError("not an http://, https:// or socks5:// URL with a host")

    def __str__(self) -> str:
        return f"{self.scheme}://{flags.authority(self.host, self.port)}"


def proxy_from_environment(host: str, port: int, environment: Mapping[str, str]) -> Proxy | None:
    variable = "HTTPS_PROXY" if environment.get("HTTPS_PROXY") else "https_proxy"
    url = environment.get(variable, "").strip()
    exceptions = environment.get("NO_PROXY") or environment.get("no_proxy") or ""
    if not url or _goes_direct(host.lower(), port, exceptions):
        return None
    try:
        return Proxy.parse(url)
    except ValueError as error:
        raise ConfigError(f"{variable}: {error}") from None


def _goes_direct(host: str, port: int, exceptions: str) -> bool:
    address = parse_ip(host)
    if host == "localhost" or (address and address.is_loopback):
        return True
    for pattern in filter(None, (each.strip().lower() for each in exceptions.split(","))):
        if parts := _HOST_AND_PORT.fullmatch(pattern):
            if parts["port"] != str(port):
                continue
            pattern = parts["bracketed"] or parts["host"]
        if pattern == "*":
            return True
        try:
            network = ipaddress.ip_network(pattern, strict=False)
        except ValueError:
            # "example.com" covers itself and its subdomains; ".example.com" only the subdomains.
            suffix = pattern[1:] if pattern.startswith("*.") else pattern
            if suffix and not address and (host == suffix or host.endswith("." + suffix.removeprefix("."))):
                return True
        else:
            if address and address in network:
                return True
    return False
