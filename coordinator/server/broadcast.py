"""Sends the view and the pod reports to all hubs, on their streams. `poolapi.stream` is the other end."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import msgspec

from coordinator.server.pod_reports import PodReportTable
from coordinator.server.replica import Replica
from coordinator.server.store import StoreError
from coordinator.server.writer import FencedWriter
from kubewire import limits
from kubewire.errors import too_many_requests
from kubewire.runtime.tasks import Signal, first_of, now
from kubewire.server import web
from kubewire.server.connection import connection_of
from kubewire.server.listener import Body, abort, write_in_pieces
from poolapi.pod_reports import pause_between_updates
from poolapi.protocol import PoolView, frame
from poolapi.stream import ROUND_SECONDS, SAME_REPORT, News, Ports

MOST_STREAMS = limits.tls_connections(20_000) // 2
_MESSAGES_A_SECOND, _BYTES_A_SECOND = 2000, 10 * limits.MIB
"""The pace of rounds. While hundreds of hubs join, each round brings each of them many pod reports."""
_LIFE_SECONDS = (300, 600)
"""A stream's caller is authenticated only when it begins."""


class _Position(NamedTuple):
    """What a hub has been sent."""

    ports: int | None
    """The number of the last change to a node's ports. None before the first message."""
    pods: str | None
    """The tag of the pod reports. None if it wants none."""


class _PortChanges:
    """Numbers the changes to the nodes' relays and image ports."""

    def __init__(self) -> None:
        self._tag, self._serial = "", 0
        self._latest: dict[str, tuple[int, Ports]] = {}
        """By node, with the last change at the end."""

    def update(self, view: PoolView) -> int:
        """Takes the present view, and returns the number of the last change."""
        if view.tag != self._tag:
            self._tag, relays, image_ports = view.tag, view.relays or {}, view.image_ports or {}
            for node in {*self._latest, *relays, *image_ports}:
                ports = Ports(relays.get(node), image_ports.get(node))
                if node not in self._latest or self._latest[node][1] != ports:
                    self._serial += 1
                    self._latest.pop(node, None)
                    self._latest[node] = self._serial, ports
        return self._serial

    def since(self, serial: int) -> dict[str, Ports]:
        later = takewhile(lambda each: each[1][0] > serial, reversed(self._latest.items()))
        return {node: ports for node, (_, ports) in later}


class Broadcast:
    """Sends `News` on each stream in every round: when something has changed, or `ROUND_SECONDS` have passed.

    Streams at the same position share one encoded message. A slow one skips rounds, so nothing queues up for it.
    """

    def __init__(
        self, replica: Replica, pod_reports: PodReportTable, writer: FencedWriter, is_serving: Callable[[], bool]
    ) -> None:
        """Streams end at the first round in which `is_serving` is false."""
        self._replica, self._pod_reports, self._writer, self._is_serving = replica, pod_reports, writer, is_serving
        self._streams = self._rounds = self._round_bytes = 0
        self._ports = _PortChanges()
        self._changed = Signal(replica.view_changed, pod_reports.changed)
        self._round = Signal()
        self._encoded: dict[_Position, tuple[bytes, _Position]] = {}

    async def run(self) -> None:
        while True:
            tag, serial = self._replica.tag, self._pod_reports.serial
            await self._changed.until(lambda: self._streams)
            await self._until_due(tag, serial)
            self.begin_round()

    async def _until_due(self, tag: str, serial: int) -> None:
        """Waits for a change since that view and those pod reports. A large pool gets several changes at a time."""
        replica, began = self._replica, now()

        def has_new_view() -> bool:
            return replica.tag != tag

        await asyncio.sleep(min(self._streams / _MESSAGES_A_SECOND, ROUND_SECONDS))
        await asyncio.sleep(began + min(self._round_bytes / _BYTES_A_SECOND, ROUND_SECONDS) - now())
        await self._changed.until(has_new_view, began + pause_between_updates(self._streams) - now())
        await self._changed.until(
            lambda: has_new_view() or self._pod_reports.serial != serial, began + ROUND_SECONDS - now()
        )

    def begin_round(self) -> None:
        self._rounds, self._round_bytes = self._rounds + 1, 0
        self._encoded.clear()
        self._round.notify()

    async def serve(self, request: web.BaseRequest, node: str, pods_after: str | None) -> web.StreamResponse:
        if self._streams >= MOST_STREAMS:
            raise too_many_requests(f"the coordinator has reached its limit of {MOST_STREAMS} hubs")
        connection_of(request).expect_endless_body()
        reply, self._streams = web.StreamResponse(), self._streams + 1
        self._changed.notify()
        try:
            await reply.prepare(request)
            await first_of(self._send(request, reply, _Position(None, pods_after)), self._listen(request, node))
        finally:
            self._streams -= 1
        abort(request)  # an orderly end would wait for the rest of the body
        return reply

    async def _listen(self, request: web.BaseRequest, node: str) -> None:
        self._pod_reports.hear(node)
        with contextlib.suppress(StoreError):  # the hub's next request is told of that
            async for beats in Body(request, None):
                self._pod_reports.hear(node)
                if SAME_REPORT in beats and not await self._writer.repeat_report(node):
                    return

    async def _send(self, request: web.BaseRequest, reply: web.StreamResponse, at: _Position) -> None:
        # The first message is not one of this round's, which may be older than a view that the hub has just read.
        (data, at), ends_at = self._encode(at), now() + random.uniform(*_LIFE_SECONDS)
        while self._is_serving() and now() < ends_at:
            sent_in = self._rounds
            await write_in_pieces(request, reply, data)
            del data  # a first message can have megabytes
            if sent_in == self._rounds:
                await self._round.wait()
            data, at = self._encoded.get(at) or self._encoded.setdefault(at, self._encode(at))
            self._round_bytes += len(data)

    def _encode(self, at: _Position) -> tuple[bytes, _Position]:
        view, pods = self._replica.view(), None if at.pods is None else self._pod_reports.update(at.pods)
        serial = self._ports.update(view)
        news = News(view, {}, pods) if at.ports is None else News(view.brief(), self._ports.since(at.ports), pods)
        return frame(msgspec.json.encode(news)), _Position(serial, pods.brief_tag if pods else None)
