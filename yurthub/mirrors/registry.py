"""Which mirrors this hub keeps: those that its clients read and, while it leads, those that the pool reads."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import structlog

from kubewire.api.resources import Resource
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Owner, Signal, now
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.restores import RestoreDetector
from yurthub.mirrors.controller import Share
from yurthub.mirrors.publisher import Publisher
from yurthub.mirrors.scope import Scope
from yurthub.pool.membership import Membership, Needs
from yurthub.upstream.meters import Meters

log = structlog.get_logger()


class Shares(Component):
    essential = True

    def __init__(
        self,
        settings: Settings,
        scope: Scope,
        membership: Membership | None,
        restores: RestoreDetector,
        meters: Meters,
        make_controller: Callable[[Resource], Share],
    ) -> None:
        self.scope, self._membership, self._meters, self._make_controller = scope, membership, meters, make_controller
        self._idle_seconds = settings.mirror_idle_timeout
        self.changed = Signal()
        """Notified when the scope changes, a mirror comes into use, or one changes its state."""
        self._wake = Signal(self.changed)
        self._served_by_stopped: Counter[Resource] = Counter()
        self.running: dict[Resource, Share] = {}
        self.publishers: dict[Resource, Publisher] = {}
        self._jobs: dict[Share | Publisher, asyncio.Task[None]] = {}
        self._tasks = Owner()
        restores.on_restore.append(self._forget_history)
        scope.on_change.append(self.changed.notify)
        if membership:
            self._wake.follow(membership.changed)
            membership.needs = self.needs
            membership.news.follow(self.changed)

    def loops(self) -> Loops:
        return {"the starting and stopping of mirrors": self.manage}

    def status(self) -> dict[str, Any]:
        resources = {str(resource): share.status() for resource, share in self.running.items()}
        return {"traffic": self.traffic(), "resources": resources}

    def problems(self) -> Iterator[str]:
        for resource, share in self.running.items():
            publisher = self.publishers.get(resource)
            if problem := share.problem or (publisher and publisher.problem):
                yield f"{resource}: {problem}"
        detours = dict.fromkeys(share.gateway_problem for share in self.running.values())
        yield from (f"the gateway is not used: {each}" for each in detours if each)

    def metrics(self) -> Iterator[Metric]:
        served = [(resource, each["deliveredBytes"]) for resource, each in self.traffic().items()]
        yield counter("yurthub_mirror_served_bytes", "Body bytes sent to clients from a mirror.", served, "resource")
        objects = [(resource, len(share.served.mirror)) for resource, share in self.running.items()]
        yield gauge("yurthub_mirror_objects", "Objects in a mirror.", objects, "resource")
        live = [(resource, share.source, share.live) for resource, share in self.running.items()]
        yield gauge("yurthub_mirror_live", "1 while the cloud's events reach a mirror.", live, "resource", "source")

    def use(self, resource: Resource, *, start: bool) -> Share | None:
        """For a client of this node. One get is not worth a whole list, so not every read starts a mirror."""
        if resource not in self.scope:
            return None
        share = self.running.get(resource) or (self._start(resource) if start else None)
        if share:
            news = not self._in_use(share)
            share.used_at = now()
            if news:
                self.changed.notify()
        return share

    def needs(self) -> Needs:
        wants = tuple(str(resource) for resource, share in self.running.items() if self._in_use(share))
        feeds = {str(resource): publisher.state for resource, publisher in self.publishers.items()}
        held = {str(resource): share.served.mirror.epoch for resource, share in self.running.items() if share.proven}
        return Needs(wants, tuple(map(str, self.scope.resources)), feeds, held)

    def traffic(self) -> dict[str, dict[str, int]]:
        """For each resource that has been mirrored: its bytes on the link, and those sent to clients."""
        delivered = self._served_by_stopped + Counter(
            {each: share.bytes_served for each, share in self.running.items()}
        )
        return {
            str(each): {"linkBytes": self._meters.link_bytes(each), "deliveredBytes": delivered[each]}
            for each in dict.fromkeys([*self.running, *delivered])
        }

    def _forget_history(self) -> None:
        for share in self.running.values():
            share.forget_history()

    def end_watches(self) -> None:
        for share in self.running.values():
            share.served.close()

    async def close(self) -> None:
        await self._tasks.close()

    async def manage(self) -> None:
        while True:
            self._reconcile()
            await self._wake.wait(min(self._idle_seconds / 4, 10))

    def _in_use(self, share: Share) -> bool:
        return now() - share.used_at < self._idle_seconds

    def _reconcile(self) -> None:
        membership = self._membership
        fence = membership.fence if membership else None
        wanted = membership.view.wanted if membership and membership.view and fence else ()
        for resource in dict.fromkeys([*self.scope.resources, *self.running]):
            share, publisher = self.running.get(resource), self.publishers.get(resource)
            if share and share.served.watchers:
                share.used_at = now()
            needed = resource in self.scope and ((share and self._in_use(share)) or str(resource) in wanted)
            used_at = share.used_at if share else None
            # A job ends by itself only through a bug, which its owner has logged. Begin afresh.
            if share and (self._jobs[share].done() or not needed):
                log.info("stopping a mirror", resource=str(resource))
                self._jobs.pop(self.running.pop(resource)).cancel()
                self._served_by_stopped[resource] += share.bytes_served
                share = None
            if not share and needed:
                share = self._start(resource)
                share.used_at = share.used_at if used_at is None else used_at
            if publisher and (self._jobs[publisher].done() or (publisher.share, publisher.fence) != (share, fence)):
                self._jobs.pop(self.publishers.pop(resource)).cancel()
                publisher = None
            if not publisher and share and membership and fence:
                publisher = self.publishers[resource] = Publisher(share, membership.coordinators, fence)
                self._jobs[publisher] = self._tasks.spawn(publisher.run())

    def _start(self, resource: Resource) -> Share:
        share = self.running[resource] = self._make_controller(resource)
        self.changed.follow(share.changed)
        self._jobs[share] = self._tasks.spawn(share.run())
        return share
