"""Requests and responses, whichever HTTP version carries them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Self

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec.decoding import decode_status
from kubewire.codec.framing import gunzip, read_whole
from kubewire.errors import ApiError, LinkError, WireError

Headers = list[tuple[bytes, bytes]]
"""Names are in lower case. Values are bytes, so that a proxied one is not changed."""


def make_headers(values: dict[str, str]) -> Headers:
    return [(name.encode(), value.encode()) for name, value in values.items()]


def bearer(token: str) -> Headers:
    return make_headers({"authorization": f"Bearer {token}"} if token else {})


class Replayable:
    """A streamed request body that keeps its chunks, so that it can be sent again if a connection was closing."""

    def __init__(self, read: Callable[[], Awaitable[bytes]]) -> None:
        self._read = read
        self._given: list[bytes] = []

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._given[:]:
            yield chunk
        while chunk := await self._read():
            self._given.append(chunk)
            yield chunk


@dataclass(frozen=True, slots=True)
class Request:
    """An outgoing HTTP request. `target` is the path and query."""

    method: str
    target: str
    headers: Headers = field(default_factory=list, repr=False)
    body: bytes | AsyncIterable[bytes] = field(default=b"", repr=False)
    """For a streamed body, the caller sets the content-length header if there is to be one."""
    needs_http1: bool = False

    @property
    def upgrades(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def with_headers(self, more: Headers) -> Request:
        return replace(self, headers=[*self.headers, *more]) if more else self

    def may_repeat(self, error: LinkError) -> bool:
        """Whether the request can be sent again after that error, with no risk of repeating its effect."""
        harmless = not error.sent or (self.method in ("GET", "HEAD") and not self.upgrades)
        return harmless and isinstance(self.body, bytes | Replayable)

    def framed_headers(self) -> Headers:
        if isinstance(self.body, bytes) and (self.body or self.method in ("POST", "PUT", "PATCH")):
            return [*self.headers, (b"content-length", b"%d" % len(self.body))]
        return self.headers


class Response(ABC):
    """An HTTP response whose body is streamed.

    The caller must close it, which tells the server to stop if the body was not read to its end.
    """

    def __init__(self, status: int, headers: Headers) -> None:
        self.status = status
        self.headers = headers
        self.on_bytes: Callable[[int], None] = lambda _: None
        """Called with the size of each piece of the body, before decompression."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    async def _read(self) -> bytes:
        """Returns the next piece of the body, or empty bytes at its end. Raises LinkError if it was cut short."""

    @property
    def retiring(self) -> bool:
        """Whether its connection takes no more requests, and stays open only for those under way."""
        return False

    def header_values(self, name: str) -> list[str]:
        wanted = name.encode()
        return [value.decode(errors="replace") for each, value in self.headers if each == wanted]

    def header(self, name: str) -> str:
        return next(iter(self.header_values(name)), "")

    @property
    def encoding(self) -> Encoding:
        encoding = Encoding.of(self.header("content-type"))
        if encoding is None:
            raise WireError(f"unexpected content type {self.header('content-type')[:80]!r}")
        return encoding

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body as it was sent, without decompressing it."""
        while chunk := await self._read():
            self.on_bytes(len(chunk))
            yield chunk

    def plain_chunks(self) -> AsyncIterator[bytes]:
        return gunzip(self.chunks()) if self.header("content-encoding") == "gzip" else self.chunks()

    async def read(self, limit: int = limits.WATCH_EVENT) -> bytes:
        return await read_whole(self.plain_chunks(), limit, "a reply is larger than the limit of")

    async def successful(self) -> Self:
        """Returns this response if its status is 2xx. Otherwise closes it, and raises its Status as an ApiError."""
        if 200 <= self.status < 300:
            return self
        with self:
            body = await self.read()
        try:
            error = decode_status(body, self.encoding)
        except WireError:
            error = ApiError(self.status, "", f"HTTP {self.status}: {body[:200].decode(errors='replace')}")
        wait = self.header("retry-after")
        if wait.isascii() and wait.isdigit() and len(wait) < 6:
            error.details = (error.details or {}) | {"retryAfterSeconds": int(wait)}
        raise error


class BufferedResponse(Response):
    """A response whose whole body is in memory."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(status, headers)
        self.body = self._unread = body

    @classmethod
    async def of(cls, reply: Response) -> Self:
        """Reads a small reply to its end, as it was sent. Raises LinkError or WireError."""
        body = await read_whole(reply.chunks(), limits.WATCH_EVENT, "a reply is larger than the limit of")
        return cls(reply.status, reply.headers, body)

    def close(self) -> None:
        self._unread = b""

    async def _read(self) -> bytes:
        unread, self._unread = self._unread, b""
        return unread
