"""The hubs that are connected to this gateway."""

from __future__ import annotations

from collections import Counter

from kubewire.errors import LinkError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, now
from poolapi.tunnel.connection import NOT_HERE, SILENT, RefusedError, Stream, TunnelConnection
from poolapi.tunnel.splice import splice

RETURN_SECONDS = 2.0
"""How long a stream waits for a hub that is not connected. One whose gateway has just stopped is back by then."""


class ConnectedHubs:
    """Holds each node's newest connection, under the name in its certificate."""

    def __init__(self) -> None:
        self.connections: dict[str, TunnelConnection] = {}
        self.answers: Counter[int] = Counter()
        """The streams that egress proxies have asked for, by the status of the answer."""
        self._changed = Signal()

    async def hold(self, node: str, connection: TunnelConnection) -> None:
        """Runs the connection until it ends."""
        if earlier := self.connections.get(node):
            earlier.close("the hub has connected again")
        self.connections[node] = connection
        self._changed.notify()
        try:
            await connection.run()
        finally:
            if self.connections.get(node) is connection:
                del self.connections[node]
            log.debug("a hub's tunnel has ended", node=node, why=connection.failure)

    async def serve(self, asked: Stream) -> None:
        """Joins an egress proxy's stream to a new one to that node's hub. Raises RefusedError."""
        try:
            opened = await self._open(asked)
        except RefusedError as refusal:
            self.answers[refusal.code] += 1
            raise
        self.answers[200] += 1
        asked.accept()
        await splice(asked, opened)

    async def _open(self, asked: Stream) -> Stream:
        deadline = now() + RETURN_SECONDS

        def live() -> TunnelConnection | None:
            found = self.connections.get(asked.node)
            return found if found and not found.failure else None

        while await self._changed.until(live, deadline - now()) and not asked.failure:
            connection = live()
            assert connection
            try:
                return await connection.open(asked.node, asked.port)
            except LinkError as error:
                if not connection.failure:
                    raise RefusedError(502, f"its hub gave no answer: {error}") from None
            except RefusedError as refusal:
                if refusal.code == SILENT:
                    raise RefusedError(SILENT, "it is offline: its hub has stopped answering") from None
                raise
        raise RefusedError(NOT_HERE, "its hub is not connected to this gateway")
