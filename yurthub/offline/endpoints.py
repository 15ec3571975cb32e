"""Putting pods' live addresses and readiness into an EndpointSlice or an Endpoints object. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from kubewire import protobuf
from kubewire.entries import Entry, Shape, decode_json, item_bytes, make_entry
from kubewire.negotiation import Encoding
from kubewire.resources import ENDPOINT_SLICES

Json = dict[str, Any]


class LivePod(msgspec.Struct, frozen=True):
    """It is part of the stored format."""

    namespace: str
    addresses: tuple[str, ...] = ()
    """None of them while the pod has no sandbox."""
    ready: bool = False


def service_name(shape: Shape, entry: Entry) -> str:
    return entry.labels.get("kubernetes.io/service-name", "") if shape.type.resource == ENDPOINT_SLICES else entry.name


def overlaid(shape: Shape, entry: Entry, pods: Mapping[str, LivePod], publishes_unready: bool) -> Entry:
    """The entry itself if it shows these pods, by their UIDs, as they are."""
    is_slice = shape.type.resource == ENDPOINT_SLICES
    field, message = ("endpoints", "Endpoint") if is_slice else ("subsets", "Subset")
    whole = decode_json(item_bytes(shape, entry, Encoding.JSON), Json)
    view = _View(pods, publishes_unready)
    before = whole.get(field) or []
    after = [new for each in before if (new := (view.endpoint if is_slice else view.subset)(each))]
    if after == before:
        return entry
    if shape.encoding is Encoding.JSON:
        return make_entry(shape, msgspec.json.encode(whole | {field: after}))
    parsed = protobuf.parse(shape.type.kind, entry.raw)
    parsed.ClearField(field)
    for each in after:
        getattr(parsed, field).add().MergeFromString(protobuf.serialize(message, each))
    return make_entry(shape, parsed.SerializeToString())


class _View:
    def __init__(self, pods: Mapping[str, LivePod], publishes_unready: bool) -> None:
        self._pods, self._publishes_unready = pods, publishes_unready
        self._taken = {address for pod in pods.values() for address in pod.addresses}

    def endpoint(self, endpoint: Json) -> Json | None:
        pod = self._pod(endpoint)
        if pod is None or not endpoint.get("addresses"):
            return endpoint
        address, live = self._address(pod, endpoint["addresses"][0])
        if address is None:
            return None
        conditions, serving = endpoint.get("conditions") or {}, live and pod.ready
        ready = (live and self._publishes_unready) or (serving and not conditions.get("terminating"))
        was_ready = conditions.get("ready", True)
        if (address, ready, serving) == (endpoint["addresses"][0], was_ready, conditions.get("serving", was_ready)):
            return endpoint
        return endpoint | {"addresses": [address], "conditions": conditions | {"ready": ready, "serving": serving}}

    def subset(self, subset: Json) -> Json | None:
        lists: dict[str, list[Json]] = {"addresses": [], "notReadyAddresses": []}
        for listed_as in tuple(lists):
            for each in subset.get(listed_as) or ():
                if (pod := self._pod(each)) is None:
                    lists[listed_as].append(each)
                    continue
                address, live = self._address(pod, each["ip"])
                if address is not None:
                    ready = live and (pod.ready or self._publishes_unready)
                    lists["addresses" if ready else "notReadyAddresses"].append(each | {"ip": address})
        kept = {name: addresses for name, addresses in lists.items() if addresses}
        return kept and {name: value for name, value in subset.items() if name not in lists} | kept

    def _pod(self, endpoint: Json) -> LivePod | None:
        return self._pods.get((endpoint.get("targetRef") or {}).get("uid", ""))

    def _address(self, pod: LivePod, listed: str) -> tuple[str | None, bool]:
        """What to show, and whether the pod is there. kube-proxy keeps one endpoint for each address, so a dead one
        must not stay at an address that another pod has been given.
        """
        live = next((each for each in pod.addresses if (":" in each) == (":" in listed)), None)
        return (live, True) if live else (None if listed in self._taken else listed, False)
