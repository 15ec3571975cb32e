"""Puts pods' live addresses and readiness into an EndpointSlice or an Endpoints object. Pure."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES
from kubewire.codec import protobuf
from kubewire.codec.editing import Json, edited
from kubewire.codec.objects import CachedObject, Shape, decode_json

_MANAGED_BY = "endpointslice.kubernetes.io/managed-by"
_SLICE_CONTROLLER = "endpointslice-controller.k8s.io"
_ENDPOINTS_MANAGED_BY, _ENDPOINTS_CONTROLLER = "endpoints.kubernetes.io/managed-by", "endpoint-controller"


class LivePod(msgspec.Struct, frozen=True):
    """A pod's current addresses and readiness, as kubelet reports them. It is part of the stored format."""

    namespace: str
    addresses: tuple[str, ...] = ()
    """Empty while the pod has no sandbox."""
    ready: bool = False


@dataclass(frozen=True)
class LiveNode:
    """One node's live pods, and whether the node is silent: its hub or its kubelet has stopped responding."""

    pods: Mapping[str, LivePod] = field(default_factory=dict)
    """The node's pods, by UID."""
    silent: bool = False

    @cached_property
    def addresses(self) -> set[str]:
        return {address for pod in self.pods.values() for address in pod.addresses}


@dataclass(frozen=True)
class SitePods:
    """A snapshot of the live pods that the overlay shows in place of the cloud's state."""

    own: Mapping[str, LivePod] = field(default_factory=dict)
    """This node's pods, by UID."""
    nodes: Mapping[str, LiveNode] = field(default_factory=dict)
    """The overlaid nodes, by name. A node's report counts only for the endpoints that the cloud places on that node."""

    def __bool__(self) -> bool:
        return bool(self.own or self.nodes)

    def concerns(self, entry: CachedObject) -> bool:
        """A cheap pre-check, which is true for every object that the overlay would change."""
        return bool(self._own_in(entry) or (self.nodes and self._node_names.search(entry.raw)))

    def part_for(self, entry: CachedObject, nodes: Iterable[str]) -> object:
        """Returns the part of this snapshot that matters to the object, given the nodes that the object names.

        Two snapshots with equal parts overlay the object alike.
        """
        return self._own_in(entry) and self.own, [self.nodes.get(name) for name in nodes]

    def _own_in(self, entry: CachedObject) -> bool:
        return any(uid in entry.raw for uid in self._own_uids.get(entry.namespace, ()))

    def about(self, endpoint: Json) -> tuple[LivePod | None, LiveNode] | None:
        """Returns the live pod and node behind an endpoint, or None if the endpoint is to stay as it is.

        The pod is None if nothing is known of it except that its node is silent.
        """
        uid = (endpoint.get("targetRef") or {}).get("uid", "")
        if uid in self.own:
            return self.own[uid], self._own_node
        node = self.nodes.get(endpoint.get("nodeName") or "")
        return (node.pods.get(uid), node) if node and uid and (node.silent or uid in node.pods) else None

    @cached_property
    def _own_node(self) -> LiveNode:
        return LiveNode(self.own)

    @cached_property
    def _own_uids(self) -> dict[str, list[bytes]]:
        found: dict[str, list[bytes]] = {}
        for uid, pod in self.own.items():
            found.setdefault(pod.namespace, []).append(uid.encode())
        return found

    @cached_property
    def _node_names(self) -> re.Pattern[bytes]:
        return re.compile(b"|".join(re.escape(name.encode()) for name in sorted(self.nodes)))


def service_name(shape: Shape, entry: CachedObject) -> str:
    return entry.labels.get("kubernetes.io/service-name", "") if shape.type.resource == ENDPOINT_SLICES else entry.name


def _has_own_addresses(entry: CachedObject) -> bool:
    """Whether the object lists the pods' own IPs, because Kubernetes' own controller wrote it.

    Another controller may list the addresses of a second network.
    """
    labels = entry.labels
    by_slice_controller = labels.get(_MANAGED_BY, _SLICE_CONTROLLER) == _SLICE_CONTROLLER
    return by_slice_controller and labels.get(_ENDPOINTS_MANAGED_BY, _ENDPOINTS_CONTROLLER) == _ENDPOINTS_CONTROLLER


def overlaid(shape: Shape, entry: CachedObject, site_pods: SitePods, publishes_unready: bool) -> CachedObject:
    """Returns the object with the live pods applied, or `entry` itself if that changes nothing."""
    is_slice = shape.type.resource == ENDPOINT_SLICES
    listed = "endpoints" if is_slice else "subsets"
    view = _EndpointEditor(site_pods, publishes_unready, _has_own_addresses(entry))
    if is_slice and shape.encoding is Encoding.PROTOBUF and not view.changes_any(entry.raw):
        return entry

    def overlay(body: Json) -> bool:
        if before := body.get(listed):
            body[listed] = [new for each in before if (new := (view.endpoint if is_slice else view.subset)(each))]
        return True

    raw = edited(entry.raw, shape.encoding, shape.type.kind, overlay)
    return entry if raw is entry.raw or raw is None else entry.with_raw(raw)


