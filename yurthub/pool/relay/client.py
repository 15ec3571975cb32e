"""Switches to a neighbour's link while this hub's own is down, and back again."""

from __future__ import annotations

import asyncio
import random
import ssl
from functools import lru_cache

from kubewire.client.dial import Hop
from kubewire.errors import PEER_ERRORS, describe
from kubewire.pki.pem import KeyPair
from kubewire.pki.tls import client_context
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, TaskOwner, first_of, now
from poolapi.protocol import RelayStatus
from yurthub.config import Settings
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.relay.roster import RelayRoster
from yurthub.upstream.client import CloudClient
from yurthub.upstream.health_check import require_working
from yurthub.upstream.link import Link

_MOST_TRIED = 8
_STAGGER_SECONDS = 1.0
_LONGEST_REST = 30.0
_ANSWER_SECONDS = 10.0
_STEADY_SECONDS = 300.0
_MOST_DOUBLINGS = 3


@lru_cache(maxsize=1)
def _context(own: KeyPair | None) -> ssl.SSLContext:
    return client_context(None, own, verify=False)  # the hop's fingerprint is checked instead


class RelayClient:
    """Finds a neighbour whose link works, routes the cloud client through it, and returns when its own link works.

    Routes are tested on separate connections, so the hub keeps serving offline undisturbed until one works.
    """

    def __init__(
        self,
        settings: Settings,
        roster: RelayRoster,
        coordinators: Coordinators,
        cloud: CloudClient,
        link: Link,
        changed: Signal,
    ) -> None:
        self._settings, self._roster, self._coordinators = settings, roster, coordinators
        self._cloud, self._link, self._changed = cloud, link, changed
        self._own_problem = self._refusals = ""
        self._returned_at, self._relapses = float("-inf"), 0
        self.attempts = 0

    @property
    def via(self) -> str | None:
        return self._cloud.hop.name if self._cloud.hop else None

    @property
    def problem(self) -> str:
        return f"{self.reason}: {self._own_problem}" if self.via else ""

    @property
    def reason(self) -> str:
        if self.via:
            return f"this hub reaches the cloud through {self.via}, because its own link is down"
        if not self._link.down:
            return "this hub uses its own link"
        if not self._roster.offers:
            return "this hub's link is down, and no neighbour offers one"
        return f"this hub's link is down, and no neighbour's has worked yet: {self._refusals or 'trying'}"

    async def run(self) -> None:
        link, cloud, backoff = self._link, self._cloud, Backoff(1, _LONGEST_REST)
        while True:
            hop = await self._find()
            self._own_problem = link.problem.partition(": ")[2] or link.problem
            log.warning("reaching the cloud through a neighbour", neighbour=hop.name)
            began = now()
            self._relapses = self._relapses + 1 if began < self._returned_at + _STEADY_SECONDS else 0
            cloud.disconnect("the link to the cloud is down")
            cloud.go_through(hop)
            link.check()
            await first_of(self._until_own_link_works(), self._until_failed(began))
            cloud.go_through(None)
            link.check()
            if link.down:
                log.info("no longer going through a neighbour", neighbour=hop.name, why=link.problem)
            else:
                log.info("back on this hub's own link")
                self._returned_at = now()
                # Let requests in flight finish, then end the watches, which would use the neighbour's link for minutes.
                await self._changed.until(lambda: link.down, self._settings.heartbeat_interval_seconds)
            cloud.leave(hop, "the hub has gone back to its own link")
            if link.confirmed_at > began + _LONGEST_REST or not link.down:
                backoff.reset()
            else:
                await self._changed.until(lambda: not link.down, backoff.delay())

    async def _until_failed(self, since: float) -> None:
        await self._changed.until(lambda: self._link.down and self._link.failed_at > since)

    async def _find(self) -> Hop:
        link, roster, backoff = self._link, self._roster, Backoff(1, _LONGEST_REST)

        def cut_off() -> bool:
            return link.down and link.confirmed_at < link.failed_at

        while True:
            self._refusals = ""
            backoff.reset()
            await self._changed.until(cut_off)
            while cut_off():
                offers = roster.offers
                if offers and (hop := await self._first_that_works(offers)) and cut_off():
                    return hop
                rest = backoff.delay() if offers else None
                await self._changed.until(lambda: roster.offers != offers or not cut_off(), rest)  # noqa: B023
                if roster.offers.keys() - offers.keys():
                    # A neighbour's link that has just come back is likely to be this hub's too.
                    backoff.reset()
                    link.check()
                    await self._changed.until(lambda: not cut_off(), self._settings.heartbeat_timeout_seconds)

    async def _first_that_works(self, offers: dict[str, RelayStatus]) -> Hop | None:
        """Tests the neighbours' links, and returns the first that works.

        The tests overlap, since a neighbour behind the same dead link goes on offering it for some seconds.
        """
        chosen = random.sample(sorted(offers), min(len(offers), _MOST_TRIED))
        refusals: list[str] = []

        async def attempt(node: str, after: float) -> Hop | None:
            await asyncio.sleep(after)
            note = offers[node]
            hop = Hop(node, note.host, note.port, note.fingerprint, self._own_context)
            self.attempts += 1
            if why := await self._why_not(hop):
                refusals.append(why)
                return None
            return hop

        tasks = TaskOwner()
        try:
            attempts = [tasks.spawn(attempt(node, turn * _STAGGER_SECONDS)) for turn, node in enumerate(chosen)]
            for ended in asyncio.as_completed(attempts):
                if hop := await ended:
                    return hop
        finally:
            await tasks.close()
        self._refusals = "; ".join(sorted(refusals))
        return None

    def _own_context(self) -> ssl.SSLContext:
        credential = self._coordinators.credential
        return _context(credential.key_pair if credential else None)

    async def _until_own_link_works(self) -> None:
        """Waits until the hub's own link has passed enough checks in a row.

        A link that failed again soon after the last return has to pass more.
        """
        settings, successes = self._settings, 0
        while successes < settings.heartbeat_healthy_threshold << min(self._relapses, _MOST_DOUBLINGS):
            await asyncio.sleep(settings.heartbeat_interval_seconds)
            why = await self._why_not(None)
            successes = 0 if why else successes + 1
            self._own_problem = why or "it answers again, and is being watched before it is used"

    async def _why_not(self, hop: Hop | None) -> str:
        session = self._cloud.session_through(hop)
        try:
            async with asyncio.timeout(session.dial_seconds + _ANSWER_SECONDS):
                await require_working(self._cloud, session)
        except (*PEER_ERRORS, TimeoutError) as error:
            return describe(error) or "it failed"
        finally:
            await session.close()
        return ""
