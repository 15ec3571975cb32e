"""Takes part in the pool: runs the election, and sends this hub's reports to the coordinator."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, gauge
from kubewire.runtime.program import release
from kubewire.runtime.tasks import Signal, now
from poolapi.protocol import (
    NEWEST,
    FeedState,
    Fence,
    ImagePort,
    LeaseRequest,
    MemberReport,
    PoolView,
    RelayStatus,
    ResourceHead,
)
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.election import Action, Election, LeaseFacts, LinkFacts, Step
from yurthub.pool.facts import PoolFacts
from yurthub.pool.lifeline import keep_lifeline
from yurthub.upstream.link import Link

_MISSED_REPORTS = 3
_FAREWELL_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class MirrorNeeds:
    """What the mirror registry contributes to this hub's report to the coordinator."""

    wants: tuple[str, ...]
    """The resources that this node's clients read."""
    offers: tuple[str, ...]
    """The resources that this hub would publish as the leader."""
    feeds: dict[str, FeedState]
    held: dict[str, str]
    """The epoch of each of this hub's filled mirrors, by resource."""
    awaits: dict[str, int] = field(default_factory=dict)


def _metrics(leads: bool, has_coordinator: bool) -> Iterator[Metric]:
    yield gauge("yurthub_leader", "1 while this hub leads its pool.", leads)
    yield gauge("yurthub_coordinator_healthy", "1 while the coordinator answers.", has_coordinator)


class NoPool(Component):
    """Stands in for `Membership` in the status and metrics of a hub that uses no coordinator."""

    def status(self) -> dict[str, Any]:
        return {"role": "standalone", "reason": "this hub uses no coordinator", "leader": None, "coordinator": None}

    def metrics(self) -> Iterator[Metric]:
        return _metrics(False, False)


