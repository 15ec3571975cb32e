"""Which mirrors this hub keeps: those that its clients read and, while it leads, those that the pool reads."""

from __future__ import annotations

import asyncio
from collections import Counter

import structlog

from kubewire.resources import Resource
from kubewire.tasks import Owner, now
from yurthub.membership import Needs
from yurthub.publisher import Publisher
from yurthub.share import Share, Surroundings

log = structlog.get_logger()


class Shares:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self.running: dict[Resource, Share] = {}
        self.publishers: dict[Resource, Publisher] = {}
        self._jobs: dict[Share | Publisher, asyncio.Task[None]] = {}
        self._tasks = Owner()
        around.restores.on_restore.append(self._forget_history)

    def use(self, resource: Resource, *, start: bool) -> Share | None:
        """For a client of this node. One get is not worth a whole list, so not every read starts a mirror."""
        if resource not in self._around.scope:
            return None
        share = self.running.get(resource) or (self._start(resource) if start else None)
        if share:
            news = not self._in_use(share)
            share.used_at = now()
            if news:
                self._around.changed.notify()
        return share

    def needs(self) -> Needs:
        wants = tuple(str(resource) for resource, share in self.running.items() if self._in_use(share))
        feeds = {str(resource): publisher.state for resource, publisher in self.publishers.items()}
        held = {str(resource): share.served.mirror.epoch for resource, share in self.running.items() if share.proven}
        return Needs(wants, tuple(map(str, self._around.scope.resources)), feeds, held)

    def traffic(self) -> dict[str, dict[str, int]]:
        """For each resource that has been mirrored: its bytes on the link, and those sent to clients."""
        meters = self._around.meters
        delivered = meters.delivered + Counter(
            {each: share.served.bytes_served for each, share in self.running.items()}
        )
        return {
            str(each): {"linkBytes": meters.link_bytes(each), "deliveredBytes": delivered[each]}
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
            await self._around.changed.wait(min(self._around.settings.mirror_idle_timeout / 4, 10))

    def _in_use(self, share: Share) -> bool:
        return now() - share.used_at < self._around.settings.mirror_idle_timeout

    def _reconcile(self) -> None:
        around, membership = self._around, self._around.membership
        fence = membership.fence if membership else None
        wanted = membership.view.wanted if membership and membership.view and fence else ()
        for resource in dict.fromkeys([*around.scope.resources, *self.running]):
            share, publisher = self.running.get(resource), self.publishers.get(resource)
            if share and share.served.watchers:
                share.used_at = now()
            needed = resource in around.scope and ((share and self._in_use(share)) or str(resource) in wanted)
            used_at = share.used_at if share else None
            # A job ends by itself only through a bug, which its owner has logged. Begin afresh.
            if share and (self._jobs[share].done() or not needed):
                log.info("stopping a mirror", resource=str(resource))
                self._jobs.pop(self.running.pop(resource)).cancel()
                share = None
            if not share and needed:
                share = self._start(resource)
                share.used_at = share.used_at if used_at is None else used_at
            if publisher and (self._jobs[publisher].done() or (publisher.share, publisher.fence) != (share, fence)):
                self._jobs.pop(self.publishers.pop(resource)).cancel()
                publisher = None
            if not publisher and share and membership and fence:
                publisher = self.publishers[resource] = Publisher(share, membership.coordinators, fence, around.changed)
                self._jobs[publisher] = self._tasks.spawn(publisher.run())

    def _start(self, resource: Resource) -> Share:
        share = self.running[resource] = Share(resource, self._around)
        self._jobs[share] = self._tasks.spawn(share.run())
        return share
