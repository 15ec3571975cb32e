"""What both ends of a narrowed subscription can agree on about an object.

A hub is not sent a change to another site's endpoints. Its copy of that object so keeps an earlier resourceVersion, and
the gateway does not know which. An object's *essence* is the part that such a change leaves alone. It stands for the
object in digests and fingerprints, and as the base of a delta. A whole object and its narrowed form have the same one.
"""

from __future__ import annotations

import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES
from kubewire.codec import protobuf
from kubewire.codec.objects import CachedObject, Shape, decode_json
from kubewire.errors import WireError
from kubewire.runtime.tasks import Pacer
from poolapi.deltastream import deltas
from poolapi.topology import ADDRESS_LISTS, Narrowing

_TRIGGER_TIME = "endpoints.kubernetes.io/last-change-trigger-time"
_EACH_WRITE = ("resourceVersion", "generation", "managedFields")
_Placed = list[tuple[str, bytes]]


class Split(NamedTuple):
    """An EndpointSlice or an Endpoints object, taken apart."""

    common: bytes
    """All but the endpoints, and the metadata that changes with each write."""
    by_node: dict[str, bytes]


Splitter = Callable[[Shape, CachedObject], Split]


def split(shape: Shape, entry: CachedObject) -> Split:
    """Raises WireError."""
    try:
        common, placed = (_split_json if shape.encoding is Encoding.JSON else _split_protobuf)(shape, entry.raw)
        by_node = defaultdict(list)
        for node, endpoint in placed:
            by_node[sys.intern(node)].append(endpoint)
    except (AttributeError, TypeError) as error:
        raise WireError(f"{entry.key} is not a {shape.type.kind}: {error}") from None
    return Split(common, {node: deltas.joined(sorted(each)) for node, each in by_node.items() if node})


def _split_protobuf(shape: Shape, raw: bytes) -> tuple[bytes, _Placed]:
    parsed = protobuf.parse(shape.type.kind, raw)
    if shape.type.resource == ENDPOINT_SLICES:
        placed = [(protobuf.text(each.nodeName), each.SerializeToString()) for each in parsed.endpoints]
        parsed.ClearField("endpoints")
    else:
        placed = []
        for subset in parsed.subsets:
            ports = [each.SerializeToString() for each in subset.ports]
            placed += [
                (protobuf.text(each.nodeName), deltas.joined([name.encode(), each.SerializeToString(), *ports]))
                for name in ADDRESS_LISTS
                for each in getattr(subset, name)
            ]
        parsed.ClearField("subsets")
    for name in _EACH_WRITE:
        parsed.metadata.ClearField(name)
    annotations = parsed.metadata.annotations
    for place in reversed([place for place, each in enumerate(annotations) if each.key == _TRIGGER_TIME.encode()]):
        del annotations[place]
    return parsed.SerializeToString(), placed


def _split_json(shape: Shape, raw: bytes) -> tuple[bytes, _Placed]:
    body = decode_json(raw, dict[str, Any])
    placed = [(each.get("nodeName") or "", _sorted_json(each)) for each in body.pop("endpoints", None) or ()]
    for subset in body.pop("subsets", None) or ():
        placed += [
            (each.get("nodeName") or "", _sorted_json([name, each, subset.get("ports")]))
            for name in ADDRESS_LISTS
            for each in subset.get(name) or ()
        ]
    metadata = {name: value for name, value in body["metadata"].items() if name not in _EACH_WRITE}
    annotations = {key: value for key, value in (metadata.get("annotations") or {}).items() if key != _TRIGGER_TIME}
    return _sorted_json(body | {"metadata": metadata | {"annotations": annotations}}), placed


def _sorted_json(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _kept(parts: Split, narrowing: Narrowing) -> Iterator[bytes]:
    yield parts.common
    yield from (parts.by_node[node] for node in sorted(parts.by_node.keys() & narrowing.nodes))


def essence(shape: Shape, entry: CachedObject, narrowing: Narrowing, splitter: Splitter) -> bytes:
    """Returns the object's essence, which is all its bytes if the narrowing does not apply to it."""
    if not narrowing.applies_to(shape.type.resource, entry):
        return entry.raw
    return deltas.joined(_kept(splitter(shape, entry), narrowing))


async def narrowed_fingerprint(
    shape: Shape, entries: Iterable[CachedObject], narrowing: Narrowing, splitter: Splitter
) -> bytes:
    """As a mirror's fingerprint, but a narrowed object has the digest of its essence in place of its version."""
    lines, pacer = hashlib.sha256(), Pacer()
    for entry in entries:
        is_narrowed = narrowing.applies_to(shape.type.resource, entry)
        mark = deltas.digest(essence(shape, entry, narrowing, splitter)).hex() if is_narrowed else entry.version
        lines.update(f"{entry.key} {mark}\n".encode())
        if pacer.due:
            await pacer.breathe()
    return lines.digest()[: deltas.DIGEST_SIZE]
