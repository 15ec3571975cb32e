"""The egress proxy's connections to the gateways."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from coordinator.egress.cluster import Address, ClusterView
from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.client.kubeconfig import Kubeconfig
from kubewire.errors import ConfigError, LinkError
from kubewire.pki.pem import Pem
from kubewire.pki.tls import client_context
from kubewire.runtime.tasks import SingleFlight, TaskOwner
from poolapi.tunnel.connection import NOT_HERE, REFUSE_SECONDS, SILENT, RefusedError, Stream, TunnelConnection
from poolapi.tunnel.names import SERVER_NAME

_MOST_STREAMS = 8192
_KEEP_ALIVE_SECONDS = 30.0
_FIRST_LIST_SECONDS = 3.0
_UNREACHABLE = 503


class Gateways:
    """Finds a node's hub by asking every gateway at once, and takes the first stream that the hub itself accepts.

    A gateway that is down, or that still holds a hub's dead connection, therefore delays nothing.
    """

    def __init__(self, cluster: ClusterView, credential: Callable[[], Kubeconfig]) -> None:
        """`credential` is read for each new connection, and raises ConfigError."""
        self._cluster, self._credential = cluster, credential
        self._connections: dict[Address, TunnelConnection] = {}
        self._dials: SingleFlight[TunnelConnection] = SingleFlight()
        self._tasks = TaskOwner()

    async def close(self) -> None:
        await self._dials.close()
        await self._tasks.close()

    async def open(self, node: str, port: int) -> Stream:
        """Raises RefusedError."""
        await self._cluster.changed.until(lambda: self._cluster.has_read_all, _FIRST_LIST_SECONDS)
        if not self._cluster.gateways:
            why = "; ".join(self._cluster.problems()) or "no gateway is running"
            raise RefusedError(_UNREACHABLE, f"node {node} is reached through a gateway, and {why}")
        tasks, winner, refusals = TaskOwner(), None, []
        attempts = [tasks.spawn(self._ask(each, node, port)) for each in self._cluster.gateways]
        try:
            for attempt in asyncio.as_completed(attempts):
                if isinstance(outcome := await attempt, Stream):
                    return (winner := outcome)
                refusals.append(outcome)
                if outcome.code not in (NOT_HERE, SILENT, _UNREACHABLE):
                    break  # the hub has been found
        finally:
            tasks.cancel()
            for each in attempts:
                each.add_done_callback(lambda done: _close_unless(done, winner))
        raise _explain(node, refusals)

    async def _ask(self, gateway: Address, node: str, port: int) -> Stream | RefusedError:
        connection = self._connections.get(gateway)
        try:
            if not connection or connection.failure:
                connection = await self._dials.join(gateway, lambda: self._dial(gateway))
            return await connection.open(node, port)
        except RefusedError as refusal:
            if refusal.code != SILENT or not connection or not connection.is_silent:
                return refusal
            return RefusedError(_UNREACHABLE, f"{Endpoint(*gateway)}: {refusal}")
        except (ConfigError, LinkError) as error:
            return RefusedError(_UNREACHABLE, str(error))

    async def _dial(self, gateway: Address) -> TunnelConnection:
        if not (tunnel := self._cluster.tunnel):
            raise LinkError("the tunnel has been turned off")
        authority = Pem("the tunnel's CA in the chart's settings", tunnel.ca.encode())
        context = client_context(authority, self._credential().key_pair)
        channel = await dial(Endpoint(*gateway, server_name=SERVER_NAME), context, Traffic(), REFUSE_SECONDS)
        connection = self._connections[gateway] = TunnelConnection(channel, _MOST_STREAMS)
        connection.keep_alive = _KEEP_ALIVE_SECONDS

        def forget(_: object) -> None:
            if self._connections.get(gateway) is connection:
                del self._connections[gateway]

        self._tasks.spawn(connection.run()).add_done_callback(forget)
        return connection


def _close_unless(attempt: asyncio.Task[Stream | RefusedError], winner: Stream | None) -> None:
    if not attempt.cancelled() and isinstance(opened := attempt.result(), Stream) and opened is not winner:
        opened.close()


def _explain(node: str, refusals: list[RefusedError]) -> RefusedError:
    """Returns the most telling of the gateways' answers."""
    unreachable = [each for each in refusals if each.code == _UNREACHABLE]
    if len(unreachable) == len(refusals):
        return RefusedError(_UNREACHABLE, f"node {node} is reached through a gateway, and none answers: {refusals[0]}")
    if found := [each for each in refusals if each.code not in (NOT_HERE, _UNREACHABLE)]:
        return RefusedError(found[-1].code, f"node {node}: {found[-1]}")
    others = f"; one gateway could not be asked: {unreachable[0]}" if unreachable else ""
    return RefusedError(
        _UNREACHABLE, f"node {node} is offline, or its hub is stopped or cannot reach the gateway{others}"
    )
