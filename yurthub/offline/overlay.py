"""Showing this node's live pods in the endpoints that its mirrors serve, until the cloud's own show them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from typing import Protocol
from weakref import WeakSet

import msgspec

from kubewire.decoding import decode_item
from kubewire.entries import Entry, Shape, key_of
from kubewire.resources import ENDPOINT_SLICES, ENDPOINTS, SERVICES, Resource
from kubewire.serving import ServedMirror
from kubewire.tasks import Signal, first_of, now
from yurthub.link import Link
from yurthub.offline.endpoints import LivePod, overlaid, service_name
from yurthub.offline.pods import LivePods

_GATHER_SECONDS = 0.05
_REVIEW_SECONDS = 1.0
_KUBELET_SECONDS = 30.0


class Mirrored(Protocol):
    served: ServedMirror
    proven: bool
    declined: bool

    @property
    def live(self) -> bool: ...


class _ServiceSpec(msgspec.Struct, rename="camel"):
    publish_not_ready_addresses: bool = False


class _Service(msgspec.Struct):
    spec: _ServiceSpec = msgspec.field(default_factory=_ServiceSpec)


class Overlay:
    def __init__(self, pods: LivePods, link: Link, node_name: str, mirrors: Mapping[Resource, Mirrored]) -> None:
        self._pods, self._link, self._node_name, self._mirrors = pods, link, node_name.encode(), mirrors
        self._shown: Mapping[str, LivePod] = {}
        self._inputs: object = None
        self._healthy_since = now()
        self._restarted = pods.ever_used
        self._repeated: WeakSet[ServedMirror] = WeakSet()

    async def run(self, changed: Signal) -> None:
        """`changed` tells of the link and the mirrors."""
        while True:
            self._release()
            self.refresh()
            await first_of(self._pods.changed.next(_REVIEW_SECONDS if self._shown else None), changed.next())
            await asyncio.sleep(_GATHER_SECONDS)  # after a reboot, all pods change at once

    def refresh(self) -> None:
        """Also to be called before a mirror answers, since it may have been filled a moment ago."""
        mirrors = [(each.served, each.served.mirror, each.proven) for each in self._mirrors.values()]
        services = self._mirrors.get(SERVICES)
        inputs = (
            self._pods.revision,
            [(id(served), mirror.epochs_begun, mirror.listed_at, proven) for served, mirror, proven in mirrors],
            self._shown and services and services.served.mirror.version,
        )
        if inputs == self._inputs:
            return
        self._inputs, self._shown = inputs, dict(self._pods.by_uid)
        for share in self._endpoint_mirrors():
            served = share.served
            served.lens.refocus(self._rule if self._shown else None, self._naming(served, self._shown))
            # A client may still hold what an earlier run of the hub showed it.
            if self._restarted and served not in self._repeated and served.mirror.shape:
                served.lens.changes.note(
                    [each.key for each in served.mirror.snapshot().entries() if self._node_name in each.raw]
                )
                if share.proven:
                    self._repeated.add(served)

    def _endpoint_mirrors(self) -> list[Mirrored]:
        return [self._mirrors[each] for each in (ENDPOINT_SLICES, ENDPOINTS) if each in self._mirrors]

    @staticmethod
    def _naming(served: ServedMirror, pods: Mapping[str, LivePod]) -> Iterator[Entry]:
        snapshot = served.mirror.snapshot()
        for namespace in {pod.namespace for pod in pods.values()}:
            uids = [uid.encode() for uid, pod in pods.items() if pod.namespace == namespace]
            yield from (
                each for each in snapshot.entries(snapshot.span(namespace)) if any(uid in each.raw for uid in uids)
            )

    def _rule(self, shape: Shape, entry: Entry, pods: Mapping[str, LivePod] | None = None) -> Entry:
        pods = self._shown if pods is None else pods
        if not any(pod.namespace == entry.namespace and uid.encode() in entry.raw for uid, pod in pods.items()):
            return entry
        return overlaid(
            shape, entry, pods, self._publishes_unready(key_of(entry.namespace, service_name(shape, entry)))
        )

    def _publishes_unready(self, key: str) -> bool:
        mirror = self._mirrors[SERVICES].served.mirror if SERVICES in self._mirrors else None
        if mirror is None or not (mirror.shape and (service := mirror.get(key))):
            return False
        return decode_item(service.raw, mirror.shape.encoding, "Service", _Service).spec.publish_not_ready_addresses

    def _release(self) -> None:
        """Forgets each pod that the cloud's endpoints show as it is, or of which kubelet has said nothing."""
        shares, pods = self._endpoint_mirrors(), self._pods
        if not self._link.healthy:
            self._healthy_since = now()
            return
        waited = now() - self._healthy_since > _KUBELET_SECONDS
        done = [uid for uid in pods.by_uid if uid not in pods.noted_at and waited]
        if all(share.live or share.declined for share in shares):
            for uid, noted_at in pods.noted_at.items():
                if self._link.confirmed_at < noted_at:
                    self._link.check()  # a link that has just failed still counts as healthy
                elif all(self._agrees(share.served, uid) for share in shares):
                    done.append(uid)
        pods.forget(done)

    def _agrees(self, served: ServedMirror, uid: str) -> bool:
        shape, pod = served.mirror.shape, {uid: self._pods.by_uid[uid]}
        return not shape or all(self._rule(shape, each, pod) is each for each in self._naming(served, pod))
