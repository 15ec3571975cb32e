"""Leader election on a coordination.k8s.io Lease, which client-go's electors can share.

A lease has run out when it has not changed for its duration by our own monotonic clock. The times written in it
are only for people to read, so machines need not agree on the time of day.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil

from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ApiError, describe, suppress_codes
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import now

_RELEASE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class LeaseTimings:
    """The election's periods in seconds, with the meanings that they have in client-go's `LeaderElectionConfig`."""

    duration: float = 15.0
    renew_deadline: float = 10.0
    retry_period: float = 2.0

    def __post_init__(self) -> None:
        if not self.duration > self.renew_deadline > 1.2 * self.retry_period:
            raise ValueError("the lease must outlast the renew deadline, and that 1.2 retry periods")


class Candidate:
    """Decides when one contender may take the Lease, and until when it leads. It does no I/O."""

    def __init__(self, identity: str, timings: LeaseTimings) -> None:
        self.identity, self._timings = identity, timings
        self.holder = ""
        self._seen: Object | None = None
        self._seen_at = 0.0
        self._leads_until = float("-inf")

    def leads(self, at: float) -> bool:
        return at < self._leads_until

    def claim(self, spec: Object | None, at: float, stamp: str) -> Object | None:
        """Returns the spec to write over the one just read, or None while another contender holds the Lease.

        `spec` is None if there is no Lease. Deleting a Lease does not stop its holder, so a deleted one must run out
        too.
        """
        if spec is not None and spec != self._seen:
            self._seen, self._seen_at = spec, at
        last = self._seen or {}
        self.holder = last.get("holderIdentity") or ""
        claimed = last | {"leaseDurationSeconds": ceil(self._timings.duration), "renewTime": stamp}
        if self.holder == self.identity:
            return claimed
        self.resign()
        if self.holder and at < self._seen_at + (last.get("leaseDurationSeconds") or self._timings.duration):
            return None
        transitions = last.get("leaseTransitions", 0) + 1 if last else 0
        return claimed | {"holderIdentity": self.identity, "acquireTime": stamp, "leaseTransitions": transitions}

    def won(self, asked_at: float) -> None:
        """Records a successful write. The term counts from before it was sent, since no rival saw it earlier."""
        self.holder, self._leads_until = self.identity, asked_at + self._timings.renew_deadline

    def resign(self) -> None:
        self._leads_until = float("-inf")


class LeaderElection:
    """Competes for a Lease and keeps renewing it, like client-go's `LeaderElector`."""

    def __init__(self, client: ApiClient, namespace: str, name: str, identity: str, timings: LeaseTimings) -> None:
        """`identity` must differ between processes, also between two runs on one machine."""
        self._client, self._name, self._timings = client, name, timings
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._candidate = Candidate(identity, timings)
        self.problem = ""
        self.on_change: Callable[[], None] = lambda: None

    @property
    def leading(self) -> bool:
        """Whether this process leads. Check it before each write.

        It turns false by the clock alone, even if this process was paused.
        """
        return self._candidate.leads(now())

    @property
    def holder(self) -> str:
        return self._candidate.holder

    async def run(self) -> None:
        led = False
        while True:
            earlier = self.problem
            try:
                async with self._client.within(self._timings.renew_deadline):
                    lapsed = await self._contend()
                self.problem = ""
            except PEER_ERRORS as error:
                lost_race = isinstance(error, ApiError) and error.code == 409
                lapsed, self.problem = False, "" if lost_race else f"cannot take the lease: {describe(error)}"
            if lapsed or led != self.leading:
                log.info("leading" if self.leading else "no longer leading", lease=self._name)
            if lapsed or (led, earlier) != (self.leading, self.problem):
                self.on_change()
            led = self.leading
            await asyncio.sleep(self._timings.retry_period)

    async def release(self) -> None:
        """Gives up the Lease, so that a standby takes over at once.

        Call it after `run` and the leader's work have ended.
        """
        self._candidate.resign()
        with contextlib.suppress(*PEER_ERRORS):
            async with self._client.within(_RELEASE_SECONDS):
                # A renewal that was cancelled may still land between our read and our write.
                while (lease := await self._read()) and lease["spec"].get("holderIdentity") == self._candidate.identity:
                    lease["spec"] |= {"holderIdentity": "", "leaseDurationSeconds": 1}
                    with suppress_codes(ApiError, 409):
                        await self._client.call("PUT", f"{self._leases}/{self._name}", lease)

    async def _contend(self) -> bool:
        """Tries once to take or renew the Lease. Returns True if that made this process leader when it was not."""
        lease = await self._read()
        asked_at, stamp = now(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = self._candidate.claim(lease.get("spec", {}) if lease else None, asked_at, stamp)
        if spec is None:
            return False
        if lease:
            await self._client.call("PUT", f"{self._leases}/{self._name}", lease | {"spec": spec})
        else:
            await self._client.call("POST", self._leases, {"metadata": {"name": self._name}, "spec": spec})
        lapsed = not self.leading
        self._candidate.won(asked_at)
        return lapsed

    async def _read(self) -> Object | None:
        with suppress_codes(ApiError, 404):
            return await self._client.call("GET", f"{self._leases}/{self._name}")
        return None