class Membership(Component):
    """This hub's membership of the pool: it carries out the election's steps, and reports to the coordinator."""

    def __init__(self, coordinators: Coordinators, settings: Settings, link: Link) -> None:
        self.coordinators = coordinators
        self._settings, self._link = settings, link
        self.changed = Signal(coordinators.changed)
        """Notified when the view changes, and after each step of the election."""
        self.report_changed = Signal(coordinators.changed, link.changed)
        """Wakes `take_part`, which starts a round early if the report has changed.

        Whoever sets `needs`, `relay_status` or `image_port` must have this signal follow its own.
        """
        self.needs: Callable[[], MirrorNeeds] = lambda: MirrorNeeds((), (), {}, {})
        self._election = Election(
            settings.node_name,
            candidate=settings.leader_elect,
            renew_deadline=settings.leader_elect_renew_deadline,
            gather=3.5 * coordinators.search_interval,
        )
        self._step = Step(Action.NOTHING, "this hub is joining the pool")
        self._last_fed: dict[str, str] = {}
        """For each wanted resource, the generation of the coordinator's copy when it was last seen live."""
        self._release = release()
        self._turn = asyncio.Lock()
        self.relay_status: Callable[[], RelayStatus | None] = lambda: None
        self.image_port: Callable[[], ImagePort | None] = lambda: None

    def loops(self) -> Loops:
        move = partial(self.coordinators.return_to_preferred, self.leave)
        lifeline = partial(keep_lifeline, self.coordinators, lambda: self._election.fence, self.changed)
        return {"the election": self.take_part, "the choice of a coordinator": move, "the leader's lifeline": lifeline}

    def status(self) -> dict[str, Any]:
        coordinator = {"healthy": bool(self.view), "server": self.coordinators.server}
        return {"role": self.role, "reason": self.reason, "leader": self.leader, "coordinator": coordinator}

    def problems(self) -> Iterable[str]:
        return () if self.leader else [self.reason]

    def metrics(self) -> Iterator[Metric]:
        return _metrics(bool(self.fence), bool(self.view))

    @property
    def view(self) -> PoolView | None:
        return self.coordinators.view

    @property
    def fence(self) -> Fence | None:
        """The fencing token of this hub's term while it leads, and otherwise None."""
        fence = self._election.fence
        return fence if fence and self.view and fence.store == self.view.store and self._election.leads(now()) else None

    @property
    def role(self) -> str:
        return "leader" if self.fence else "follower" if self.view else "standalone"

    @property
    def reason(self) -> str:
        return self.coordinators.problem or self._step.reason

    @property
    def leader(self) -> str | None:
        if self.fence:
            return self._settings.node_name
        return self.view.leader.node if self.view and self.view.leader else None

    def head(self, resource: str) -> ResourceHead | None:
        return self.view.heads.get(resource) if self.view else None

    def facts(self, resource: str) -> PoolFacts:
        feed = self.view.feed(resource) if self.view else FeedState.UNLED
        return PoolFacts(self.coordinators.contact, bool(self.fence), feed, self.head(resource), not self._link.down)

    async def take_part(self) -> None:
        """Runs rounds for ever, each one step of the election and one report. A change starts a round early."""

        def situation() -> object:
            view, link = self.view, self._link
            heartbeats = view and view.leader_offline and (link.confirmed_at, link.failed_at)
            way = link.healthy, self._yields, self.relay_status(), self.image_port()
            return view and (self._lease_facts(view, self.needs()), way, heartbeats, self._election.fence, self.needs())

        while True:
            await self.report_changed.until(lambda: self.view)
            began, before = now(), situation()
            async with self._turn:
                try:
                    await self._elect(self.needs())
                    await self.coordinators.client.report(self._report(self.needs()))
                except PEER_ERRORS as error:
                    log.debug("the coordinator did not take a report", error=str(error))
            self.changed.notify()
            due = began + (
                self._settings.leader_elect_retry_period if self.leader else self.coordinators.search_interval
            )
            await self.report_changed.until(lambda: situation() != before, due - now())  # noqa: B023

    async def leave(self) -> None:
        """Releases the lease and leaves the pool at once. If that fails, the lease expires by itself."""
        with contextlib.suppress(*PEER_ERRORS, TimeoutError):
            client = self.coordinators.client
            async with asyncio.timeout(_FAREWELL_SECONDS), self._turn:
                if self.view and (fence := self._election.fence):
                    self._election.ended()
                    await client.release(fence)
                if self.view:
                    await client.leave()

    @property
    def _yields(self) -> bool:
        """Whether the election treats this hub as offline: it is relayed, and a hub with its own link could lead."""
        return self._link.relayed and (not self.view or self.view.has_linked_candidate)

    def _lease_facts(self, view: PoolView, needs: MirrorNeeds) -> LeaseFacts:
        if view.leader_heard:
            fed = {name: head.generation for name, head in view.heads.items() if view.feed(name) is FeedState.LIVE}
            self._last_fed = {
                name: generation for name, generation in (self._last_fed | fed).items() if name in view.wanted
            }
        # Any other copy may be too old to resume from. And a rebuilt coordinator does not know yet what is read.
        current = {name for name, head in view.heads.items() if head.generation == self._last_fed.get(name)}
        missing = {*self._last_fed, *view.candidates_hold}.difference(current, needs.held)
        return LeaseFacts(
            view.leader, view.leader_offline, view.has_successor, view.store, bool(missing), not (needs.held or current)
        )

    def can_resume_from(self, resource: str) -> bool:
        """Whether the coordinator has a copy, live or not, that no member knows to be from before a restore."""
        head = self.head(resource)
        return bool(self.view and head and set(self.view.held_epochs.get(resource, ())) <= {head.epoch})

    async def _elect(self, needs: MirrorNeeds) -> None:
        election, link, client, asked_at = self._election, self._link, self.coordinators.client, now()
        if not self.view:
            return
        link_facts = LinkFacts(link.healthy, link.confirmed_at, link.failed_at)
        if self._yields:
            link_facts = LinkFacts(healthy=False, failed_at=asked_at)
        step = self._step = election.step(asked_at, self._lease_facts(self.view, needs), link_facts)
        if step.check_link:
            link.check()
        try:
            if step.action is Action.ACQUIRE:
                campaign = LeaseRequest(self._settings.leader_elect_lease_duration)
                election.granted(await client.acquire(campaign), asked_at)
                log.info("leading the pool")
            elif step.action is Action.RENEW and (fence := election.fence):
                await client.renew(fence)
                election.granted(fence, asked_at)
            elif step.action is Action.RELEASE and (fence := election.fence):
                await client.release(fence)
                election.ended()
                log.info("no longer leading the pool", why=step.reason)
        except ApiError as error:
            if error.code != 409:
                raise
            if election.fence:
                log.info("no longer leading the pool", why=error.message)
            election.ended()

    def _report(self, needs: MirrorNeeds) -> MemberReport:
        settings = self._settings
        seconds = _MISSED_REPORTS * settings.leader_elect_retry_period
        healthy = self._link.healthy and not self._yields
        report = MemberReport(seconds, needs.wants, healthy, candidate=settings.leader_elect, held=needs.held)
        report = replace(report, release=self._release, protocol=NEWEST, relay=self.relay_status())
        report = replace(report, image_port=self.image_port(), awaits=needs.awaits)
        if fence := self.fence:
            return replace(report, lease=fence.lease, offers=needs.offers, feeds=needs.feeds)
        if self.view and self.view.leader and self._step.action is Action.OFFER:
            return replace(report, succeeds=self.view.leader.lease)
        return report
