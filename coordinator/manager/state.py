"""What the manager knows of the cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from coordinator.manager.manifests import ACCOUNT, MANAGED, Placement, placement
from coordinator.manager.policy import NodeFacts, timestamp
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import WireError
from kubewire.reflector.informer import Collection, Informer, whole_object
from kubewire.runtime.tasks import Signal
from poolapi import absences, contract

T = TypeVar("T")


class ClusterState:
    """The informers that the controllers share, like client-go's `SharedInformerFactory`, and the chart's settings."""

    def __init__(self, client: ApiClient, settings: contract.ClusterSettings) -> None:
        self.client, self.settings = client, settings
        """`settings` holds the last ones that were valid."""
        self.changed = Signal()
        self.changes = 0
        self.informers: list[Informer[Any]] = []
        self._settings_problem = ""
        self._questions: dict[str, absences.Questions] | None = None
        system, own = contract.config_maps(contract.SETTINGS_NAMESPACE), f"/namespaces/{settings.namespace}"
        published = self.inform("the settings", Collection(system, contract.SETTINGS_NAME), whole_object)
        published.on_item = lambda _, found: self._take_settings(found)
        self.root_ca = self.inform("the cluster's CA", Collection(system, contract.ROOT_CA), whole_object)
        services = contract.KUBERNETES_SERVICE.rpartition("/")
        self.service = self.inform("the kubernetes Service", Collection(services[0], services[2]), whole_object)
        self.nodes = self.inform("Nodes", Collection("/api/v1/nodes", metadata_only=True), node_facts)
        self.requests = self.inform("CSRs", Collection(contract.CSRS), whole_object)
        self.account = self.inform("its account", Collection(f"/api/v1{own}/serviceaccounts", ACCOUNT), whole_object)
        self.pods: Informer[Placement] = self.inform(
            "coordinators' pods", Collection(f"/api/v1{own}/pods", labels=MANAGED), placement
        )
        self.secrets = ManagedObjects(self, f"/api/v1{own}/secrets")
        self.config_maps = ManagedObjects(self, f"/api/v1{own}/configmaps")
        self.deployments = ManagedObjects(self, f"/apis/apps/v1{own}/deployments")

    @property
    def live(self) -> bool:
        """Whether every informer is live. Nothing may be denied or deleted for being absent from a stale cache."""
        return all(each.live for each in self.informers)

    @property
    def problems(self) -> list[str]:
        return list(filter(None, [self._settings_problem, *(each.problem for each in self.informers)]))

    def pools(self) -> dict[str, list[str]]:
        """Returns each pool's node names. A pool exists for as long as it has a node."""
        found: dict[str, list[str]] = {}
        for name, node in sorted(self.nodes.items.items()):
            if pool := node.pool(self.settings):
                found.setdefault(pool, []).append(name)
        return found

    def ask(self, questions: dict[str, absences.Questions]) -> None:
        """Sets what each pool's ConfigMap is to ask about its absent nodes."""
        if questions != self._questions:
            self._questions = questions
            self.note_change()

    def questions_for(self, pool: str) -> dict[str, str]:
        """Returns that part of the pool's ConfigMap. Until this replica has looked, what is there stands."""
        if not self.settings.autonomy:
            return {}
        if self._questions is None:
            held = (self.config_maps.get(contract.pool_object_name(pool)) or {}).get("data") or {}
            return {absences.KEY: held[absences.KEY]} if absences.KEY in held else {}
        return {absences.KEY: str(self._questions[pool])} if pool in self._questions else {}

    def note_change(self) -> None:
        self.changes += 1
        self.changed.notify()

    def inform(self, what: str, where: Collection, keep: Callable[[Object], T]) -> Informer[T]:
        informer = Informer(what, self.client, lambda: where, keep)
        informer.on_change = self.note_change
        self.informers.append(informer)
        return informer

    def _take_settings(self, config_map: Object | None) -> None:
        try:
            settings = contract.ClusterSettings.of(config_map or {})
            if settings.namespace != self.settings.namespace:
                raise WireError(f"they are now those of a manager in namespace {settings.namespace}")
        except WireError as error:
            self._settings_problem = f"keeping the earlier settings: {error}"
        else:
            self.settings, self._settings_problem = settings, ""


class ManagedObjects:
    """Caches, writes and deletes the objects of one kind that the manager has made."""

    def __init__(self, state: ClusterState, path: str) -> None:
        self._client, self._path, self._prefix = state.client, path, f"{state.settings.namespace}/"
        self._informer = state.inform(path.rpartition("/")[2], Collection(path, labels=MANAGED), whole_object)

    def get(self, name: str) -> Object | None:
        return self._informer.items.get(self._prefix + name)

    def all(self) -> list[Object]:
        return list(self._informer.items.values())

    async def put(self, wanted: Object) -> None:
        """Creates or replaces the object.

        It replaces only the cached resourceVersion, so that a deposed leader's late write is refused.
        """
        name = wanted["metadata"]["name"]
        if held := self.get(name):
            kept = {key: held["metadata"].get(key) for key in ("resourceVersion", "finalizers")}
            written = await self._client.call(
                "PUT", f"{self._path}/{name}", wanted | {"metadata": wanted["metadata"] | kept}
            )
        else:
            written = await self._client.call("POST", self._path, wanted)
        self._informer.absorb(written)

    async def delete(self, held: Object) -> None:
        only_this = {"preconditions": {"uid": held["metadata"]["uid"]}}
        await self._client.call("DELETE", f"{self._path}/{held['metadata']['name']}", only_this)


def node_facts(item: Object) -> NodeFacts:
    labels = item["metadata"].get("labels") or {}
    return NodeFacts(
        timestamp(item["metadata"]["creationTimestamp"]),
        labels.get(contract.POOL_LABEL, ""),
        labels.get(contract.OPENYURT_POOL_LABEL, ""),
    )
