"""This hub's place in the pool: what it knows of it, what it reports to it, and whether it leads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

import structlog

from coordinator.client import PoolClient
from coordinator.protocol import Campaign, FeedState, Fence, Head, Report, View
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.resources import Resource
from kubewire.tasks import Backoff, Signal, now
from yurthub.config import Settings
from yurthub.election import Action, Election
from yurthub.link import Link
from yurthub.source_choice import Contact, PoolFacts

log = structlog.get_logger()

_MISSED_REPORTS = 3
_FAREWELL_SECONDS = 1.0

Needs = Callable[[], tuple[tuple[str, ...], dict[str, FeedState]]]
"""The resources that this node's clients read, and how each that it publishes is doing."""


class Membership:
    def __init__(self, client: PoolClient, settings: Settings, link: Link, changed: Signal) -> None:
        self.client = client
        self._settings, self._link, self._changed = settings, link, changed
        self._election = Election(
            settings.node_name,
            candidate=settings.leader_elect,
            renew_deadline=settings.leader_elect_renew_deadline,
        )
        self.contact = Contact.PENDING
        self.view: View | None = None
        """None unless contact is made."""
        self.reason = "the coordinator has not answered yet"

    @property
    def fence(self) -> Fence | None:
        """While this hub leads."""
        return self._election.fence if self.view and self._election.leads(now()) else None

    @property
    def role(self) -> str:
        return "leader" if self.fence else "follower" if self.view else "standalone"

    @property
    def leader(self) -> str | None:
        if self.fence:
            return self._settings.node_name
        return self.view.leader.node if self.view and self.view.leader else None

    def head(self, resource: Resource) -> Head | None:
        return self.view.heads.get(str(resource)) if self.view else None

    def facts(self, resource: Resource) -> PoolFacts:
        feed = self.view.feed(str(resource)) if self.view else FeedState.UNLED
        return PoolFacts(self.contact, bool(self.fence), feed, self.head(resource), not self._link.down)

    async def follow_view(self) -> None:
        period = self._settings.leader_elect_retry_period
        backoff = Backoff(min(0.1, period), period)
        while True:
            try:
                view = await self.client.view(self.view.tag if self.view else "", period)
            except PEER_ERRORS as error:
                reason = f"the coordinator cannot be used: {error}"
                if reason != self.reason:
                    log.warning("the coordinator cannot be used", error=str(error))
                if self.view:
                    self.client.session.disconnect("the coordinator stopped answering")
                self.contact, self.view, self.reason = Contact.LOST, None, reason
                self._changed.notify()
                await asyncio.sleep(backoff.delay())
                continue
            if not self.view:
                log.info("joined the pool", coordinator=str(self.client.session.endpoint))
            self.contact, self.view = Contact.MADE, view
            backoff.reset()
            self._changed.notify()

    async def take_part(self, needs: Needs) -> None:
        """Each round is one step of the election and one report. News starts a round early."""

        def situation() -> object:
            return self.view and (self.view.store, self.view.leader, self._link.healthy, needs())

        while True:
            await self._changed.until(lambda: self.view)
            assert self.view
            began, before = now(), situation()
            try:
                await self._elect(self.view)
                await self.client.report(self._report(needs))
            except PEER_ERRORS as error:
                log.debug("the coordinator did not take a report", error=str(error))
            self._changed.notify()
            due = began + self._settings.leader_elect_retry_period
            await self._changed.until(lambda before=before: situation() != before, due - now())  # type: ignore[misc]

    async def leave(self) -> None:
        """Hands the lease over at once. If that fails, it ends by itself."""
        with contextlib.suppress(*PEER_ERRORS, TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                if self.view and self._election.fence:
                    await self.client.release(self._election.fence)
                if self.view:
                    await self.client.leave()

    async def _elect(self, view: View) -> None:
        election, asked_at = self._election, now()
        step = election.step(asked_at, view.leader, cloud_healthy=self._link.healthy)
        self.reason = step.reason
        try:
            if step.action is Action.ACQUIRE:
                campaign = Campaign(self._settings.leader_elect_lease_duration, election.may_reclaim)
                election.granted(await self.client.acquire(campaign), asked_at)
                log.info("leading the pool")
            elif step.action is Action.RENEW and election.fence:
                await self.client.renew(election.fence)
                election.granted(election.fence, asked_at)
            elif step.action is Action.RELEASE and election.fence:
                await self.client.release(election.fence)
                election.ended()
                log.info("no longer leading the pool", why=step.reason)
        except ApiError as error:
            if error.code != 409:
                raise
            if election.fence:
                log.info("no longer leading the pool", why=error.message)
            election.ended()

    def _report(self, needs: Needs) -> Report:
        wants, feeds = needs()
        seconds = _MISSED_REPORTS * self._settings.leader_elect_retry_period
        if fence := self.fence:
            offers = tuple(map(str, self._settings.pool_scope_resources))
            return Report(seconds, wants, self._link.healthy, fence.lease, offers, feeds)
        return Report(seconds, wants, self._link.healthy)
