"""Exchanges pod reports with the pool's other hubs, through the coordinator."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

import msgspec

from kubewire.errors import PEER_ERRORS
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import Signal, first_of, now
from poolapi.client import PoolClient
from poolapi.pod_reports import MOST_PODS, PodReport, PodReportUpdate, PodState, is_endpoint_address
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import CacheStore
from yurthub.overlay.local_pods import LivePods
from yurthub.overlay.neighbours import Neighbours
from yurthub.pool.coordinators import Coordinators

_KEY = Key(Kind.STATE, HUB, name="site")
_RETRY_SECONDS = 0.5


class SavedRoster(msgspec.Struct, frozen=True):
    """The pool's nodes and which were silent, saved for the hub's next run. It is part of the stored format."""

    format: int = 1
    pool: str = ""
    nodes: tuple[str, ...] = ()
    silent: tuple[str, ...] = ()


class NodePods(msgspec.Struct, frozen=True):
    """One node's pods, as `yurthub pods` shows them."""

    node: str
    silent: bool
    """Whether the node's hub or kubelet is silent. Its pods are then those of its last report."""
    pods: tuple[PodState, ...] | None
    """The node's pods, or None if they are not known."""


class PodReportClient(Component):
    """Sends this node's pod report to the coordinator, and follows the other nodes' reports there."""

    def __init__(
        self, settings: Settings, store: CacheStore, pods: LivePods, coordinators: Coordinators | None
    ) -> None:
        self.node_name, self._pool = settings.node_name, settings.nodepool_name or ""
        self._store, self._pods, self._coordinators = store, pods, coordinators
        roster = self._recall()
        if self.node_name in roster.silent:
            pods.kubelet.recall_silence()
        self.neighbours = Neighbours(self.node_name, roster.nodes if coordinators else (), roster.silent, now())
        self.changed = Signal()
        """Notified when another node's report or silence has changed."""
        self.problem = "the coordinator has not answered yet" if coordinators else "this hub uses no coordinator"
        """Why the other nodes' reports are not arriving."""
        self.on_update: Callable[[PodReportUpdate | None], None] = lambda news: None
        """Called with each of the coordinator's answers, and with None when the hub has lost or left it."""
        self._report: PodReport | None = None
        self._made_of: object = None
        self._posted: PodReport | None = None
        self._due = Signal()
        self._failures = FailureLog("the other nodes' pods are not being heard of")

    @property
    def pooled(self) -> bool:
        return self._coordinators is not None

    def nodes(self) -> list[NodePods]:
        """Returns the pods of every known node, including this one."""
        own = NodePods(self.node_name, self._pods.kubelet.silent, _pods_of(self._report))
        others = [NodePods(name, each.silent, _pods_of(each.report)) for name, each in self.neighbours.nodes.items()]
        return sorted([own, *others], key=lambda each: each.node)

    def update_report(self, *, cut_off: bool) -> None:
        """Rebuilds this node's pod report, and saves the list of nodes, if either has changed."""
        pods, kubelet = self._pods.all, self._pods.kubelet
        if self._made_of != (made_of := (pods, cut_off, kubelet.silent)):
            states = [
                PodState(uid, pod.namespace, kubelet.names.get(uid, ""), _usable(pod.addresses), pod.ready)
                for uid, pod in pods.items()
            ]
            self._made_of, self._report = made_of, PodReport(tuple(states[:MOST_PODS]), cut_off, kubelet.silent)
            self._due.notify()
        nodes = self.neighbours.nodes
        silent = [name for name, each in nodes.items() if each.silent] + [self.node_name] * kubelet.silent
        if nodes or silent or _KEY in self._store.collections:
            roster = SavedRoster(1, self._pool, tuple(sorted(nodes)), tuple(sorted(silent)))
            if roster != self._recall():
                self._store.replace(_KEY, msgspec.json.encode(roster), 0, {})

    def loops(self) -> Loops:
        return {"the site's view": partial(self._run, self._coordinators)} if self._coordinators else {}

    async def _run(self, coordinators: Coordinators) -> None:
        async def until_left(client: PoolClient) -> None:
            await coordinators.changed.until(lambda: not coordinators.view or coordinators.client is not client)

        while True:
            await coordinators.changed.until(lambda: coordinators.view)
            client, pause, self._posted = coordinators.client, 0.0, None
            streams = bool(coordinators.view and coordinators.view.streams)
            try:
                await first_of(self._post(client), self._listen(client, streams), until_left(client))
                self.problem = coordinators.problem or "the hub is moving to another coordinator"
            except PEER_ERRORS as error:
                self._failures.note(str(error), goes_on=self.problem)
                self.problem, pause = str(error), _RETRY_SECONDS
            self.neighbours.lose_contact()
            self.on_update(None)
            self.changed.notify()
            await first_of(asyncio.sleep(pause), until_left(client))

    async def _post(self, client: PoolClient) -> None:
        while True:
            await self._due.until(lambda: self._report is not self._posted)
            report = self._report
            assert report
            await client.put_pod_report(report)
            self._posted = report

    async def _listen(self, client: PoolClient, streams: bool) -> None:
        def heard() -> object:
            return [(name, each.report, each.silent, each.current) for name, each in self.neighbours.nodes.items()]

        posted = self._posted
        async with contextlib.aclosing(client.pod_report_updates(streams=streams)) as updates:
            async for news in updates:
                before, self.problem = heard(), ""
                self.neighbours.take(news, now())
                self.on_update(news)
                if heard() != before:
                    self.changed.notify()
                if posted and self.node_name not in news.stated:
                    self._posted = None
                    self._due.notify()
                posted = self._posted

    def _recall(self) -> SavedRoster:
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            roster = msgspec.json.decode(self._store.collections[_KEY].about, type=SavedRoster)
            if roster.pool == self._pool:
                return roster
        return SavedRoster(pool=self._pool, format=0)


def _pods_of(report: PodReport | None) -> tuple[PodState, ...] | None:
    return report.pods if report else None


def _usable(addresses: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(is_endpoint_address, addresses))[:2]
