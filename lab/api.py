"""Provides a plain HTTP client for the apiserver, a hub or a coordinator."""

from __future__ import annotations

import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

JSON = "application/json"
PROTOBUF = "application/vnd.kubernetes.protobuf"


@dataclass(frozen=True)
class Reply:
    """Holds an HTTP reply that has been read to its end."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        return msgspec.json.decode(self.body)

    def checked(self) -> Reply:
        if self.status >= 300:
            raise RuntimeError(f"HTTP {self.status}: {self.body[:500]!r}")
        return self


class Api:
    """Calls one server through aiohttp's client, independently of the product's own."""

    def __init__(self, url: str, tls: ssl.SSLContext | None = None, unix_socket: Path | None = None) -> None:
        self.url = url
        connector = (
            aiohttp.UnixConnector(str(unix_socket), limit=0, keepalive_timeout=5)
            if unix_socket
            else aiohttp.TCPConnector(ssl=tls or True, limit=0, keepalive_timeout=5)
        )
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())

    async def close(self) -> None:
        await self._session.close()

    async def open(
        self, method: str, target: str, body: Any = None, headers: Mapping[str, str] | None = None, **settings: Any
    ) -> aiohttp.ClientResponse:
        """Sends a request and returns the unread response. `target` is sent exactly as given, and a dict as JSON."""
        own = {"Accept": JSON}
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            own["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else JSON
        url = URL(self.url + target, encoded=True)
        return await self._session.request(
            method, url, data=body, headers=own | dict(headers or {}), allow_redirects=False, **settings
        )

    async def call(
        self, method: str, target: str, body: Any = None, headers: Mapping[str, str] | None = None, **settings: Any
    ) -> Reply:
        async with await self.open(method, target, body, headers, **settings) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, target: str, headers: Mapping[str, str] | None = None) -> Reply:
        return await self.call("GET", target, headers=headers)

    async def read(self, target: str) -> Any:
        return (await self.get(target)).checked().json

    async def write(self, method: str, target: str, body: Any = None) -> Any:
        return (await self.call(method, target, body)).checked().json

    async def metric(self, name: str, **labels: str) -> float:
        """Returns the sum of the metric's samples that have these labels."""
        text = (await self.get("/metrics", {"Accept": "text/plain"})).checked().body.decode()
        lines = "".join(line + "\n" for line in text.splitlines() if line.startswith(name))
        samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