class _Made(NamedTuple):
    """A cached result of `overlaid`, with the inputs that it was made from."""

    nodes: tuple[str, ...]
    inputs: object
    shown: CachedObject | None
    """The overlaid object. None if that is the original, which must not be kept alive from here."""


class OverlayCache:
    """Caches the results of `overlaid`, so that a change on one node recomputes only the objects that name it."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[CachedObject, _Made] = WeakKeyDictionary()

    def show(self, shape: Shape, entry: CachedObject, site_pods: SitePods, publishes_unready: bool) -> CachedObject:
        made = self._made.get(entry)
        nodes = made.nodes if made else _nodes_named(shape, entry)
        inputs = site_pods.part_for(entry, nodes), publishes_unready
        if not made or made.inputs != inputs:
            shown = overlaid(shape, entry, site_pods, publishes_unready)
            made = _Made(nodes, inputs, None if shown is entry else shown)
        self._made[entry] = made._replace(inputs=inputs)
        return made.shown or entry


def _nodes_named(shape: Shape, entry: CachedObject) -> tuple[str, ...]:
    if shape.encoding is Encoding.PROTOBUF:
        parsed = protobuf.parse(shape.type.kind, entry.raw)
        if shape.type.resource == ENDPOINT_SLICES:
            placed = parsed.endpoints
        else:
            placed = [each for subset in parsed.subsets for each in (*subset.addresses, *subset.notReadyAddresses)]
        return tuple({sys.intern(protobuf.text(each.nodeName)) for each in placed})
    whole = decode_json(entry.raw, Json)
    listed = [*(whole.get("endpoints") or ())]
    for subset in whole.get("subsets") or ():
        listed += [*(subset.get("addresses") or ()), *(subset.get("notReadyAddresses") or ())]
    return tuple({sys.intern(each.get("nodeName") or "") for each in listed})


class _EndpointEditor:
    """Rewrites single endpoints, or an Endpoints object's subsets, to match the live pods."""

    def __init__(self, site_pods: SitePods, publishes_unready: bool, own_addresses: bool) -> None:
        self._site_pods, self._publishes_unready, self._own_addresses = site_pods, publishes_unready, own_addresses

    def changes_any(self, raw: bytes) -> bool:
        """Whether any endpoint of a protobuf EndpointSlice would change.

        Most would not, so only the site's own endpoints are converted to find out.
        """
        nodes, own, convert = self._site_pods.nodes, self._site_pods.own, protobuf.converter("Endpoint")
        return any(
            self.endpoint(endpoint := convert(each)) is not endpoint
            for each in protobuf.parse("EndpointSlice", raw).endpoints
            if protobuf.text(each.nodeName) in nodes or (own and protobuf.text(each.targetRef.uid) in own)
        )

    def endpoint(self, endpoint: Json) -> Json | None:
        about = self._site_pods.about(endpoint)
        if about is None or not endpoint.get("addresses"):
            return endpoint
        address, live, serving = _state(*about, endpoint["addresses"][0], self._own_addresses)
        if address is None:
            return None
        conditions = endpoint.get("conditions") or {}
        ready = (live and self._publishes_unready) or (serving and not conditions.get("terminating"))
        was_ready = conditions.get("ready", True)
        if (address, ready, serving) == (endpoint["addresses"][0], was_ready, conditions.get("serving", was_ready)):
            return endpoint
        return endpoint | {"addresses": [address], "conditions": conditions | {"ready": ready, "serving": serving}}

    def subset(self, subset: Json) -> Json | None:
        lists: dict[str, list[Json]] = {"addresses": [], "notReadyAddresses": []}
        for listed_as in tuple(lists):
            for each in subset.get(listed_as) or ():
                if (about := self._site_pods.about(each)) is None:
                    lists[listed_as].append(each)
                    continue
                address, live, serving = _state(*about, each["ip"], self._own_addresses)
                if address is not None:
                    ready = serving or (live and self._publishes_unready)
                    lists["addresses" if ready else "notReadyAddresses"].append(each | {"ip": address})
        kept = {name: addresses for name, addresses in lists.items() if addresses}
        return kept and {name: value for name, value in subset.items() if name not in lists} | kept


def _state(pod: LivePod | None, node: LiveNode, listed: str, is_own: bool) -> tuple[str | None, bool, bool]:
    """Returns the address to show (None to drop the endpoint), whether the pod is there, and whether it is serving.

    kube-proxy keeps one endpoint for each address, so a dead one must not stay at an address that another pod has been
    given. A silent node's pod is only unready, as the cloud would show it.
    """
    if pod is None:
        return listed, True, False
    if not is_own and pod.addresses and listed not in node.addresses:
        return listed, True, pod.ready and not node.silent
    if live := next((each for each in pod.addresses if (":" in each) == (":" in listed)), None):
        return live, True, pod.ready and not node.silent
    return None if listed in node.addresses else listed, False, False
