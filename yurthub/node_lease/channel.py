"""The hub's end of the channel on which the gateway renews this node's Lease."""

from __future__ import annotations

from collections.abc import Callable

from kubewire.errors import WireError
from kubewire.runtime.tasks import now
from poolapi.deltastream import leases
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.protocol import LATEST_TIME, HoldLease, Lease, Renew, Renewed


class LeaseChannel:
    """Holds the Lease as the gateway last had it. After any error, the caller must close it."""

    def __init__(self, connection: GatewayConnection, node: str, on_bytes: Callable[[int], None]) -> None:
        self._connection = connection
        self._subscription = connection.subscribe(lambda channel: HoldLease(channel, node), on_bytes)
        self._lease, self._answered_at = b"", 0.0

    def close(self) -> None:
        self._subscription.close()

    async def opened(self) -> Lease:
        """Waits for the gateway to send the Lease. Raises one of PEER_ERRORS."""
        return await self._answer(b"")

    @property
    def is_open(self) -> bool:
        return not (self._connection.failure or self._subscription.queued)

    def can_carry(self, body: bytes) -> bool:
        """Whether the gateway would write exactly this body, and its answer would not wait behind a list."""
        if not self.is_open or self._connection.mid_frame:
            return False
        try:
            time = leases.renew_time(body)
            return 0 <= time <= LATEST_TIME and leases.with_renew_time(self._lease, time) == body
        except WireError:
            return False

    async def renew(self, body: bytes) -> Lease:
        """Returns the apiserver's reply to a body that it `can_carry`. Raises one of PEER_ERRORS."""
        waited_ms = int((now() - self._answered_at) * 1000)
        self._subscription.send(Renew(self._subscription.channel, waited_ms, leases.renew_time(body)))
        return await self._answer(body)

    async def _answer(self, sent: bytes) -> Lease:
        answer = await self._subscription.next()
        if isinstance(answer, Renewed):
            answer = Lease(answer.channel, leases.with_stamps(sent, answer.version, answer.written_at))
        if not isinstance(answer, Lease):
            raise WireError(f"the gateway sent {type(answer).__name__} for a Lease")
        self._lease, self._answered_at = answer.body, now()
        return answer
