"""What the manager knows of the cluster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from coordinator.manager import node_conditions
from coordinator.manager.fleet.objects import KnownHub, KnownPool
from coordinator.manager.manifests import ACCOUNT, MANAGED, POOL, placement
from coordinator.manager.policy import NodeFacts, timestamp
from coordinator.manager.rollouts.model import Reason
from coordinator.manager.verdicts import Member
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import WireError
from kubewire.reflector.informer import Collection, Informer, whole_object
from kubewire.runtime.tasks import Signal
from poolapi import absences, contract
from poolapi.fleet import HUBS, POOLS

T = TypeVar("T")

NODES = "/api/v1/nodes"
SETTINGS = f"{contract.config_maps(contract.SETTINGS_NAMESPACE)}/{contract.SETTINGS_NAME}"
PoolHandler = Callable[[str], None]
"""Is called with a pool's name, which is empty for no pool."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KnownNode(NodeFacts):
    """All that any controller needs of a Node. kubelet's periodic report changes none of it, and so wakes nobody."""

    uid: str
    member: Member
    """As if it were in no pool, so that it does not depend on the chart's settings."""
    ready: bool = True

    @classmethod
    def of(cls, node: Object) -> KnownNode:
        metadata, labels = node["metadata"], node["metadata"].get("labels") or {}
        pools = labels.get(contract.POOL_LABEL, ""), labels.get(contract.OPENYURT_POOL_LABEL, "")
        member = node_conditions.member(node, "", "")
        conditions = (node.get("status") or {}).get("conditions") or ()
        ready = any((each.get("type"), each.get("status")) == ("Ready", "True") for each in conditions)
        return cls(timestamp(metadata["creationTimestamp"]), *pools, uid=metadata["uid"], member=member, ready=ready)


class ClusterState:
    """The informers that the controllers share, like client-go's `SharedInformerFactory`, and the chart's settings.

    `changed` wakes the controllers that work in rounds. What belongs to one pool or one hub goes only to handlers.
    """

    def __init__(self, client: ApiClient, settings: contract.ClusterSettings) -> None:
        self.client, self.settings = client, settings
        """`settings` holds the last ones that were valid."""
        self.changed = Signal()
        self.changes = 0
        self.members: dict[str, set[str]] = {}
        """Each pool's node names. A pool exists for as long as it has a node."""
        self.membership_handlers: list[PoolHandler] = []
        self.question_handlers: list[PoolHandler] = []
        self.release_handlers: list[PoolHandler] = []
        self.release_reasons: dict[str, tuple[str, Reason]] = {}
        """By pool, the digest of the release that it was last planned for, and where it stood."""
        self.informers: list[Informer[Any]] = []
        self._pool_of: dict[str, str] = {}
        self._settings_problem = ""
        self._questions: dict[str, absences.Questions] | None = None
        system, own = contract.config_maps(contract.SETTINGS_NAMESPACE), f"/namespaces/{settings.namespace}"
        self._published = self.inform("the settings", Collection(system, contract.SETTINGS_NAME), whole_object)
        self._published.on_item = lambda _, found: self._take_settings(found)
        self.root_ca = self.inform("the cluster's CA", Collection(system, contract.ROOT_CA), whole_object)
        services = contract.KUBERNETES_SERVICE.rpartition("/")
        self.service = self.inform("the kubernetes Service", Collection(services[0], services[2]), whole_object)
        self.nodes = self.inform("Nodes", Collection(NODES), KnownNode.of)
        self.nodes.on_item = self._place
        self.requests = self.inform("CSRs", Collection(contract.CSRS), whole_object)
        self.account = self.inform("its account", Collection(f"/api/v1{own}/serviceaccounts", ACCOUNT), whole_object)
        pods = Collection(f"/api/v1{own}/pods", labels=MANAGED)
        self.pods = self.inform("coordinators' pods", pods, placement, starts_rounds=False)
        self.secrets = ManagedObjects(self, f"/api/v1{own}/secrets")
        self.config_maps = ManagedObjects(self, f"/api/v1{own}/configmaps")
        self.deployments = ManagedObjects(self, f"/apis/apps/v1{own}/deployments", metadata_only=True)
        self._essential = tuple(self.informers)
        self.hubs = self.inform("Hubs", Collection(HUBS), KnownHub.of, starts_rounds=False)
        self.pools = self.inform("Pools", Collection(POOLS), KnownPool.of, starts_rounds=False)

    @property
    def live(self) -> bool:
        """Whether the informers are live. Nothing may be denied or deleted for being absent from a stale cache.

        Those of Hubs and Pools are left out, so that certificates and pods do not depend on a CRD.
        """
        return all(each.live for each in self._essential)

    @property
    def problems(self) -> list[str]:
        return list(filter(None, [self._settings_problem, *(each.problem for each in self.informers)]))

    def pool_of(self, node: str) -> str:
        return self._pool_of.get(node, "")

    async def read_settings(self) -> None:
        """Brings `settings` up to now. Raises one of PEER_ERRORS."""
        self._published.absorb(await self.client.call("GET", SETTINGS))

    def ask(self, questions: dict[str, absences.Questions]) -> None:
        """Sets what each pool's ConfigMap is to ask about its absent nodes."""
        before, self._questions = self._questions, questions
        for pool in self.members if before is None else before.keys() | questions.keys():
            if before is None or before.get(pool) != questions.get(pool):
                for handler in self.question_handlers:
                    handler(pool)

    def questions_for(self, pool: str) -> dict[str, str]:
        """Returns that part of the pool's ConfigMap. Until this replica has looked, what is there stands."""
        if not self.settings.autonomy:
            return {}
        if self._questions is None:
            held = (self.config_maps.get(contract.pool_object_name(pool)) or {}).get("data") or {}
            return {absences.KEY: held[absences.KEY]} if absences.KEY in held else {}
        return {absences.KEY: str(self._questions[pool])} if pool in self._questions else {}

    def tell_of_releases(self, reasons: dict[str, tuple[str, Reason]]) -> None:
        before, self.release_reasons = self.release_reasons, reasons
        for pool in before.keys() | reasons.keys():
            if before.get(pool) != reasons.get(pool):
                for handler in self.release_handlers:
                    handler(pool)

    def note_change(self) -> None:
        self.changes += 1
        self.changed.notify()

    def inform(
        self, what: str, where: Collection, keep: Callable[[Object], T], *, starts_rounds: bool = True
    ) -> Informer[T]:
        informer = Informer(what, self.client, lambda: where, keep)
        informer.on_state = self.note_change
        if starts_rounds:
            informer.handlers.append(lambda key, old, new: self.note_change())
        self.informers.append(informer)
        return informer

    def _place(self, name: str, node: KnownNode | None) -> None:
        """Keeps `members` true to one Node."""
        before, pool = self.pool_of(name), node.pool(self.settings) if node else ""
        if pool == before:
            return
        if before:
            del self._pool_of[name]
            self.members[before].remove(name)
            if not self.members[before]:
                del self.members[before]
        if pool:
            self._pool_of[name] = pool
            self.members.setdefault(pool, set()).add(name)
        for handler in self.membership_handlers:
            handler(before)
            handler(pool)

    def _take_settings(self, config_map: Object | None) -> None:
        try:
            settings = contract.ClusterSettings.of(config_map or {})
            if settings.namespace != self.settings.namespace:
                raise WireError(f"they are now those of a manager in namespace {settings.namespace}")
        except WireError as error:
            self._settings_problem = f"keeping the earlier settings: {error}"
        else:
            self.settings, self._settings_problem = settings, ""
            for name, node in self.nodes.items.items():  # the settings say which labels name a pool
                self._place(name, node)


