"""Decides which mirrors this hub runs: those that its clients read and, while it leads, those that the pool reads."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from kubewire.api.resources import Resource
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Signal, TaskOwner, now
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.restores import RestoreDetector
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.publisher import Publisher
from yurthub.mirrors.scope import PoolScope
from yurthub.pool.membership import Membership, MirrorNeeds
from yurthub.upstream.meters import LinkMeters


class MirrorRegistry(Component):
    """Starts and stops a `MirrorController` for each resource in demand and, on the leader, a `Publisher` for it."""

    essential = True

    def __init__(
        self,
        settings: Settings,
        scope: PoolScope,
        membership: Membership | None,
        restores: RestoreDetector,
        meters: LinkMeters,
        make_controller: Callable[[Resource], MirrorController],
    ) -> None:
        self.scope, self._membership, self._meters, self._make_controller = scope, membership, meters, make_controller
        self._idle_seconds = settings.mirror_idle_timeout
        self.changed = Signal()
        """Notified when the scope changes, a mirror comes into use, or one changes its state."""
        self._wake = Signal(self.changed)
        self._served_by_stopped: Counter[Resource] = Counter()
        self.running: dict[Resource, MirrorController] = {}
        self.publishers: dict[Resource, Publisher] = {}
        self._jobs: dict[MirrorController | Publisher, asyncio.Task[None]] = {}
        self._tasks = TaskOwner()
        restores.on_restore.append(self._forget_history)
        scope.on_change.append(self.changed.notify)
        if membership:
            self._wake.follow(membership.changed)
            membership.needs = self.needs
            membership.report_changed.follow(self.changed)

    def loops(self) -> Loops:
        return {"the starting and stopping of mirrors": self.manage}

    def status(self) -> dict[str, Any]:
        resources = {str(resource): controller.status() for resource, controller in self.running.items()}
        return {"traffic": self.traffic(), "resources": resources}

    def problems(self) -> Iterator[str]:
        for resource, controller in self.running.items():
            publisher = self.publishers.get(resource)
            if problem := controller.problem or (publisher and publisher.problem):
                yield f"{resource}: {problem}"
        detours = dict.fromkeys(controller.gateway_problem for controller in self.running.values())
        yield from (f"the gateway is not used: {each}" for each in detours if each)

    def metrics(self) -> Iterator[Metric]:
        served = [(resource, each["deliveredBytes"]) for resource, each in self.traffic().items()]
        yield counter("yurthub_mirror_served_bytes", "Body bytes sent to clients from a mirror.", served, "resource")
        objects = [(resource, len(controller.cacher.mirror)) for resource, controller in self.running.items()]
        yield gauge("yurthub_mirror_objects", "Objects in a mirror.", objects, "resource")
        live = [(resource, controller.source, controller.live) for resource, controller in self.running.items()]
        yield gauge("yurthub_mirror_live", "1 while the cloud's events reach a mirror.", live, "resource", "source")

    def use(self, resource: Resource, *, start: bool) -> MirrorController | None:
        """Returns the resource's controller for a local client, and marks it as in use.

        A mirror that is not running is started only with `start`, since one get is not worth a whole list.
        """
        if resource not in self.scope:
            return None
        controller = self.running.get(resource) or (self._start(resource) if start else None)
        if controller:
            news = not self._in_use(controller)
            controller.used_at = now()
            if news:
                self.changed.notify()
        return controller

    def needs(self) -> MirrorNeeds:
        wants = tuple(str(resource) for resource, controller in self.running.items() if self._in_use(controller))
        feeds = {str(resource): publisher.state for resource, publisher in self.publishers.items()}
        held = {
            str(resource): controller.cacher.mirror.epoch
            for resource, controller in self.running.items()
            if controller.proven
        }
        return MirrorNeeds(wants, tuple(map(str, self.scope.resources)), feeds, held)

    def traffic(self) -> dict[str, dict[str, int]]:
        """Returns, for each resource that has been mirrored, its bytes on the link and its bytes sent to clients."""
        delivered = self._served_by_stopped + Counter(
            {each: controller.bytes_served for each, controller in self.running.items()}
        )
        return {
            str(each): {"linkBytes": self._meters.link_bytes(each), "deliveredBytes": delivered[each]}
            for each in dict.fromkeys([*self.running, *delivered])
        }

    def bytes_saved(self) -> int:
        """What this node's clients have had from its mirrors, less what those have taken of the link."""
        return sum(each["deliveredBytes"] - each["linkBytes"] for each in self.traffic().values())

    def _forget_history(self) -> None:
        for controller in self.running.values():
            controller.forget_history()

    def end_watches(self) -> None:
        for controller in self.running.values():
            controller.cacher.close()

    async def close(self) -> None:
        await self._tasks.close()

    async def manage(self) -> None:
        while True:
            self._reconcile()
            await self._wake.wait(min(self._idle_seconds / 4, 10))

    def _in_use(self, controller: MirrorController) -> bool:
        return now() - controller.used_at < self._idle_seconds

    def _reconcile(self) -> None:
        membership = self._membership
        fence = membership.fence if membership else None
        wanted = membership.view.wanted if membership and membership.view and fence else ()
        for resource in dict.fromkeys([*self.scope.resources, *self.running]):
            controller, publisher = self.running.get(resource), self.publishers.get(resource)
            if controller and controller.cacher.watchers:
                controller.used_at = now()
            needed = resource in self.scope and ((controller and self._in_use(controller)) or str(resource) in wanted)
            used_at = controller.used_at if controller else None
            # A task ends by itself only through a bug, which its `TaskOwner` has logged. Start it again.
            if controller and (self._jobs[controller].done() or not needed):
                log.info("stopping a mirror", resource=str(resource))
                self._jobs.pop(self.running.pop(resource)).cancel()
                self._served_by_stopped[resource] += controller.bytes_served
                controller = None
            if not controller and needed:
                controller = self._start(resource)
                controller.used_at = controller.used_at if used_at is None else used_at
            if publisher and (
                self._jobs[publisher].done() or (publisher.controller, publisher.fence) != (controller, fence)
            ):
                self._jobs.pop(self.publishers.pop(resource)).cancel()
                publisher = None
            if not publisher and controller and membership and fence:
                publisher = self.publishers[resource] = Publisher(controller, membership.coordinators, fence)
                self._jobs[publisher] = self._tasks.spawn(publisher.run())

    def _start(self, resource: Resource) -> MirrorController:
        controller = self.running[resource] = self._make_controller(resource)
        self.changed.follow(controller.changed)
        self._jobs[controller] = self._tasks.spawn(controller.run())
        return controller
