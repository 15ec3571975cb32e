"""Sends each of kubelet's renewals through the gateway if that can carry it, and otherwise to the apiserver."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from kubewire.api.negotiation import Encoding
from kubewire.client.messages import BufferedResponse, Request, Response, make_headers
from kubewire.errors import PEER_ERRORS, LinkError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, TaskOwner, now
from poolapi.deltastream import leases, protocol
from yurthub.component import Component
from yurthub.mirrors.gateway import GatewayDialer
from yurthub.node_lease.channel import LeaseChannel
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_PROTOBUF = Encoding.PROTOBUF.value
_OPEN_SECONDS = 30.0
_RENEWALS_PER_CHECK = 5  # so that the check comes just before a quiet connection's ping, and replaces it
_FIRST_REST, _LONGEST_REST = 10.0, 3600.0  # a try that gets as far as a handshake costs kilobytes

Directly = Callable[[], Awaitable[Response]]


class NodeLease(Component):
    """Only a success comes from the gateway. Every refusal and conflict is the apiserver's own answer to the node.

    A renewal that goes to the apiserver outdates the gateway's copy, so a new channel is opened after it.
    """

    def __init__(self, node: str, gateway: GatewayDialer, cloud: CloudClient, link: Link) -> None:
        self._node, self._gateway, self._cloud, self._link = node, gateway, cloud, link
        self._path = leases.lease_path(node)
        self._channel: LeaseChannel | None = None
        self._busy = False
        """Whether a channel is being opened, or is in use."""
        self._backoff, self._rest_until = Backoff(_FIRST_REST, _LONGEST_REST), 0.0
        self._tasks, self._why_not, self._renewals = TaskOwner(), "", 0

    async def close(self) -> None:
        await self._tasks.close()

    def status(self) -> dict[str, Any]:
        return {"nodeLease": {"throughGateway": bool(self._channel and self._channel.is_open)}}

    async def send(self, request: Request, directly: Directly) -> Response:
        """Returns the apiserver's reply to a renewal. Raises LinkError."""
        is_own = request.target.partition("?")[0] == self._path
        if self._busy or not is_own or not isinstance(body := request.body, bytes):
            return await directly()
        if not ((channel := self._channel) and self._reaches_apiserver and channel.can_carry(body)):
            self._drop()
            reply = await directly()
        elif renewed := await self._through_gateway(channel, body):
            return renewed
        else:
            reply = await self._repeat(body, directly)
        is_due = not (self._busy or self._channel) and now() >= self._rest_until
        if reply.status == 200 and is_due and self._reaches_apiserver:
            self._busy, self._rest_until = True, now() + self._backoff.delay()
            self._tasks.spawn(self._open())
        return reply

    @property
    def _reaches_apiserver(self) -> bool:
        """A node that reaches only the gateway could get no new pod, and must not look Ready.

        The gateway's renewals take the heartbeats' place, so only the pings of an open connection still show that.
        """
        link, session = self._link, self._cloud.node_session
        is_pinged = session.http2_offered and session.connected
        return is_pinged and link.is_confirmed and not (link.relayed or self._cloud.refused)

    async def _through_gateway(self, channel: LeaseChannel, body: bytes) -> Response | None:
        self._busy, lease = True, None
        try:
            async with asyncio.timeout(protocol.RENEWAL_SECONDS):
                lease = await channel.renew(body)
        except (*PEER_ERRORS, TimeoutError) as error:
            self._note(error)
            return None
        finally:
            self._busy = False
            if not lease:  # also if kubelet has left, so that the gateway gives up too
                self._drop()
        self._backoff.reset()
        self._rest_until, self._why_not = 0.0, ""
        self._cloud.note_renewal()
        self._renewals += 1
        if not self._renewals % _RENEWALS_PER_CHECK:
            self._tasks.spawn(self._check_apiserver())
        warnings = [(b"warning", each.encode()) for each in lease.warnings if each.isprintable()]
        headers = {"cache-control": "no-cache, private", "content-type": _PROTOBUF}
        return BufferedResponse(200, [*make_headers(headers), *warnings], lease.body)

    async def _check_apiserver(self) -> None:
        """Ours may have lost its etcd while the gateway's has not. `Link` follows up a 5xx or a long wait."""
        with contextlib.suppress(*PEER_ERRORS):
            async with self._cloud.within(_OPEN_SECONDS):
                with await self._cloud.get("/readyz") as reply:
                    await reply.read()

    async def _repeat(self, body: bytes, directly: Directly) -> Response:
        """Sends the apiserver a renewal that the gateway may have written, so that it conflicts with itself."""
        try:
            reply = await directly()
        except LinkError as error:
            raise LinkError(str(error), sent=True) from None
        if reply.status != 409:
            return reply
        with reply:
            conflict = await BufferedResponse.of(reply)
        with contextlib.suppress(*PEER_ERRORS), await self._cloud.get(self._path, _PROTOBUF) as found:
            if leases.same_spec((present := await BufferedResponse.of(found)).body, body):
                return present
        return conflict

    async def _open(self) -> None:
        channel = None
        try:
            async with asyncio.timeout(_OPEN_SECONDS):
                connection = await self._gateway.connection()
                if not await connection.offers(protocol.LEASES):
                    raise LinkError(str(connection.failure or "its release is too old for that"))
                channel = LeaseChannel(connection, self._node, self._cloud.meters.receiver(leases.LEASES, "gateway"))
                await channel.opened()
            self._channel = channel
        except (*PEER_ERRORS, TimeoutError) as error:
            self._note(error)
        finally:
            self._busy = False
            if channel and not self._channel:
                channel.close()

    def _drop(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None

    def _note(self, error: Exception) -> None:
        why = "it is slow" if isinstance(error, TimeoutError) else describe(error)
        if why != self._why_not:
            log.info("renewing kubelet's Lease at the apiserver, not the gateway", why=why)
        self._why_not = why
