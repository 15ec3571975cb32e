"""Learns this node's pool and address family from the cluster, and restarts the hub's parts when they change."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from kubewire.api.resources import NODES, is_dns_subdomain
from kubewire.client.rest import Object
from kubewire.errors import ApiError, suppress_codes
from kubewire.reflector.informer import Collection
from kubewire.runtime.tasks import Signal, first_of
from poolapi import contract
from poolapi.contract import OPENYURT_POOL_LABEL, POOL_LABEL
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache.writes.handlers import WriteHandler
from yurthub.identity.defaults import Learnt, learnt_file, name_in, with_learnt
from yurthub.identity.lease_homes import REMEMBER_SECONDS, LeaseHomes
from yurthub.request.context import RequestContext
from yurthub.upstream.client import CloudClient
from yurthub.upstream.informers import NodeInformer
from yurthub.upstream.link import Link
from yurthub.upstream.published import PublishedSettings


def _fixed_at_start(settings: Settings) -> object:
    """Returns the settings that cannot change under running components."""
    return settings.enable_coordinator and settings.nodepool_name, settings.pods_address


class NodeIdentity(Component, WriteHandler):
    """Follows this node's Node and its pool's ConfigMap, and saves what they say."""

    def __init__(
        self,
        given: Settings,
        learnt: Learnt,
        cloud: CloudClient,
        link: Link,
        published: PublishedSettings,
        start_again: Callable[[Learnt], None],
    ) -> None:
        """`given` are the settings as they were before `learnt` filled them in."""
        self._given, self._running = given, with_learnt(given, learnt)
        self._cloud, self._link, self._published, self._start_again = cloud, link, published, start_again
        self.learnt, self._file = replace(learnt, node=given.node_name, host_name=given.host_name), learnt_file(given)
        self.node = NodeInformer(cloud, Collection(NODES.path, given.node_name, metadata_only=True))
        self.changed = Signal(published.changed)
        """Notified when `node`, `pool` or `lease_homes` may have changed."""
        self.lease_homes = LeaseHomes(learnt, in_pool=bool(self._running.nodepool_name))
        self.on_record: list[tuple[Callable[[Object | None], Awaitable[None]], Callable[[str], None]]] = []
        """Pairs of callbacks, for each state of the pool's ConfigMap and for why it cannot be read."""
        self.pool_record: Object | None = None
        """The ConfigMap of the pool that the node is in now, once that has been read."""
        self._record_of: tuple[str, bool | None] | None = None
        """A pool whose ConfigMap has been read, and whether that says that it has a coordinator."""
        self._knows_family = "dummy_if_ip" not in given.defaulted or not given.pods_address
        self._has_read_node = self._settled = False
        self._kubelets_name = ""

    @property
    def pool(self) -> str | None:
        return self._given.nodepool_name or self.learnt.pool or None

    @property
    def is_in_no_pool(self) -> bool:
        """Whether the cloud has said so. A pool that is merely not known yet does not count."""
        return self._settled and bool(self.node.only) and not (self.pool or self._labelled_pool())

    def loops(self) -> Loops:
        return {
            "the watch of the Node": self._follow_node,
            "the watch of the pool's record": self._follow_record,
            "the node's identity": self._run,
            "the memory of Leases that have moved": self._forget_former_homes,
        }

    def status(self) -> dict[str, Any]:
        found = {"settled": self._settled, "chart": bool(self._published.settings), "faults": list(self._faults())}
        return {"pool": self.pool, "identity": found}

    def problems(self) -> list[str]:
        return [*self._faults(), self._file.problem]

    def notice(self, context: RequestContext) -> None:
        info = context.info
        if info.namespace == "kube-node-lease" and info.name and context.is_from_kubelet:
            self._kubelets_name = info.name

    def _faults(self) -> Iterator[str]:
        given, labelled = self._given, self.learnt.pool
        for whose, name in (
            ("its certificate", name_in(self._cloud.credential.key_pair)),
            ("kubelet", self._kubelets_name),
        ):
            if name not in ("", given.node_name):
                yield f"the hub takes this node for {given.node_name}, but {whose} says {name}; correct --node-name"
                break
        if given.nodepool_name and labelled not in ("", given.nodepool_name):
            yield f"--nodepool-name is {given.nodepool_name}, but the Node's label says {labelled}; remove the flag"
        elif self._settled and self.node.only and not labelled and given.enable_coordinator and self._uses_manager:
            yield f"--enable-coordinator is set, but the Node is in no pool; give it the label {POOL_LABEL}"

    @property
    def _uses_manager(self) -> bool:
        return not self._given.coordinator_pki_dir

    async def _follow_node(self) -> None:
        async def changed() -> None:
            if self.node.only and not (self._knows_family or self.node.error):
                await self._learn_family()
            self._has_read_node = self.node.objects is not None or bool(self.node.refusal)
            self.changed.notify()

        await self.node.run_on(self._link, lambda: not self._link.down, changed)

    @property
    def _labels(self) -> dict[str, str]:
        return (self.node.only or {}).get("metadata", {}).get("labels") or {}

    def _labelled_pool(self) -> str:
        """Returns the pool that the manager sees this node in. While the Node is unknown, that is the last one."""
        if not self.node.only:
            return self.learnt.pool
        trusts = self._published.settings and self._published.settings.trust_open_yurt_label
        name = self._labels.get(POOL_LABEL) or (trusts and self._labels.get(OPENYURT_POOL_LABEL)) or ""
        return name if is_dns_subdomain(name) else ""

    async def _follow_record(self) -> None:
        published = self._published

        def where() -> tuple[str, str, str]:
            pool = self._given.nodepool_name or self._labelled_pool()
            has_record = self._uses_manager or pool == self._labelled_pool()  # the manager knows only labels
            return pool if has_record else "", published.namespace, published.problem

        def listeners() -> list[Any]:
            return self.on_record if pool == self._running.nodepool_name else []

        async def take(record: Object | None) -> None:
            self.pool_record = record
            for callback, _ in listeners():
                await callback(record)
            chart = published.settings
            runs = record and chart and chart.coordinator.replicas and (record.get("data") or {}).get("replicas") != "0"
            self._record_of = pool, None if record is None else bool(runs)

        def failed(why: str) -> None:
            for _, callback in listeners():
                callback(why)

        while True:
            pool, namespace, problem = seen = where()
            moved = self.changed.until(lambda: where() != seen)  # noqa: B023
            self.pool_record = None
            if pool and namespace:
                await first_of(
                    moved, published.follow_config_map(namespace, contract.pool_object_name(pool), take, failed)
                )
            else:
                failed(problem)
                await moved

    async def _run(self) -> None:
        while True:
            changed = self.changed.next()
            self._review()
            await changed

    async def _forget_former_homes(self) -> None:
        while True:
            await self.changed.until(lambda: self.lease_homes.former)
            await asyncio.sleep(REMEMBER_SECONDS / 10)
            self.lease_homes.forget_old()
            self._save(self.learnt)

    def _save(self, learnt: Learnt) -> None:
        self.learnt = replace(learnt, former_site_leases=tuple(self.lease_homes.former))
        self._file.keep(msgspec.json.encode(self.learnt))

    async def _learn_family(self) -> None:
        """Reads the Node's addresses, which the watch of its metadata lacks. Raises one of PEER_ERRORS."""
        listed = ()
        with suppress_codes(ApiError, 403, 404):
            node = await self._cloud.call("GET", f"{NODES.path}/{self._given.node_name}")
            listed = (node.get("status") or {}).get("addresses") or ()
        if addresses := [each["address"] for each in listed if each["type"] in ("InternalIP", "ExternalIP")]:
            self._knows_family = True
            self.learnt = replace(self.learnt, ipv6_only=all(":" in each for each in addresses))

    def _review(self) -> None:
        """Saves what the cluster says, once every part of it has been read."""
        published, given, pool = self._published, self._given, self._labelled_pool()
        own = given.nodepool_name or pool
        if own or (self._uses_manager and OPENYURT_POOL_LABEL in self._labels):
            published.need()
        unread = published.needed and not published.answered
        unread |= bool(own and published.settings and self._uses_manager and (self._record_of or "")[:1] != (own,))
        if unread or not self._has_read_node:
            return
        learnt, moved = replace(self.learnt, pool=pool), own != (self.pool or "")
        said = self._record_of[1] if self._record_of and self._record_of[0] == own else None
        if said is not None or moved:  # while a pool's ConfigMap is missing, its coordinator may well still run
            learnt = replace(learnt, has_coordinator=said)
        if chart := published.settings:
            learnt = replace(learnt, pool_duration=chart.pool_duration if pool and chart.autonomy else "")
            learnt = replace(learnt, image_registries=chart.image_registries)
        # Settings that cannot be read change nothing: an apiserver that is starting forbids what RBAC allows.
        patterns = chart.site_leases if chart else self.lease_homes.patterns
        has_news = self.lease_homes.learn(patterns if own else ())
        self._save(replace(learnt, site_leases=patterns if own else None))
        was_in_no_pool = self.is_in_no_pool and not moved
        self._settled = _fixed_at_start(with_learnt(given, learnt)) == _fixed_at_start(self._running)
        if not self._settled:
            self._start_again(self.learnt)
        if has_news or (moved and self._settled) or self.is_in_no_pool != was_in_no_pool:
            self.changed.notify()
