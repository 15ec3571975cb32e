"""JSON calls to a Kubernetes-style server. Every program's own requests go through this one client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar, cast
from urllib.parse import urlencode

import msgspec

from kubewire import limits
from kubewire.client.messages import Headers, Request, Response, make_headers
from kubewire.client.retry_after import RetryAfter
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError, LinkError, suppress_codes

T = TypeVar("T")

Object = dict[str, Any]
Query = Mapping[str, object]
Send = Callable[[Request], Awaitable[Response]]
JSON = "application/json"
OBJECT_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
"""An Accept header for a write whose reply is not needed, and should not fill the link."""


class RestClient:
    """Builds requests, honours Retry-After and decodes replies, like client-go's `rest.RESTClient`.

    Every call raises one of PEER_ERRORS when it fails.
    """

    call_seconds = 60.0

    def __init__(self, send: Send, headers: Headers, server: Callable[[], object] = lambda: "the apiserver") -> None:
        """`send` chooses the connection. `headers` go on each request, and `server` is named in errors."""
        self._send, self._headers, self._server = send, headers, server
        self._retry_after = RetryAfter()
        self._user: Hashable = None

    def as_user(self, user: Hashable, send: Send, headers: Headers) -> RestClient:
        """Returns a client with another credential. A 429 delays the clients of the same `user`, and no others."""
        other = RestClient(send, [*self._headers, *headers], self._server)
        other._retry_after, other._user = self._retry_after, user
        return other

    async def refresh(self) -> None:
        """Reloads the credential if that is due. It does nothing here; a subclass that has one overrides it."""

    async def open(
        self, method: str, target: str, body: object = None, *, accept: str = JSON, content_type: str = ""
    ) -> Response:
        """Sends a request and returns its successful reply, which the caller must close.

        Bytes and streams are sent as they are, and any other body as JSON. By default a PATCH is a JSON merge patch.
        """
        headers = {"accept": accept, "accept-encoding": "gzip"}
        if body is not None and not isinstance(body, bytes | AsyncIterable):
            content_type = content_type or ("application/merge-patch+json" if method == "PATCH" else JSON)
            body = msgspec.json.encode(body)
        if content_type and body is not None:
            headers["content-type"] = content_type
        request = Request(method, target, [*make_headers(headers), *self._headers], body or b"")
        with self._retry_after.honoured((self._user, method, target.partition("?")[0])):
            return await (await self._send(request)).successful()

    async def get(self, target: str, accept: str = JSON) -> Response:
        return await self.open("GET", target, accept=accept)

    async def call_as(
        self,
        model: type[T],
        method: str,
        target: str,
        body: object = None,
        *,
        seconds: float = 0,
        limit: int = limits.WATCH_EVENT,
        **options: str,
    ) -> T:
        """Sends a request and returns the reply, decoded as `model`.

        The call may take up to `seconds`, and the reply up to `limit` bytes. `options` are passed to `open`.
        """
        async with self.within(seconds or self.call_seconds):
            with await self.open(method, target, body, **options) as reply:
                return cast(T, decode_json(await reply.read(limit), model))

    async def call(
        self, method: str, path: str, body: object = None, *, query: Query | None = None, **options: Any
    ) -> Object:
        return await self.call_as(Object, method, f"{path}?{urlencode(query)}" if query else path, body, **options)

    async def find(self, target: str) -> Object | None:
        """Gets an object. Returns None if it does not exist (404) or this caller may not read it (403)."""
        with suppress_codes(ApiError, 403, 404):
            return await self.call("GET", target)
        return None

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """Limits the time that a block may take. Raises LinkError if it takes longer."""
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise LinkError(f"{self._server()}: no full answer within {seconds:g}s") from None
