"""JSON calls to an apiserver, for programs that act on its objects. It follows a credential that is rotated."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlencode

import msgspec
import structlog

from kubewire import limits
from kubewire.client.dial import Endpoint
from kubewire.client.messages import Request, Response, make_headers
from kubewire.client.proxies import proxy_from_environment
from kubewire.client.retry_after import RetryAfter
from kubewire.client.session import Patience, Route, Session
from kubewire.entries import decode_json
from kubewire.errors import PEER_ERRORS, ApiError, ConfigError, LinkError, describe
from kubewire.kubeconfig import Kubeconfig
from kubewire.tasks import now
from kubewire.tls import client_context

Object = dict[str, Any]
Query = Mapping[str, object]
log = structlog.get_logger()

JSON = "application/json"
_ANSWER_SECONDS = 30.0
_BODY_SECONDS = 300.0  # a dead link is noticed sooner, by pings
_RELOAD_SECONDS = 60.0
_LARGEST_REPLY = 64 * limits.MIB


class ApiClient:
    """Every call raises one of PEER_ERRORS when it fails."""

    def __init__(self, load: Callable[[], Awaitable[Kubeconfig]], agent: str) -> None:
        """`load` is asked again each minute, and after a 401."""
        self._load, self._agent = load, agent
        self._credential: Kubeconfig | None = None
        self._session: Session | None = None
        self._reload_at = float("-inf")
        self._reloading, self._retry_after = asyncio.Lock(), RetryAfter()

    @classmethod
    def from_files(cls, load: Callable[[], Kubeconfig], agent: str) -> ApiClient:
        """Raises ConfigError now if the files are wrong."""
        _route(load()).make_context()

        async def reload() -> Kubeconfig:
            return load()

        return cls(reload, agent)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def refresh(self) -> None:
        """Loads the credential if that is due. One that can no longer be read stays in use."""
        async with self._reloading:
            if now() < self._reload_at:
                return
            try:
                self._adopt(await self._load())
            except (ConfigError, *PEER_ERRORS) as error:
                if not self._credential:
                    raise LinkError(describe(error), sent=False) from None
                log.warning("keeping the earlier credential", error=describe(error))
            self._reload_at = now() + _RELOAD_SECONDS

    def _adopt(self, found: Kubeconfig) -> None:
        if not self._credential or dataclasses.replace(found, token=self._credential.token) != self._credential:
            route = _route(found)
            route.make_context()
            if self._session:
                self._session.reroute(route)
            else:
                self._session = Session(route, Patience())
        self._credential = found

    async def open(
        self, method: str, path: str, body: Object | None = None, *, query: Query | None = None, accept: str = JSON
    ) -> Response:
        """A successful reply, which the caller must close. A PATCH is a JSON merge patch."""
        await self.refresh()
        assert self._session
        assert self._credential
        headers = {"accept": accept, "accept-encoding": "gzip", "user-agent": self._agent}
        if self._credential.token:
            headers["authorization"] = f"Bearer {self._credential.token}"
        if body is not None:
            headers["content-type"] = "application/merge-patch+json" if method == "PATCH" else JSON
        target = f"{path}?{urlencode(query)}" if query else path
        request = Request(method, target, make_headers(headers), b"" if body is None else msgspec.json.encode(body))
        try:
            async with self.within(_ANSWER_SECONDS):
                with self._retry_after.honoured((method, path)):
                    return await self._session.open(request)
        except ApiError as error:
            if error.code == 401:
                self._reload_at = float("-inf")
            raise

    async def read(self, reply: Response) -> bytes:
        with reply:
            async with self.within(_BODY_SECONDS):
                return await reply.read(_LARGEST_REPLY)

    async def call(self, method: str, path: str, body: Object | None = None, *, query: Query | None = None) -> Object:
        found: Object = decode_json(await self.read(await self.open(method, path, body, query=query)), dict)
        return found

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """A block that takes longer ends in a LinkError."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            server = self._credential.server if self._credential else "the apiserver"
            raise LinkError(f"{server}: no full answer within {seconds:g}s") from None


def _route(found: Kubeconfig) -> Route:
    plain = Endpoint.parse(found.server)
    proxy = found.proxy or proxy_from_environment(plain.host, plain.port, os.environ)
    endpoint = dataclasses.replace(plain, server_name=found.server_name, proxy=proxy, proxy_authority=found.authority)
    return Route([endpoint], lambda: client_context(found.authority, found.key_pair, verify=found.verify))
