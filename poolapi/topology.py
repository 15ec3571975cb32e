"""Cuts an EndpointSlice or an Endpoints object down to some nodes' endpoints, for a hub's filter and for the gateway.

That is done for thousands of objects at a time, so nothing but the nodes' names is brought into Python.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, Resource
from kubewire.codec import protobuf
from kubewire.codec.objects import CachedObject, decode_json, key_of
from kubewire.errors import WireError

NARROWABLE = (ENDPOINT_SLICES, ENDPOINTS)
SERVICE_LABEL = "kubernetes.io/service-name"
ADDRESS_LISTS = ("addresses", "notReadyAddresses")
MOST_NAMES = 10_000
MOST_TEXT = 512 * limits.KIB
_Members = dict[str, Raw]


@dataclass(frozen=True)
class Narrowing:
    """The rule of a *narrowed* mirror: of these Services' endpoints, it need only have those on these nodes."""

    nodes: frozenset[str] = frozenset()
    services: frozenset[str] = frozenset()
    """Their keys, NAMESPACE/NAME."""

    @classmethod
    def within_limits(cls, nodes: frozenset[str], services: Iterable[str]) -> Narrowing | None:
        """Leaves out the Services for which there is no room, and whose endpoints then all cross the link."""
        names = [*nodes, *sorted(services)][:MOST_NAMES]
        fitting = sum(size <= MOST_TEXT for size in accumulate(len(each.encode()) + 1 for each in names))
        return cls(nodes, frozenset(names[len(nodes) : fitting])) if fitting > len(nodes) else None

    @classmethod
    def parse(cls, text: bytes) -> Narrowing:
        """Raises WireError."""
        if len(text) > MOST_TEXT or len(names := text.decode(errors="replace").split()) > MOST_NAMES:
            raise WireError(f"a narrowing may have at most {MOST_NAMES} names, in {MOST_TEXT} bytes")
        services = frozenset(each for each in names if "/" in each)
        return cls(frozenset(names) - services, services)

    def text(self) -> bytes:
        return "\n".join([*sorted(self.nodes), *sorted(self.services)]).encode()

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.text()).hexdigest()[:16]

    @cached_property
    def kept(self) -> Nodes:
        return Nodes.named(self.nodes)

    def applies_to(self, resource: Resource, entry: CachedObject) -> bool:
        return service_of(resource, entry) in self.services


def service_of(resource: Resource, entry: CachedObject) -> str:
    name = entry.labels.get(SERVICE_LABEL, "") if resource == ENDPOINT_SLICES else entry.name
    return key_of(entry.namespace, name)


class Nodes(NamedTuple):
    """A set of node names, as text for JSON and as bytes for protobuf."""

    names: frozenset[str]
    encoded: frozenset[bytes]

    @classmethod
    def named(cls, names: frozenset[str]) -> Nodes:
        return cls(names - {""}, frozenset(name.encode() for name in names if name))


class _Placed(msgspec.Struct, rename="camel"):
    """The nodeName of one endpoint or address."""

    node_name: str | None = None


_PLACES, _PARTS, _SUBSETS = list[_Placed] | None, list[Raw], list[_Members] | None


def narrowed(resource: Resource, encoding: Encoding, raw: bytes, nodes: Nodes) -> bytes:
    """Returns the object with only the endpoints on `nodes`; `raw` itself if it has no others. Raises WireError.

    An emptied slice is still sent, or its reader would keep the endpoints that it had.
    """
    is_slice = resource == ENDPOINT_SLICES
    if encoding is Encoding.JSON:
        members: _Members = decode_json(raw, _Members)
        changed = _narrow_json(members, "endpoints", nodes) if is_slice else _narrow_json_subsets(members, nodes)
        return msgspec.json.encode(members) if changed else raw
    parsed = protobuf.parse("EndpointSlice" if is_slice else "Endpoints", raw)
    changed = _narrow(parsed.endpoints, nodes) if is_slice else _narrow_subsets(parsed.subsets, nodes)
    return parsed.SerializeToString() if changed else raw


def _narrow(listed: Any, nodes: Nodes) -> bool:
    near = nodes.encoded
    far = [place for place, each in enumerate(listed) if each.nodeName not in near]
    for place in reversed(far):
        del listed[place]
    return bool(far)


def _narrow_subsets(subsets: Any, nodes: Nodes) -> bool:
    changed = sum(_narrow(getattr(subset, name), nodes) for subset in subsets for name in ADDRESS_LISTS)
    for place in reversed(range(len(subsets))) if changed else ():
        if not (subsets[place].addresses or subsets[place].notReadyAddresses):
            del subsets[place]
    return bool(changed)


def _narrow_json(holder: _Members, name: str, nodes: Nodes) -> bool:
    near = [each.node_name in nodes.names for each in decode_json(holder.get(name, b"null"), _PLACES) or ()]
    if all(near):
        return False
    kept = [each for each, stays in zip(decode_json(holder[name], _PARTS), near, strict=True) if stays]
    holder[name] = Raw(msgspec.json.encode(kept))
    return True


def _narrow_json_subsets(members: _Members, nodes: Nodes) -> bool:
    subsets: list[_Members] = decode_json(members.get("subsets", b"null"), _SUBSETS) or []
    if not sum(_narrow_json(subset, name, nodes) for subset in subsets for name in ADDRESS_LISTS):
        return False
    kept = [each for each in subsets if any(decode_json(each.get(name, b"null"), _PLACES) for name in ADDRESS_LISTS)]
    members["subsets"] = Raw(msgspec.json.encode(kept))
    return True
