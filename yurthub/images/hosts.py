"""Reads containerd's `hosts.toml` as containerd does, so that the hub fetches from where containerd would."""

from __future__ import annotations

import posixpath
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from kubewire.api.resources import parse_ip
from kubewire.errors import ConfigError, blaming
from kubewire.runtime import flags
from kubewire.runtime.documents import read_text

DEFAULT_FOLDER = "_default"
FILE = "hosts.toml"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, slots=True)
class Tls:
    """The CAs to trust besides the machine's, and the client's certificates with their keys."""

    authorities: tuple[Path, ...] = ()
    clients: tuple[tuple[Path, Path], ...] = ()
    verify: bool = True


@dataclass(frozen=True, slots=True)
class Host:
    """A registry, or one of its mirrors."""

    url: str
    """The root of its API, which usually ends in /v2."""
    resolves: bool = True
    pulls: bool = True
    tls: Tls = Tls()
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)


class _Entry(msgspec.Struct):
    """The settings of one host in the file."""

    capabilities: list[str] = []
    ca: str | list[str] = []
    client: str | list[str | tuple[str, str]] = []
    skip_verify: bool = False
    header: dict[str, str | list[str]] = {}
    override_path: bool = False


class _File(_Entry):
    """The whole file, whose top level describes the last host to try."""

    server: str = ""
    host: dict[str, _Entry] = {}


def mirror_url(port: int) -> str:
    return f"https://{LOOPBACK}:{port}"


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := parse_ip(host)) and address.is_loopback)


def read_toml(path: Path, text: str) -> dict[str, Any]:
    """Raises ConfigError."""
    with blaming(path, tomllib.TOMLDecodeError, RecursionError):
        return tomllib.loads(text)


def folder_of(registry: str, roots: Sequence[str]) -> Path | None:
    name, colon, port = registry.rpartition(":")
    names = [*([f"{name}_{port}_"] if colon else []), registry, DEFAULT_FOLDER]
    return next((found for root in roots for each in names if (found := Path(root, each)).exists()), None)


def certificate_files(folder: Path) -> Tls:
    """Reads Docker's layout, which containerd uses in a folder that has no hosts.toml."""
    keys = {each: each.with_suffix(".key") for each in sorted(folder.glob("*.cert"))}
    clients = tuple((each, key if key.exists() else each) for each, key in keys.items())
    return Tls(tuple(sorted(folder.glob("*.crt"))), clients)


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)


def _host(server: str, entry: _Entry, folder: Path) -> Host:
    parts = urlsplit(flags.http_or_https_url(server if "://" in server else f"https://{server}"))
    path = posixpath.normpath(parts.path) if parts.path else ""
    path += "" if entry.override_path or path.endswith("/v2") else "/v2"
    pairs = [(each, each) if isinstance(each, str) else each for each in _listed(entry.client)]
    clients = tuple((folder / certificate, folder / (key or certificate)) for certificate, key in pairs)
    tls = Tls(tuple(folder / each for each in _listed(entry.ca)), clients, not entry.skip_verify)
    headers = tuple((name.lower(), each) for name, values in entry.header.items() for each in _listed(values))
    can = {each.lower() for each in entry.capabilities} or {"pull", "resolve"}
    if unknown := can - {"pull", "resolve", "push", "referrers"}:
        raise ValueError(f"unknown capability {min(unknown)[:40]!r}")
    return Host(f"{parts.scheme}://{parts.netloc}{path}", "resolve" in can, "pull" in can, tls, headers)


def parse_hosts(path: Path, text: str, url: str) -> list[Host]:
    """`url` is the registry's own, for a file that names no `server`. Raises ConfigError."""
    with blaming(path, msgspec.ValidationError, ValueError):
        file = msgspec.convert(read_toml(path, text), _File)
        return [_host(server, entry, path.parent) for server, entry in (*file.host.items(), (file.server or url, file))]


def hosts_of(registry: str, url: str, roots: Sequence[str]) -> list[Host]:
    """Returns the hosts that containerd tries for a registry, in order. Raises ConfigError."""
    try:
        folder = folder_of(registry, roots)
        if folder and (path := folder / FILE).exists() and (text := read_text(path)):
            return parse_hosts(path, text, url)
        return [Host(f"{url}/v2", tls=certificate_files(folder) if folder else Tls())]
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
