"""Reads, once, all that a preview needs of the child and the parent."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from kubewire.api.resources import NODES
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import LinkError
from kubewire.reflector.informer import Collection, Informer, whole_object
from nfd_agent.aggregate.free_resources import Claims
from nfd_agent.aggregate.job import pods_informer
from nfd_agent.aggregate.settings import Settings
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.resources import NODE_FEATURES, RULES, SUBSCRIPTIONS
from nfd_agent.clusters.parent import Parent
from nfd_agent.controller.runner import list_once
from nfd_agent.features.node_feature import NodeFeature, node_of
from nfd_agent.rules.model import RuleObject

T = TypeVar("T")
_FEATURES_A_PAGE = 50  # with a kernel's configuration, one takes some hundred KiB


@dataclass(slots=True)
class Snapshot:
    """Holds the objects of both clusters."""

    nodes: dict[str, Object] = field(default_factory=dict)
    rules: dict[str, RuleObject] = field(default_factory=dict)
    packed_features: dict[str, list[bytes]] = field(default_factory=dict)
    """Each node's NodeFeature objects. Decoded, those of a large cluster would take gigabytes."""
    claims: Claims = field(default_factory=Claims)
    cluster: ManagedCluster | None = None
    """None if no parent was named."""
    subscriptions: dict[str, Object] = field(default_factory=dict)

    def features_of(self, node: str) -> list[NodeFeature]:
        packed = self.packed_features.get(node, ())
        return [NodeFeature.of(msgspec.json.decode(zlib.decompress(each))) for each in packed]


async def read_snapshot(child: ApiClient, parent: Parent | None, settings: Settings) -> Snapshot:
    """Raises one of PEER_ERRORS. It closes the clients."""
    snapshot = Snapshot()
    try:
        snapshot.nodes = await _listed("the nodes", child, Collection(NODES.path), _without_images)
        snapshot.rules = await _listed("the NodeFeatureRules", child, Collection(RULES.path), RuleObject.of)
        features = Collection(NODE_FEATURES.path, may_be_undefined=True, page=_FEATURES_A_PAGE)
        for node, packed in (await _listed("the NodeFeatures", child, features, _packed)).values():
            snapshot.packed_features.setdefault(node, []).append(packed)
        if parent:
            await _read_parent(parent, snapshot)
        if parent and settings.resources:
            await list_once(pods := pods_informer(child, settings))
            for claim in pods.items.values():
                snapshot.claims.replace(None, claim)
    finally:
        await child.close()
        if parent:
            await parent.client.close()
    return snapshot


async def _read_parent(parent: Parent, snapshot: Snapshot) -> None:
    await list_once(parent.clusters)
    try:
        snapshot.cluster = parent.own_cluster()
    except ValueError as error:
        raise LinkError(str(error)) from None
    where = Collection(SUBSCRIPTIONS.path)
    snapshot.subscriptions = await _listed("the parent's Subscriptions", parent.client, where, whole_object)


async def _listed(what: str, client: ApiClient, where: Collection, keep: Callable[[Object], T]) -> dict[str, T]:
    await list_once(informer := Informer(what, client, lambda: where, keep))
    return informer.items


def _without_images(node: Object) -> Object:
    (node.get("status") or {}).pop("images", None)
    return whole_object(node)


def _packed(found: Object) -> tuple[str, bytes]:
    return node_of(found), zlib.compress(msgspec.json.encode(whole_object(found)), 1)
