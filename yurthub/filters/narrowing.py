"""Removes from an EndpointSlice or an Endpoints object the endpoints that are not on the given nodes.

It is done for thousands of objects at a time, so nothing but the nodes' names is brought into Python.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES
from kubewire.codec import protobuf
from kubewire.codec.objects import decode_json
from yurthub.filters.interface import ObjectKind

_Members = dict[str, Raw]
_LISTS = ("addresses", "notReadyAddresses")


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


def narrowed(kind: ObjectKind, raw: bytes, nodes: Nodes) -> bytes:
    """Returns the object with only the endpoints on `nodes`; `raw` itself if it has no others. Raises WireError.

    An emptied slice is still sent, or its reader would keep the endpoints that it had.
    """
    is_slice = kind.resource == ENDPOINT_SLICES
    if kind.encoding is Encoding.JSON:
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
    changed = sum(_narrow(getattr(subset, name), nodes) for subset in subsets for name in _LISTS)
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
    if not sum(_narrow_json(subset, name, nodes) for subset in subsets for name in _LISTS):
        return False
    kept = [each for each in subsets if any(decode_json(each.get(name, b"null"), _PLACES) for name in _LISTS)]
    members["subsets"] = Raw(msgspec.json.encode(kept))
    return True