class ManagedObjects:
    """Caches, writes and deletes the objects of one kind that the manager has made."""

    def __init__(self, state: ClusterState, path: str, *, metadata_only: bool = False) -> None:
        self._state, self._client, self._path = state, state.client, path
        self._prefix = f"{state.settings.namespace}/"
        self.pool_handlers: list[PoolHandler] = []
        where = Collection(path, labels=MANAGED, metadata_only=metadata_only)
        keep = _metadata if metadata_only else whole_object
        self._informer = state.inform(path.rpartition("/")[2], where, keep, starts_rounds=False)
        self._informer.handlers.append(self._changed)

    def _changed(self, key: str, old: Object | None, new: Object | None) -> None:
        for pool in {pool_label(each) for each in (old, new) if each}:
            if not pool:
                self._state.note_change()
            for handler in self.pool_handlers:
                handler(pool)

    def get(self, name: str) -> Object | None:
        return self._informer.items.get(self._prefix + name)

    def all(self) -> list[Object]:
        return list(self._informer.items.values())

    def absorb(self, read: Object) -> None:
        self._informer.absorb(read)

    async def put(self, wanted: Object) -> None:
        """Creates the object, or replaces the cached version of it."""
        if held := self.get(wanted["metadata"]["name"]):
            await self.replace(held, wanted)
        else:
            self._informer.absorb(await self._client.call("POST", self._path, wanted))

    async def replace(self, held: Object, wanted: Object) -> None:
        """Replaces only that version, so that a write from a stale cache or by a deposed leader is refused."""
        kept = {key: held["metadata"].get(key) for key in ("resourceVersion", "finalizers")}
        path, body = f"{self._path}/{held['metadata']['name']}", wanted | {"metadata": wanted["metadata"] | kept}
        self._informer.absorb(await self._client.call("PUT", path, body))

    async def delete(self, held: Object) -> None:
        only_this = {"preconditions": {"uid": held["metadata"]["uid"]}}
        await self._client.call("DELETE", f"{self._path}/{held['metadata']['name']}", only_this)


def pool_label(held: Object) -> str:
    return str((held["metadata"].get("labels") or {}).get(POOL, ""))


def _metadata(item: Object) -> Object:
    return {"metadata": whole_object(item)["metadata"]}
