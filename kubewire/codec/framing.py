"""Incremental, size-capped readers of byte streams."""

from __future__ import annotations

import asyncio
import io
import zlib
from collections.abc import AsyncIterable, AsyncIterator

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.errors import WireError

_INFLATED_PIECE = 256 * limits.KIB


class Framer:
    """Splits a watch into frames: lines for JSON, length-prefixed records for protobuf."""

    def __init__(self, encoding: Encoding, limit: int = limits.WATCH_EVENT) -> None:
        self._split = self._lines if encoding is Encoding.JSON else self._records
        self._limit = limit
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    @property
    def buffered(self) -> int:
        """How many of the last bytes belong to a frame that is not whole yet."""
        return len(self._buffer)

    def feed(self, data: bytes) -> list[bytes]:
        """Takes more bytes, and returns the frames that they complete."""
        self._buffer += data
        return self._split(len(self._buffer) - len(data))

    def _lines(self, searched: int) -> list[bytes]:
        frames = []
        while (end := self._buffer.find(b"\n", searched)) >= 0:
            self._check(end)
            if end:
                frames.append(bytes(self._buffer[:end]))
            del self._buffer[: end + 1]
            searched = 0
        self._check(len(self._buffer))
        return frames

    def _records(self, _searched: int) -> list[bytes]:
        frames = []
        while len(self._buffer) >= 4:
            end = 4 + self._check(int.from_bytes(self._buffer[:4]))
            if len(self._buffer) < end:
                break
            frames.append(bytes(self._buffer[4:end]))
            del self._buffer[:end]
        return frames

    def _check(self, size: int) -> int:
        if size > self._limit:
            raise WireError(f"a frame is larger than the limit of {self._limit} bytes")
        return size


def framed(frame: bytes, encoding: Encoding) -> bytes:
    """Returns one of a `Framer`'s frames as it was on the wire."""
    return frame + b"\n" if encoding is Encoding.JSON else len(frame).to_bytes(4) + frame


class FrameEdges:
    """Tracks whether a proxied watch is between two frames or inside one, without buffering any frame."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._prefix, self._left = b"", 0

    @property
    def between_frames(self) -> bool:
        return not (self._prefix or self._left)

    def feed(self, data: bytes) -> None:
        if self._encoding is Encoding.JSON:
            self._left = int(not data.endswith(b"\n")) if data else self._left
            return
        place = 0
        while place < len(data):
            if self._left:
                step = min(self._left, len(data) - place)
                self._left -= step
            else:
                step = 4 - len(self._prefix)
                self._prefix += data[place : place + step]
                if len(self._prefix) == 4:
                    self._prefix, self._left = b"", int.from_bytes(self._prefix)
            place += step


async def gunzip(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Inflates any number of gzip members, in pieces of bounded size."""
    member = None
    async for data in chunks:
        full = False
        while data or full:
            member = member or zlib.decompressobj(wbits=31)
            try:
                piece = member.decompress(data, _INFLATED_PIECE)
            except zlib.error as error:
                raise WireError(f"bad gzip: {error}") from None
            if piece:
                yield piece
            if len(piece) == _INFLATED_PIECE:
                await asyncio.sleep(0)  # one chunk can hold a thousand pieces
            if member.eof:
                data, full, member = member.unused_data, False, None
            else:
                data, full = member.unconsumed_tail, len(piece) == _INFLATED_PIECE
    if member:
        raise WireError("bad gzip: it ends early")


async def read_whole(chunks: AsyncIterable[bytes], limit: int, too_large: str) -> bytes:
    """Joins the chunks. Beyond `limit` bytes it raises WireError, with `too_large` followed by the limit."""
    body = io.BytesIO()  # which, unlike a join, needs no second copy
    async for chunk in chunks:
        if body.tell() + len(chunk) > limit:
            raise WireError(f"{too_large} {limit} bytes")
        body.write(chunk)
    return body.getvalue()
