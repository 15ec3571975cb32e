"""Shows the site's live pods in the endpoints that the mirrors serve, until the cloud's endpoints agree."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import msgspec

from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, SERVICES, Resource
from kubewire.codec.decoding import decode_item
from kubewire.codec.objects import CachedObject, Shape, key_of
from kubewire.mirror import Mirror
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, gauge
from kubewire.runtime.sliced_jobs import SlicedJob, Steps
from kubewire.runtime.tasks import Signal, TaskOwner, now
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.views import SharedTransform
from poolapi.pod_reports import PodReport
from yurthub.component import Component, Loops
from yurthub.mirrors.controller import MirrorController
from yurthub.overlay.endpoints import LiveNode, LivePod, OverlayCache, SitePods, overlaid, service_name
from yurthub.overlay.local_pods import LivePods
from yurthub.overlay.pod_reports import PodReportClient
from yurthub.overlay.policy import LONGEST_HOLD, OverlayPolicy
from yurthub.overlay.site_dns import dns_addresses
from yurthub.upstream.link import Link

_GATHER_SECONDS = 0.05
_REVIEW_SECONDS = 1.0
_KUBELET_SECONDS = 30.0


class _ServiceSpec(msgspec.Struct, rename="camel"):
    publish_not_ready_addresses: bool = False


class _Service(msgspec.Struct):
    spec: _ServiceSpec = msgspec.field(default_factory=_ServiceSpec)


@dataclass(slots=True)
class _TransformState:
    """The overlay's state for one mirror, with the job that moves its `SharedTransform` to new inputs."""

    job: SlicedJob
    wanted: object = None
    inputs: object = None
    """The inputs that the transform applies. They lag behind `wanted` while the job runs."""
    repeated: bool = False


