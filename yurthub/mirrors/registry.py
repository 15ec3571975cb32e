"""Decides which mirrors this hub runs: those that its clients read and, while it leads, those that the pool reads."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kubewire.api.resources import Resource
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.protocol import MOST_RESOURCES, WITH_NARROWING, FeedState, Fence, PoolView, copy_name
from poolapi.topology import NARROWABLE, Narrowing
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.restores import RestoreDetector
from yurthub.mirrors.controller import MirrorController
from yurthub.mirrors.demand import Demand
from yurthub.mirrors.plan import Interest, Plan, plan
from yurthub.mirrors.publisher import Publisher
from yurthub.mirrors.scope import PoolScope
from yurthub.pool.membership import Membership, MirrorNeeds
from yurthub.upstream.link import Link
from yurthub.upstream.meters import LinkMeters

if TYPE_CHECKING:
    from yurthub.mirrors.gateway import GatewayDialer

_AGREEMENT_SECONDS = 5.0
"""How long the leader may take to offer this hub's narrowing. Each learns of a change by itself."""
_LINGER_SECONDS = 15.0
"""How long a mirror outlasts the pool's need of it. On a bad LAN, reports lapse and views are lost for a moment."""


@dataclass(slots=True)
class _Usage:
    """Who reads one resource on this hub, and what follows from that."""

    unfiltered: Demand = field(default_factory=Demand)
    filtered: Demand = field(default_factory=Demand)
    selective: Demand = field(default_factory=Demand)
    plan: Plan = field(default_factory=Plan)
    unoffered_since: float | None = None
    """Since when the leader has not offered this hub's narrowing."""
    pool_has_whole: bool = False
    """Whether the pool read the whole when this hub last heard of it."""
    refused_until: float = float("-inf")
    lingers_until: float = float("-inf")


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
        link: Link,
        saved: SavedMirrors,
        gateway: GatewayDialer | None,
        make_controller: Callable[[Resource, Narrowing | None], MirrorController],
    ) -> None:
        self.scope, self._membership, self._meters, self._make_controller = scope, membership, meters, make_controller
        self._link, self._saved, self._gateway = link, saved, gateway
        self._idle_seconds = settings.mirror_idle_timeout
        self.changed = Signal()
        """Notified when the scope changes, a mirror comes into use, or one changes its state."""
        self._wake = Signal(self.changed, link.changed, *([gateway.changed] if gateway else []))
        self._served_by_stopped: Counter[Resource] = Counter()
        self.running: dict[Resource, MirrorController] = {}
        """The whole mirrors."""
        self._narrowed: dict[Resource, MirrorController] = {}
        self._narrowing: Narrowing | None = None
        self._awaits_gateway = False
        """Whether the narrowing has changed while the gateway was failing. Each change would then cost a whole list."""
        self._usage: defaultdict[Resource, _Usage] = defaultdict(_Usage)
        self._read_offline: dict[MirrorController, float] = {}
        """When each mirror that no source has confirmed was last read offline. It runs until the link is back."""
        self._publishers: dict[MirrorController, Publisher] = {}
        self._jobs: dict[MirrorController | Publisher, asyncio.Task[None]] = {}
        self._tasks = TaskOwner()
        self.is_asked_to_narrow = False
        """Whether this hub leads, and a member would read a narrowed mirror. It then needs the filters' inputs."""
        restores.on_restore.append(self._forget_history)
        scope.on_change.append(self.changed.notify)
        if membership:
            self._wake.follow(membership.changed)
            membership.needs = self.needs
            membership.report_changed.follow(self.changed)

    def loops(self) -> Loops:
        return {"the starting and stopping of mirrors": self.manage}

    def controllers(self, resource: Resource) -> list[MirrorController]:
        """Returns the resource's running mirrors. Online there are two only while one takes over from the other."""
        return [each[resource] for each in (self.running, self._narrowed) if resource in each]

    def _all(self) -> list[MirrorController]:
        return [*self.running.values(), *self._narrowed.values()]

    def _shown(self) -> dict[Resource, MirrorController]:
        return self._narrowed | self.running

    def status(self) -> dict[str, Any]:
        resources = {str(resource): controller.status() for resource, controller in self._shown().items()}
        return {"traffic": self.traffic(), "resources": resources}

    def problems(self) -> Iterator[str]:
        detours: dict[str, None] = {}
        for controller in self._all():
            publisher, optional = self._publishers.get(controller), controller.resource in self.scope.optional
            problem = controller.problem or (publisher and publisher.problem)
            if problem and not (optional and controller.declined):
                yield f"{controller.resource}: {problem}"
            if controller.gateway_problem and not (optional and controller.is_refused_by_gateway):
                detours[controller.gateway_problem] = None
        yield from (f"the gateway is not used: {each}" for each in detours)

    def metrics(self) -> Iterator[Metric]:
        served = [(resource, each["deliveredBytes"]) for resource, each in self.traffic().items()]
        yield counter("yurthub_mirror_served_bytes", "Body bytes sent to clients from a mirror.", served, "resource")
        objects = [(resource, len(controller.cacher.mirror)) for resource, controller in self._shown().items()]
        yield gauge("yurthub_mirror_objects", "Objects in a mirror.", objects, "resource")
        live = [(resource, controller.source, controller.live) for resource, controller in self._shown().items()]
        yield gauge("yurthub_mirror_live", "1 while the cloud's events reach a mirror.", live, "resource", "source")

    def shares(self, resource: Resource) -> bool:
        """Whether the resource is pool-scope, and is not an optional one that this node was lately refused."""
        return resource in self.scope and now() >= self._usage[resource].refused_until

    def runs_anyway(self, resource: Resource, has_topology: bool, *, or_in_pool: bool) -> bool:
        """Whether a mirror on this hub, `or_in_pool` the coordinator's, could answer at no cost to the link."""
        view = self._view if or_in_pool else None
        in_pool = view and str(resource) in view.wanted and view.feed(str(resource)) is FeedState.LIVE
        return bool(in_pool) or any(each.answers(has_topology) for each in self.controllers(resource))

    @contextmanager
    def reading(self, resource: Resource, has_topology: bool, *, starts: bool) -> Iterator[None]:
        """Counts a local client's read during the block. Only one that `starts` a mirror keeps it on the link."""
        usage = self._usage[resource]
        demand = usage.selective if not starts else usage.filtered if has_topology else usage.unfiltered
        is_new = not self._lasts(resource, demand)
        demand.open += 1
        try:
            if is_new:
                self._reconcile(resource)
                self.changed.notify()
            yield
        finally:
            demand.open, demand.ended_at = demand.open - 1, now()
            demand.version = max((each.cacher.mirror.version for each in self.controllers(resource)), default=0)

    def use(self, resource: Resource) -> MirrorController | None:
        """Returns the whole mirror for the hub's own use, and starts it if need be. Call again to keep it running."""
        if not self.shares(resource):
            return None
        with self.reading(resource, has_topology=False, starts=True):
            return self.running.get(resource)

    def serving(self, resource: Resource, has_topology: bool) -> MirrorController | None:
        """Returns the mirror that should answer the reader, which may have yet to be filled."""
        found = [each for each in self.controllers(resource) if each.answers(has_topology)]
        found = found[::-1] if self._usage[resource].plan.prefers_narrowed else found
        if proven := next((each for each in found if each.proven), None):
            return proven
        return (self._is_offline and found and self.last_known(resource, has_topology)) or next(iter(found), None)

    def last_known(self, resource: Resource, has_topology: bool, saved_since: int = 0) -> MirrorController | None:
        """Returns the newest mirror that can answer the reader offline, and starts it if it is only on disk.

        A copy on disk does not count unless it is newer than the version `saved_since`.
        """
        if resource not in self.scope:
            return None
        narrowing, ranks = self._narrowing or Narrowing(), {}
        for narrowed, running in ((True, self._narrowed.get(resource)), (False, self.running.get(resource))):
            version = self._saved.version(resource, narrowed=narrowed)
            if running and running.loaded.is_set():
                if running.answers(has_topology) and (running.proven or running.cacher.mirror.version >= saved_since):
                    ranks[narrowed] = (running.live, running.cacher.mirror.version)
            elif (has_topology or not narrowed) and version > saved_since:
                ranks[narrowed] = (False, version)
        if not ranks:
            return None
        narrowed = max(ranks, key=ranks.__getitem__)
        controller = (self._narrowed if narrowed else self.running).get(resource)
        controller = controller or self._start(resource, narrowing if narrowed else None)
        if not controller.proven:
            self._read_offline[controller] = now()
        return controller

    def narrow(self, narrowing: Narrowing | None) -> None:
        """Sets what the `servicetopology` filter removes from all that it shows; None if nothing can be left out."""
        if narrowing != self._narrowing:
            self._narrowing = narrowing
            self._awaits_gateway |= any(each.gateway_problem for each in self._all() if each.resource in NARROWABLE)
            for resource in NARROWABLE:
                self._reconcile(resource)
            self.changed.notify()

    def is_outdated(self, controller: MirrorController) -> bool:
        """Whether the mirror may lack endpoints that the filter no longer removes. Another is about to replace it."""
        return controller.narrowing not in (None, self._narrowing)

    def is_polled(self, resource: Resource) -> bool:
        """Call it for each list. Whether lists alone have kept a mirror that cost more than they would have."""
        usage = self._usage[resource]
        return any(each.is_polled(now(), self._idle_seconds) for each in (usage.filtered, usage.unfiltered))

    def stop_narrowed(self) -> None:
        """Ends the watches of the narrowed mirrors, so that they are routed anew."""
        for controller in list(self._narrowed.values()):
            self._stop(controller)
            self._reconcile(controller.resource)

    def needs(self) -> MirrorNeeds:
        wants = [str(resource) for resource, usage in self._usage.items() if usage.plan.wants_whole]
        offers = [str(each) for each in self.scope.resources if self.shares(each)]
        if self._narrowing and self._may_narrow:
            narrowable = {each: copy_name(each, self._narrowing.id) for each in NARROWABLE if self.shares(each)}
            wants += [name for each, name in narrowable.items() if self._lasts(each, self._usage[each].filtered)]
            offers += narrowable.values()
        feeds = {each.name: each.state for each in self._publishers.values()}
        held = {each.name: each.cacher.mirror.epoch for each in self._all() if each.proven and each.has_its_narrowing}
        awaits = {each.name: each.awaited for each in self._all() if each.awaited}
        return MirrorNeeds(tuple(wants[:MOST_RESOURCES]), tuple(offers[:MOST_RESOURCES]), feeds, held, awaits)

    def traffic(self) -> dict[str, dict[str, int]]:
        """Returns, for each resource that has been mirrored, its bytes on the link and its bytes sent to clients."""
        delivered = self._served_by_stopped.copy()
        for controller in self._all():
            delivered[controller.resource] += controller.bytes_served
        return {
            str(each): {"linkBytes": self._meters.link_bytes(each), "deliveredBytes": delivered[each]}
            for each in dict.fromkeys([*self._shown(), *+delivered])
        }

    def bytes_saved(self) -> int:
        """What this node's clients have had from its mirrors, less what those have taken of the link."""
        return sum(each["deliveredBytes"] - each["linkBytes"] for each in self.traffic().values())

    def _forget_history(self) -> None:
        for controller in self._all():
            controller.forget_history()

    def end_watches(self) -> None:
        for controller in self._all():
            controller.cacher.close()

    async def close(self) -> None:
        await self._tasks.close()

    async def manage(self) -> None:
        while True:
            if self._awaits_gateway:
                fed = (each.source for each in self._all() if each.resource in NARROWABLE and each.live)
                self._awaits_gateway = all(each == "cloud" for each in fed)
            for resource in dict.fromkeys([*self.scope.resources, *self._shown()]):
                self._reconcile(resource)
            asked = bool(self._fence and self._gateway) and any(map(self._pool_wants_narrowed, NARROWABLE))
            if asked != self.is_asked_to_narrow:
                self.is_asked_to_narrow = asked
                self.changed.notify()
            ends = [it + _AGREEMENT_SECONDS - now() for each in self._usage.values() if (it := each.unoffered_since)]
            await self._wake.wait(min([self._idle_seconds / 4, 10, *(each for each in ends if each > 0)]))

    @property
    def _view(self) -> PoolView | None:
        return self._membership.view if self._membership else None

    @property
    def _fence(self) -> Fence | None:
        return self._membership.fence if self._membership else None

    @property
    def _is_offline(self) -> bool:
        return self._link.down or self._link.unheard

    @property
    def _may_narrow(self) -> bool:
        """Whether the gateway, the coordinator and all members know of narrowing, and the gateway can be used."""
        view, can_be_used = self._view, self._gateway and self._gateway.narrows and not self._awaits_gateway
        return bool(can_be_used) and (not view or view.protocol >= WITH_NARROWING)

    def _pool_wants_narrowed(self, resource: Resource) -> bool:
        return any(each.startswith(f"{resource}:") for each in (self._view.wanted if self._view else ()))

    def _lasts(self, resource: Resource, demand: Demand) -> bool:
        return demand.lasts(now(), self._idle_seconds, (each.cacher.mirror for each in self.controllers(resource)))

    def _can_narrow(self, resource: Resource) -> bool:
        usage, view = self._usage[resource], self._view
        if not (self._narrowing and resource in NARROWABLE and self._may_narrow):
            return False
        if view and not self._fence and view.feed(copy_name(resource, self._narrowing.id)) is FeedState.DECLINED:
            if usage.unoffered_since is None and self._lasts(resource, usage.filtered):
                usage.unoffered_since = now()
            return usage.unoffered_since is None or now() - usage.unoffered_since < _AGREEMENT_SECONDS
        usage.unoffered_since = None
        return True

    def _plan(self, resource: Resource) -> Plan:
        usage, view = self._usage[resource], self._view
        whole, narrowed = self.running.get(resource), self._narrowed.get(resource)
        if whole and whole.declined and resource in self.scope.optional:
            # Each try costs the link two reviews, for as long as the chart is not changed.
            usage.refused_until = now() + self._idle_seconds
        if not self.shares(resource):
            return Plan()
        usage.pool_has_whole = str(resource) in view.wanted if view else usage.pool_has_whole
        filtered = self._lasts(resource, usage.filtered)
        interest = Interest(
            unfiltered=self._lasts(resource, usage.unfiltered),
            filtered=filtered,
            selective=self._lasts(resource, usage.selective),
            leading=bool(self._fence),
            pool_wants_whole=usage.pool_has_whole and bool(view or filtered),
            pool_wants_narrowed=self._pool_wants_narrowed(resource),
            can_narrow=self._can_narrow(resource),
            whole_filled=bool(whole and (whole.proven or whole.from_disk)),
            whole_live=bool(whole and whole.live),
            narrowed_filled=bool(narrowed and (narrowed.proven or narrowed.from_disk)),
            narrowed_live=bool(narrowed and narrowed.live),
        )
        return plan(interest)

    def _reconcile(self, resource: Resource) -> None:
        usage = self._usage[resource]
        if self._narrowing and resource in self._narrowed and not self._awaits_gateway:
            self._narrowed[resource].narrow(self._narrowing)
        earlier, usage.plan = usage.plan, self._plan(resource)
        runs_any = usage.plan.runs_whole or usage.plan.runs_narrowed
        if runs_any and self._fence:
            usage.lingers_until = now() + min(_LINGER_SECONDS, self._idle_seconds)
        lingers = not runs_any and self.shares(resource) and now() < usage.lingers_until
        for controller in self.controllers(resource):
            planned = usage.plan.runs_narrowed if controller.narrowing else usage.plan.runs_whole
            planned = planned or (lingers and not self.is_outdated(controller))
            # A task ends by itself only through a bug, which its `TaskOwner` has logged. Start it again.
            if self._jobs[controller].done() or not (planned or self._is_needed_offline(controller)):
                self._stop(controller)
        if usage.plan.runs_whole and resource not in self.running:
            self._start(resource, None)
        if usage.plan.runs_narrowed and self._narrowing and resource not in self._narrowed:
            self._start(resource, self._narrowing)
        for controller in self.controllers(resource):
            self._publish(controller)
        if earlier != usage.plan:
            self.changed.notify()

    def _is_needed_offline(self, controller: MirrorController) -> bool:
        resource, read_at = controller.resource, self._read_offline.get(controller)
        if read_at is None or resource not in self.scope:
            return False
        if not self._is_offline and self._link.confirmed_at > read_at:
            del self._read_offline[controller]
            return False
        # The pool may be feeding the other mirror, which then takes those readers that it can.
        usage = self._usage[resource]
        has_own_readers = not controller.narrowing and (usage.unfiltered.open or usage.selective.open)
        others = (each for each in self.controllers(resource) if each is not controller)
        return bool(has_own_readers) or not any(each.live for each in others)

    def _publish(self, controller: MirrorController) -> None:
        membership, fence, publisher = self._membership, self._fence, self._publishers.get(controller)
        fence = fence if not controller.narrowing or self._may_narrow else None
        if publisher and (
            self._jobs[publisher].done() or (publisher.fence, publisher.name) != (fence, controller.name)
        ):
            self._jobs.pop(self._publishers.pop(controller)).cancel()
        if membership and membership.view and fence:
            controller.flush(membership.view.awaited.get(controller.name, 0))
            if controller not in self._publishers:
                publisher = self._publishers[controller] = Publisher(controller, membership.coordinators, fence)
                self._jobs[publisher] = self._tasks.spawn(publisher.run())

    def _start(self, resource: Resource, narrowing: Narrowing | None) -> MirrorController:
        controller = self._make_controller(resource, narrowing)
        (self._narrowed if narrowing else self.running)[resource] = controller
        self.changed.follow(controller.changed)
        self._jobs[controller] = self._tasks.spawn(controller.run())
        return controller

    def _stop(self, controller: MirrorController) -> None:
        log.info("stopping a mirror", resource=controller.name)
        del (self._narrowed if controller.narrowing else self.running)[controller.resource]
        self._jobs.pop(controller).cancel()
        if publisher := self._publishers.pop(controller, None):
            self._jobs.pop(publisher).cancel()
        controller.close()
        self._read_offline.pop(controller, None)
        self._served_by_stopped[controller.resource] += controller.bytes_served
