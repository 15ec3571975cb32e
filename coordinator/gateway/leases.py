"""Renews a node's Lease each time that its kubelet asks, which costs the link a fifth of the request to the apiserver.

A hub sends only a time. The gateway writes back the Lease as it last had it from the apiserver, with that `renewTime`
and on condition of its resourceVersion. So a hub can change no other field, and no other Lease.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from coordinator.gateway.reviews import AccessReviews, Peer
from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import is_dns_subdomain
from kubewire.client.apiclient import ApiClient
from kubewire.client.messages import Response
from kubewire.errors import ApiError, LinkError, WireError, describe, forbidden, too_many_requests, unavailable
from kubewire.runtime.tasks import first_of, now
from poolapi.contract import NODE_PREFIX, NODES_GROUP
from poolapi.deltastream import leases
from poolapi.deltastream.protocol import RENEWAL_SECONDS, HoldLease, Lease, Message, Renew, Renewed
from poolapi.site_leases import NODE_LEASES

_PROTOBUF = Encoding.PROTOBUF.value
_LARGEST_LEASE = 8 * limits.KIB
_READ_SECONDS = 10.0
_LONGEST_WAIT = 600.0  # in which two clocks drift apart by far less than RENEWAL_SECONDS

Send = Callable[[list[Message]], Awaitable[object]]


class LeaseRenewals:
    """Serves the channels on which hubs pass on their kubelets' renewals. It never writes a Lease unasked."""

    def __init__(self, client: ApiClient, reviews: AccessReviews, most: int) -> None:
        """`most` limits the Leases held. Each keeps a connection open, and pools' leaders need those more."""
        self._client, self._reviews, self._most = client, reviews, most
        self.held = self.renewals = 0

    async def serve(self, peer: Peer, asked: HoldLease, renewals: asyncio.Queue[Renew], send: Send) -> None:
        """Serves one channel, until it raises the ApiError with which to end it."""
        if peer.user != NODE_PREFIX + asked.node or NODES_GROUP not in peer.groups or not is_dns_subdomain(asked.node):
            raise forbidden(f"{peer.user} is not the node of that Lease")
        if self.held >= self._most:
            raise too_many_requests(f"the gateway already holds {self._most} Leases")

        async def require() -> None:
            for verb in ("get", "update"):
                await self._reviews.require_object(peer, leases.LEASES, NODE_LEASES, asked.node, verb)

        self.held += 1
        try:
            await require()
            await first_of(
                self._renew_when_asked(peer, asked, renewals, send), self._reviews.until_revoked(peer, require)
            )
        except (LinkError, WireError) as error:
            raise unavailable(f"the gateway cannot reach the Lease: {describe(error)}") from None
        finally:
            self.held -= 1

    async def _renew_when_asked(self, peer: Peer, asked: HoldLease, renewals: asyncio.Queue[Renew], send: Send) -> None:
        path = leases.lease_path(asked.node)
        async with self._client.within(_READ_SECONDS):
            held = await _read(asked.channel, await self._client.get(path, _PROTOBUF))
        answer: Message = held
        while True:
            answered_at = now()
            await send([answer])
            renew = await renewals.get()
            peer.require_valid()
            body = leases.with_renew_time(held.body, renew.renew_time)
            async with self._client.within(_time_left(renew, answered_at)):
                target = f"{path}?fieldManager={leases.MANAGER}&timeout={RENEWAL_SECONDS:g}s"
                reply = await self._client.open("PUT", target, body, accept=_PROTOBUF, content_type=_PROTOBUF)
                held = await _read(asked.channel, reply)
            self.renewals += 1
            stamps = leases.stamps(held.body)
            is_usual = not held.warnings and leases.with_stamps(body, *stamps) == held.body
            answer = Renewed(asked.channel, *stamps) if is_usual else held


def _time_left(renew: Renew, answered_at: float) -> float:
    """Returns how long the renewal may still take. Raises ApiError if it is too late for it.

    The hub counts `waited` from when our last answer reached it. So by our own clock, kubelet asked no earlier than
    that long after the answer left, whatever the link has held back since.
    """
    asked_at = min(answered_at + min(renew.waited_ms / 1000, _LONGEST_WAIT), now())
    if (left := asked_at + RENEWAL_SECONDS - now()) <= 0:
        raise ApiError(408, "Timeout", f"kubelet may have asked for this renewal over {RENEWAL_SECONDS:g}s ago")
    return left


async def _read(channel: int, reply: Response) -> Lease:
    with reply:
        return Lease(channel, await reply.read(_LARGEST_LEASE), tuple(reply.header_values("warning")))