class Overlay(Component):
    """Keeps the transforms of the Endpoints and EndpointSlice mirrors in step with the site's live pods."""

    def __init__(
        self,
        pods: LivePods,
        site: PodReportClient,
        link: Link,
        mirrors: Callable[[Resource], list[MirrorController]],
        mirrors_changed: Signal,
    ) -> None:
        self._pods, self.site, self._link, self._mirrors = pods, site, link, mirrors
        self._wake = Signal(pods.changed, site.changed, link.changed, mirrors_changed)
        self._policy = OverlayPolicy()
        self._wanted = SitePods()
        self._overlays = OverlayCache()
        self._converted: dict[str, tuple[PodReport | None, bool, LiveNode]] = {}
        self._healthy_since = now()
        self._restarted = pods.ever_used
        self._states: WeakKeyDictionary[Cacher, _TransformState] = WeakKeyDictionary()
        self._copies: set[Cacher] = set()
        self._tasks = TaskOwner()
        self._failed: WeakSet[CachedObject] = WeakSet()
        self.on_dns: Callable[[tuple[str, ...]], None] = lambda addresses: None
        """Called in each round with the addresses of the DNS pods that this node should use."""
        self._compose()

    async def close(self) -> None:
        await self._tasks.close()

    def problems(self) -> Iterable[str]:
        if self._wanted and (failed := next(iter(self._failed), None)):
            yield f"the overlay cannot correct the endpoints of {failed.key}; the log has the cause"

    def status(self) -> dict[str, Any]:
        nodes = self.site.nodes()
        site = {
            "nodes": [each.node for each in nodes],
            "silent": [each.node for each in nodes if each.silent],
            "overlaid": [each.node for each in nodes if each.node in self._policy.followed],
            "reason": self.site.problem,
        }
        return {"site": site, "cache": {"overlaidPods": len(self._pods.by_uid)}}

    def metrics(self) -> Iterator[Metric]:
        yield gauge("yurthub_overlaid_pods", "Pods whose live state is put into endpoints.", len(self._pods.by_uid))
        silent = sum(each.silent for each in self.site.nodes())
        yield gauge("yurthub_silent_nodes", "Nodes of the pool whose hub or kubelet is silent.", silent)

    def loops(self) -> Loops:
        return {"the overlay": self.run}

    async def run(self) -> None:
        while True:
            await self._pods.kubelet.refresh()
            await self._show()  # the next two steps look only at the objects that this changes
            self._release()
            self._review()
            self.on_dns(dns_addresses(self.site.node_name, self.site.nodes()))
            await self._show()
            await self._wake.wait(_REVIEW_SECONDS)
            await asyncio.sleep(_GATHER_SECONDS)  # after a reboot, all pods change at once

    async def settled(self, cacher: Cacher, *, proven: bool) -> None:
        """Waits until the overlay is applied to the mirror. Raises ApiError.

        Await it before a mirror answers, since the mirror may have been filled a moment ago.
        """
        if cacher.mirror.shape and cacher.mirror.shape.type.resource in (ENDPOINT_SLICES, ENDPOINTS):
            await self._update_view(cacher, proven).done()

    @contextmanager
    def following(self, copy: Cacher) -> Iterator[None]:
        """Keeps a temporary mirror overlaid during the block."""
        self._copies.add(copy)
        try:
            yield
        finally:
            self._copies.remove(copy)

    def _services(self) -> Mirror | None:
        return next((each.cacher.mirror for each in self._mirrors(SERVICES)), None)

    def _update_view(self, cacher: Cacher, proven: bool) -> SlicedJob:
        if self._composed_at != self._pods.revision:
            self._compose()
        if (state := self._states.get(cacher)) is None:
            for closed in [each for each in self._states if each.closed]:
                del self._states[closed]
            state = self._states[cacher] = _TransformState(SlicedJob(self._tasks))
        services = self._services() if self._wanted else None
        of_services = None if services is None else (id(services), services.swaps, services.version)
        inputs = (self._wanted, cacher.mirror.swaps, proven, of_services)
        if not state.wanted == state.inputs == inputs or cacher.transform.behind:
            state.wanted = inputs
            state.job.ask(functools.partial(self._changing_rule, cacher.transform, state, self._wanted, inputs, proven))
        return state.job

    def _changing_rule(
        self, transform: SharedTransform, state: _TransformState, site_pods: SitePods, inputs: object, proven: bool
    ) -> Steps:
        if inputs == state.inputs:
            yield from transform.catching_up()
            return
        yield from transform.changing_rule(
            functools.partial(self._rule, site_pods) if site_pods else None, site_pods.concerns
        )
        if not site_pods:
            self._overlays = OverlayCache()
        # A client may still hold what an earlier run of the hub showed it.
        if self._restarted and not state.repeated and transform.mirror.shape:
            everyone = SitePods(nodes=dict.fromkeys([self.site.node_name, *self.site.neighbours.nodes], LiveNode()))
            keys = []
            for entry in list(transform.mirror.snapshot().objects.values()):
                keys += [entry.key] if everyone.concerns(entry) else []
                yield
            transform.changes.note(keys)
            state.repeated = proven
        state.inputs = inputs

    async def _show(self) -> None:
        self._compose()
        jobs = [self._update_view(controller.cacher, controller.proven) for controller in self._endpoint_mirrors()]
        for job in [*jobs, *(self._update_view(each, proven=False) for each in self._copies)]:
            await job.done()

    def _endpoint_mirrors(self) -> list[MirrorController]:
        return [*self._mirrors(ENDPOINT_SLICES), *self._mirrors(ENDPOINTS)]

    def _caught_up(self) -> bool:
        return all(controller.live or controller.declined for controller in self._endpoint_mirrors())

    def _review(self) -> None:
        link, policy, site = self._link, self._policy, self.site
        # At the start the link is neither down nor healthy, and that is no outage.
        offline = link.down or (not link.healthy and link.confirmed_at > float("-inf"))
        policy.note_link(now(), offline=offline, online=link.healthy, caught_up=self._caught_up())
        neighbours = site.neighbours.nodes
        cut_off = {name for name, each in neighbours.items() if each.cut_off}
        # A pod that the cloud never shows as it is must not keep its whole node overlaid, on every hub.
        if self._pods.by_uid and now() - max([self._healthy_since, *self._pods.noted_at.values()]) < LONGEST_HOLD:
            cut_off.add(site.node_name)
        changed = functools.cache(self._changed_entries)

        def agrees(node: str) -> bool:
            return self._caught_up() and self._agrees(self._site_pods([node]), changed())

        policy.review(now(), [site.node_name, *neighbours], cut_off, agrees)
        site.neighbours.tidy(policy.followed, now(), online=link.healthy)
        site.update_report(cut_off=site.node_name in policy.followed)

    def _compose(self) -> None:
        self._composed_at = self._pods.revision
        site_pods = self._site_pods(self._policy.followed)
        if site_pods != self._wanted:
            self._wanted = site_pods
        self._converted = {name: each for name, each in self._converted.items() if name in site_pods.nodes}

    def _site_pods(self, followed: Collection[str]) -> SitePods:
        site, pods = self.site, self._pods
        own, nodes = dict(pods.by_uid), {}
        for name in followed:
            if name == site.node_name:
                # Without a pool there are no other pods to fall back on, so a silent kubelet's pods stay as they are.
                if pods.kubelet.silent and site.pooled:
                    own, nodes[name] = {}, LiveNode(pods.all, silent=True)
                elif not pods.kubelet.silent:
                    own = pods.all
            elif (neighbour := site.neighbours.nodes.get(name)) and (neighbour.report or neighbour.silent):
                nodes[name] = self._live_node(name, neighbour.report, neighbour.silent)
        return SitePods(own, nodes)

    def _live_node(self, name: str, report: PodReport | None, silent: bool) -> LiveNode:
        made = self._converted.get(name)
        if not (made and made[0] is report and made[1] == silent):
            stated = report.pods if report else ()
            pods = {each.uid: LivePod(each.namespace, each.addresses, each.ready) for each in stated}
            made = self._converted[name] = report, silent, LiveNode(pods, silent)
        return made[2]

    def _rule(self, site_pods: SitePods, shape: Shape, entry: CachedObject) -> CachedObject:
        if not site_pods.concerns(entry):
            return entry
        try:
            shown = self._overlays.show(shape, entry, site_pods, self._publishes_unready(shape, entry))
        except Exception:  # one object must not cost the node all of its endpoints
            if entry not in self._failed:
                log.exception("an object is served as the cloud has it, without the overlay", object=entry.key)
            self._failed.add(entry)
            return entry
        self._failed.discard(entry)
        if shown is not entry:
            self._pods.mark_used()
        return shown

    def _publishes_unready(self, shape: Shape, entry: CachedObject) -> bool:
        key = key_of(entry.namespace, service_name(shape, entry))
        mirror = self._services()
        if mirror is None or not (mirror.shape and (service := mirror.get(key))):
            return False
        return decode_item(service.raw, mirror.shape.encoding, "Service", _Service).spec.publish_not_ready_addresses

    def _release(self) -> None:
        """Stops overlaying each local pod that the cloud shows correctly, or that kubelet has not reported on."""
        pods = self._pods
        if not self._link.healthy:
            self._healthy_since = now()
            return
        waited = now() - self._healthy_since > _KUBELET_SECONDS
        done = [uid for uid in pods.by_uid if waited and (uid not in pods.noted_at or pods.kubelet.silent)]
        changed = functools.cache(self._changed_entries)
        if self._caught_up():
            for uid, noted_at in pods.noted_at.items():
                pod = pods.by_uid[uid]
                if self._link.confirmed_at < noted_at:
                    self._link.check()  # a link that has just failed still counts as healthy
                elif pods.kubelet.listed.get(uid, pod) == pod and self._agrees(SitePods({uid: pod}), changed()):
                    done.append(uid)
        pods.forget(done)

    def _changed_entries(self) -> list[tuple[Shape, CachedObject]]:
        return [
            (shape, each)
            for controller in self._endpoint_mirrors()
            if (shape := controller.cacher.mirror.shape)
            for each in controller.cacher.transform.altered()
        ]

    def _agrees(self, part: SitePods, changed: list[tuple[Shape, CachedObject]]) -> bool:
        """Whether overlaying `part` would change nothing, which means that the cloud's endpoints agree with it."""
        return all(
            overlaid(shape, each, part, self._publishes_unready(shape, each)) is each
            for shape, each in changed
            if part.concerns(each)
        )
