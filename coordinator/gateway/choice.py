"""Picks the sender for each of a connection's subscriptions, and passes on what the hub says to it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from coordinator.gateway.batching import BatchingSender
from coordinator.gateway.narrowing import NarrowingSender
from coordinator.gateway.sender import Sender
from coordinator.gateway.upstream import Upstream
from kubewire.api.resources import NODES
from kubewire.errors import WireError, bad_request, conflict
from poolapi.deltastream import deltas
from poolapi.deltastream.protocol import Flush, Message, Narrow, Subscribe
from poolapi.topology import MOST_TEXT, NARROWABLE, Narrowing

_SERVICES: WeakValueDictionary[str, frozenset[str]] = WeakValueDictionary()
"""All sites name the same Services, and so share one set of them."""


class SenderChoice:
    """Runs one connection's senders, and holds the narrowing that its hub last sent."""

    def __init__(self) -> None:
        self._packed = b""
        self._by_channel: dict[int, Sender] = {}

    def handle(self, message: Narrow | Flush) -> None:
        """Raises WireError."""
        if isinstance(message, Narrow):
            if len(message.packed) > MOST_TEXT:
                raise WireError(f"a Narrow may take at most {MOST_TEXT} bytes")
            self._packed = message.packed
        elif sender := self._by_channel.get(message.channel):
            sender.flush(message.version)

    def _narrowing(self, named: str) -> Narrowing:
        sent = Narrowing.parse(deltas.unpack(self._packed, largest=MOST_TEXT))
        if sent.id != named:
            raise conflict("the subscription names another narrowing than the connection's")
        return Narrowing(sent.nodes, _SERVICES.setdefault(Narrowing(services=sent.services).id, sent.services))

    async def serve(
        self,
        asked: Subscribe,
        upstream: Upstream,
        digests: asyncio.Future[bytes],
        send: Callable[[list[Message], int], Awaitable[None]],
    ) -> None:
        """As `Sender.run`. Raises WireError for a narrowing that cannot be read."""
        resource, sender = upstream.reflector.resource, Sender(asked, upstream, digests, send)
        if asked.narrowing:
            if resource not in NARROWABLE:
                raise bad_request(f"{resource.qualified_name} cannot be narrowed")
            sender = NarrowingSender(asked, upstream, digests, send, self._narrowing(asked.narrowing))
        elif asked.takes_batches and resource == NODES:
            sender = BatchingSender(asked, upstream, digests, send)
        self._by_channel[asked.channel] = sender
        try:
            await sender.run()
        finally:
            del self._by_channel[asked.channel]
