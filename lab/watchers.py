"""Provides clients that watch and record what they saw, so that it can be compared with the apiserver's events."""

from __future__ import annotations

import contextlib
import hashlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

import aiohttp
import msgspec

from kubewire.runtime.tasks import TaskOwner
from lab.api import JSON, PROTOBUF, Api, Reply
from lab.processes import eventually


async def frames(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    buffer = bytearray()
    prefixed = response.content_type == PROTOBUF
    async for chunk in response.content.iter_any():
        buffer += chunk
        while True:
            start, end = (4, 4 + int.from_bytes(buffer[:4])) if prefixed else (0, buffer.find(b"\n") + 1)
            if not 0 < end <= len(buffer):
                break
            yield bytes(buffer[start:end])
            del buffer[:end]


class Watcher:
    """Records the events of one watch request. It never resumes, so a break shows as `ended`."""

    def __init__(
        self, api: Api, target: str, accept: str = JSON, headers: Mapping[str, str] | None = None, *, keep: bool = True
    ) -> None:
        """Without `keep`, only digests are recorded."""
        self._api, self._target, self.accept = api, target, accept
        self._headers, self._keep = {"Accept": accept, **(headers or {})}, keep
        self.digests: list[bytes] = []
        """A digest of each event: of protobuf as it was sent, and of JSON with its keys sorted."""
        self.times: list[float] = []
        self.events: list[Any] = []
        self.ended = False
        self._tasks = TaskOwner()

    async def __aenter__(self) -> Watcher:
        self.response = await self._api.open("GET", self._target, headers=self._headers)
        if self.response.status != 200:
            raise RuntimeError(f"HTTP {self.response.status}: {await self.response.read()!r}")
        self._tasks.spawn(self._record())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._tasks.close()
        self.response.close()

    async def _record(self) -> None:
        with contextlib.suppress(aiohttp.ClientError):
            async for frame in frames(self.response):
                event = frame if self.response.content_type == PROTOBUF else msgspec.json.decode(frame)
                canonical = event if isinstance(event, bytes) else msgspec.json.encode(event, order="sorted")
                self.digests.append(hashlib.sha256(canonical).digest())
                self.times.append(time.monotonic())
                if self._keep:
                    self.events.append(event)
        self.ended = True

    async def wait_for(self, count: int, timeout: float = 60) -> None:
        await eventually(lambda: len(self.digests) >= count or self.ended, f"{count} events", timeout)
        if len(self.digests) < count:
            raise RuntimeError(f"the watch ended after {len(self.digests)} of {count} events: {self.events[-1:]}")

    async def wait_until_ended(self) -> None:
        await eventually(lambda: self.ended, "the watch to end")


async def list_version(api: Api, path: str, accept: str = JSON) -> str:
    """Lists as an informer does when it starts, and returns the version to watch from."""
    target = with_query(path, "limit=500&resourceVersion=0")
    return version_of_list((await api.get(target, {"Accept": accept})).checked())


def version_of_list(reply: Reply) -> str:
    if not reply.body.startswith(b"k8s"):
        return str(reply.json["metadata"]["resourceVersion"])
    # The envelope's object, the list's metadata, and its resourceVersion.
    return _protobuf_field(_protobuf_field(_protobuf_field(reply.body[4:], 2), 1), 2).decode()


def _protobuf_field(message: bytes, number: int) -> bytes:
    """Returns a field of a message. It and all fields before it must be length-delimited."""
    place = 0
    while True:
        found, length, shift = message[place] >> 3, 0, 0
        while True:
            place += 1
            length |= (message[place] & 0x7F) << shift
            shift += 7
            if message[place] < 0x80:
                break
        if found == number:
            return message[place + 1 : place + 1 + length]
        place += 1 + length


def watch_from(path: str, version: str, extra: str = "") -> str:
    return with_query(path, f"watch=true&resourceVersion={version}{extra}")


def with_query(path: str, query: str) -> str:
    return f"{path}{'&' if '?' in path else '?'}{query}"
