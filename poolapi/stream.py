"""The stream of news: one long request that takes the place of a hub's polls, and of its unchanged reports.

The reply is frames of `News`, at least one every `ROUND_SECONDS`. The request's body is *beats* of one byte each.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TypeVar

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import Response
from kubewire.client.rest import RestClient
from kubewire.codec.framing import Framer
from kubewire.errors import LinkError
from kubewire.runtime.tasks import now
from poolapi.pod_reports import PodReportUpdate
from poolapi.protocol import ImagePort, PoolView, RelayStatus

T = TypeVar("T")

ROUND_SECONDS = 2.0
BEAT = b"."
"""The hub is still there, so its pod report stands."""
SAME_REPORT = b"="
"""As BEAT, and its member's report is unchanged. The coordinator ends the stream if it has forgotten that."""

_ATTEMPTS = 3
_REOPEN_SECONDS = 0.05
_LAST_STEPS, _STEP_SECONDS = 10, 0.25


class Ports(msgspec.Struct, frozen=True, omit_defaults=True):
    """One node's entries in the view. A node that has left has none."""

    relay: RelayStatus | None = None
    image_port: ImagePort | None = None


class News(msgspec.Struct, frozen=True):
    """One round's message: what the two polls would have returned."""

    view: PoolView
    """Brief, except in a stream's first message."""
    ports: dict[str, Ports] = {}
    """By node, what a brief view leaves out and has changed. Otherwise each hub that joins would send all to all."""
    pods: PodReportUpdate | None = None
    """None unless the hub has asked for pod reports."""

    def view_after(self, earlier: PoolView) -> PoolView:
        view = self.view.following(earlier)
        if not self.ports:
            return view
        relays = _changed(view.relays, {node: each.relay for node, each in self.ports.items()})
        image_ports = _changed(view.image_ports, {node: each.image_port for node, each in self.ports.items()})
        return msgspec.structs.replace(view, relays=relays, image_ports=image_ports)


def _changed(earlier: dict[str, T] | None, changes: dict[str, T | None]) -> dict[str, T]:
    kept = dict(earlier or {})
    for node, each in changes.items():
        if each is None:
            kept.pop(node, None)
        else:
            kept[node] = each
    return kept


class Stream:
    """A hub's end of the stream. It makes a new request whenever one ends or breaks."""

    def __init__(self, rest: RestClient, server: object, patience: float) -> None:
        """The coordinator has failed when it has been silent for `patience` seconds."""
        self._rest, self._server, self._patience = rest, server, patience
        self._beats: asyncio.Queue[bytes] = asyncio.Queue()
        self._reply: Response | None = None
        self._is_outdated = False
        self._beat_at = 0.0
        self.opened_at: float | None = None
        """When the present request was answered. None between two requests."""

    def beat(self, kind: bytes) -> None:
        if self._reply:
            self._beat_at = now()
            self._beats.put_nowait(kind)

    def reopen(self) -> None:
        """Ends the present request, because the target has changed."""
        self._is_outdated = True
        if self._reply:
            self._reply.close()

    async def messages(self, target: Callable[[], str]) -> AsyncGenerator[bytes]:
        """Yields messages until the coordinator fails, and then raises one of PEER_ERRORS."""
        attempts = 0
        while True:
            attempts, began, self._is_outdated = attempts + 1, now(), False
            failure = LinkError(f"{self._server}: it does not keep a stream open")
            try:
                async with aclosing(self._request(target())) as messages:
                    async for message in messages:
                        attempts = 0
                        yield message
            except LinkError as error:
                failure = error
            except TimeoutError:
                raise LinkError(f"{self._server}: no full answer within {self._patience:g}s") from None
            if attempts >= _ATTEMPTS:
                raise failure
            if not (attempts or self._is_outdated):
                await asyncio.sleep(began + _REOPEN_SECONDS - now())

    async def _request(self, target: str) -> AsyncGenerator[bytes]:
        self._beats = asyncio.Queue()
        async with _timeout_while_running(self._patience):
            reply = self._reply = await self._rest.open("POST", target, _endless(self._beats))
        framer, chunks, self.opened_at = Framer(Encoding.PROTOBUF), reply.chunks(), now()
        try:
            while not self._is_outdated:
                async with _timeout_while_running(self._patience):
                    if not (chunk := await anext(chunks, b"")):
                        return
                if now() - self._beat_at > 1.25 * ROUND_SECONDS:  # reports are rarer than by default
                    self.beat(BEAT)
                for message in framer.feed(chunk):
                    if not self._is_outdated:
                        yield message
        finally:
            self._reply = self.opened_at = None
            reply.close()


@asynccontextmanager
async def _timeout_while_running(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but the last seconds pass in steps, so a process that has stood still gets time to read."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def step(left: int) -> None:
        nonlocal timer
        if left:
            timer = loop.call_later(_STEP_SECONDS, step, left - 1)
        else:
            limit.reschedule(0)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds - _LAST_STEPS * _STEP_SECONDS, step, _LAST_STEPS)
        try:
            yield
        finally:
            timer.cancel()


async def _endless(beats: asyncio.Queue[bytes]) -> AsyncIterator[bytes]:
    while True:
        yield await beats.get()
