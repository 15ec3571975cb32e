"""Showing the site's live pods in the endpoints that the mirrors serve, until the cloud's own show them."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Protocol
from weakref import WeakSet

import msgspec

from coordinator.statements import Statement
from kubewire.decoding import decode_item
from kubewire.entries import Entry, Shape, key_of
from kubewire.resources import ENDPOINT_SLICES, ENDPOINTS, SERVICES, Resource
from kubewire.serving import ServedMirror
from kubewire.tasks import Signal, first_of, now
from yurthub.link import Link
from yurthub.offline.endpoints import LiveNode, LivePod, Overlays, Picture, overlaid, service_name
from yurthub.offline.pods import LivePods
from yurthub.offline.precedence import LONGEST_HOLD, Precedence
from yurthub.offline.site import Site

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
    def __init__(self, pods: LivePods, site: Site, link: Link, mirrors: Mapping[Resource, Mirrored]) -> None:
        self._pods, self.site, self._link, self._mirrors = pods, site, link, mirrors
        self._precedence = Precedence()
        self._wanted = self._shown = Picture()
        self._inputs: object = None
        self._overlays = Overlays()
        self._converted: dict[str, tuple[Statement | None, bool, LiveNode]] = {}
        self._healthy_since = now()
        self._restarted = pods.ever_used
        self._repeated: WeakSet[ServedMirror] = WeakSet()
        self._compose()

    def status(self) -> dict[str, object]:
        nodes = self.site.nodes()
        return {
            "nodes": [each.node for each in nodes],
            "silent": [each.node for each in nodes if each.silent],
            "overlaid": [each.node for each in nodes if each.node in self._precedence.followed],
            "reason": self.site.problem,
        }

    async def run(self, changed: Signal) -> None:
        """`changed` tells of the link and the mirrors."""
        while True:
            await self._pods.kubelet.refresh()
            self._show()  # what follows looks only at the entries that this changes
            self._release()
            self._review()
            self._show()
            await first_of(self._pods.changed.next(_REVIEW_SECONDS), self.site.changed.next(), changed.next())
            await asyncio.sleep(_GATHER_SECONDS)  # after a reboot, all pods change at once

    async def settled(self) -> None:
        """To be awaited before a mirror answers, since it may have been filled a moment ago."""
        self._refresh()

    def _refresh(self) -> None:
        if self._composed_at != self._pods.revision:
            self._compose()
        mirrors = [(each.served, each.served.mirror, each.proven) for each in self._mirrors.values()]
        services = self._mirrors.get(SERVICES)
        inputs = (
            self._wanted,
            [(id(served), mirror.epochs_begun, mirror.listed_at, proven) for served, mirror, proven in mirrors],
            bool(self._wanted) and services and services.served.mirror.version,
        )
        if inputs == self._inputs:
            return
        self._inputs, self._shown = inputs, self._wanted
        if not self._shown:
            self._overlays = Overlays()
        for share in self._endpoint_mirrors():
            served = share.served
            served.lens.refocus(self._rule if self._shown else None, _concerned(served, self._shown))
            # A client may still hold what an earlier run of the hub showed it.
            if self._restarted and served not in self._repeated and served.mirror.shape:
                everyone = Picture(nodes=dict.fromkeys([self.site.node_name, *self.site.neighbours.nodes], LiveNode()))
                served.lens.changes.note([each.key for each in _concerned(served, everyone)])
                if share.proven:
                    self._repeated.add(served)

    def _show(self) -> None:
        self._compose()
        self._refresh()

    def _endpoint_mirrors(self) -> list[Mirrored]:
        return [self._mirrors[each] for each in (ENDPOINT_SLICES, ENDPOINTS) if each in self._mirrors]

    def _caught_up(self) -> bool:
        return all(share.live or share.declined for share in self._endpoint_mirrors())

    def _review(self) -> None:
        link, precedence, site = self._link, self._precedence, self.site
        # At the start the link is neither down nor healthy, and that is no outage.
        offline = link.down or (not link.healthy and link.confirmed_at > float("-inf"))
        precedence.note_link(now(), offline=offline, online=link.healthy, caught_up=self._caught_up())
        neighbours = site.neighbours.nodes
        cut_off = {name for name, each in neighbours.items() if each.cut_off}
        # A pod that the cloud never shows as it is must not keep its whole node overlaid, on every hub.
        if self._pods.by_uid and now() - max([self._healthy_since, *self._pods.noted_at.values()]) < LONGEST_HOLD:
            cut_off.add(site.node_name)
        changed = functools.cache(self._changed_entries)

        def agrees(node: str) -> bool:
            return self._caught_up() and self._agrees(self._picture([node]), changed())

        precedence.review(now(), [site.node_name, *neighbours], cut_off, agrees)
        site.neighbours.tidy(precedence.followed, now(), online=link.healthy)
        site.state(cut_off=site.node_name in precedence.followed)

    def _compose(self) -> None:
        self._composed_at = self._pods.revision
        picture = self._picture(self._precedence.followed)
        if picture != self._wanted:
            self._wanted = picture
        self._converted = {name: each for name, each in self._converted.items() if name in picture.nodes}

    def _picture(self, followed: Collection[str]) -> Picture:
        site, pods = self.site, self._pods
        own, nodes = dict(pods.by_uid), {}
        for name in followed:
            if name == site.node_name:
                # A node on its own has no other pods to turn to, so there its last word is left as it is.
                if pods.kubelet.silent and site.pooled:
                    own, nodes[name] = {}, LiveNode(pods.all, silent=True)
                elif not pods.kubelet.silent:
                    own = pods.all
            elif (neighbour := site.neighbours.nodes.get(name)) and (neighbour.statement or neighbour.silent):
                nodes[name] = self._live_node(name, neighbour.statement, neighbour.silent)
        return Picture(own, nodes)

    def _live_node(self, name: str, statement: Statement | None, silent: bool) -> LiveNode:
        made = self._converted.get(name)
        if not (made and made[0] is statement and made[1] == silent):
            stated = statement.pods if statement else ()
            pods = {each.uid: LivePod(each.namespace, each.addresses, each.ready) for each in stated}
            made = self._converted[name] = statement, silent, LiveNode(pods, silent)
        return made[2]

    def _rule(self, shape: Shape, entry: Entry) -> Entry:
        if not self._shown.concerns(entry):
            return entry
        shown = self._overlays.show(shape, entry, self._shown, self._publishes_unready(shape, entry))
        if shown is not entry:
            self._pods.mark_used()
        return shown

    def _publishes_unready(self, shape: Shape, entry: Entry) -> bool:
        key = key_of(entry.namespace, service_name(shape, entry))
        mirror = self._mirrors[SERVICES].served.mirror if SERVICES in self._mirrors else None
        if mirror is None or not (mirror.shape and (service := mirror.get(key))):
            return False
        return decode_item(service.raw, mirror.shape.encoding, "Service", _Service).spec.publish_not_ready_addresses

    def _release(self) -> None:
        """Forgets each pod that the cloud shows as it is, or of which kubelet has said nothing."""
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
                elif pods.kubelet.listed.get(uid, pod) == pod and self._agrees(Picture({uid: pod}), changed()):
                    done.append(uid)
        pods.forget(done)

    def _changed_entries(self) -> list[tuple[Shape, Entry]]:
        return [
            (shape, each)
            for share in self._endpoint_mirrors()
            if (shape := share.served.mirror.shape)
            for each in share.served.mirror.snapshot().entries()
            if self._rule(shape, each) is not each
        ]

    def _agrees(self, part: Picture, changed: list[tuple[Shape, Entry]]) -> bool:
        """Whether this part of what is shown makes no difference."""
        return all(
            overlaid(shape, each, part, self._publishes_unready(shape, each)) is each
            for shape, each in changed
            if part.concerns(each)
        )


def _concerned(served: ServedMirror, picture: Picture) -> Iterator[Entry]:
    if picture:
        yield from filter(picture.concerns, served.mirror.snapshot().entries())
