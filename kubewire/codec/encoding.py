"""Writing objects, lists and watch events around stored bytes, which are never copied or parsed here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES
from kubewire.codec import protobuf
from kubewire.codec.objects import CachedObject, Shape, item_bytes
from kubewire.errors import ApiError

MAGIC = b"k8s\0"
_ENVELOPE_END = b'\x1a\x00"\x00'  # the empty contentEncoding and contentType, as the apiserver writes them
INITIAL_EVENTS_END = "k8s.io/initial-events-end"

BATCH = 128 * limits.KIB

Pieces = list[bytes | memoryview]


def grouped(pieces: Iterable[bytes | memoryview]) -> Iterator[Pieces]:
    """Groups the pieces into batches of about BATCH bytes, each of which is worth one write to a socket."""
    group: Pieces = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece)
        if size >= BATCH:
            yield group
            group, size = [], 0
    if group:
        yield group


@lru_cache(maxsize=256)
def json_type_prefix(api_version: str, kind: str) -> bytes:
    """Returns the kind and apiVersion with which a built-in object's JSON begins. The items of a list lack them."""
    return msgspec.json.encode({"kind": kind, "apiVersion": api_version})[:-1] + b","


@lru_cache(maxsize=256)
def _envelope_start(api_version: str, kind: str) -> bytes:
    return MAGIC + protobuf.serialize("Envelope", {"typeMeta": {"apiVersion": api_version, "kind": kind}})


def _size(pieces: Pieces) -> int:
    return sum(map(len, pieces))


def _enveloped(api_version: str, kind: str, body: Pieces) -> Pieces:
    return [_envelope_start(api_version, kind) + protobuf.field_header(2, _size(body)), *body, _ENVELOPE_END]


def encode_typed(api_version: str, kind: str, item: bytes, encoding: Encoding) -> Pieces:
    """Gives a list item its kind and apiVersion, as the body of a reply has them."""
    if encoding is Encoding.PROTOBUF:
        return _enveloped(api_version, kind, [item])
    return [json_type_prefix(api_version, kind), memoryview(item)[1:]]


def encode_object(shape: Shape, entry: CachedObject, encoding: Encoding) -> Pieces:
    item = item_bytes(shape, entry, encoding)
    if entry.self_describing:
        return [item]
    return encode_typed(shape.type.resource.api_version, shape.type.kind, item, encoding)


def encode_status(error: ApiError, encoding: Encoding) -> Pieces:
    status = error.status()
    item = msgspec.json.encode(status) if encoding is Encoding.JSON else protobuf.serialize("Status", status)
    return encode_typed("v1", "Status", item, encoding)


def encode_bookmark(shape: Shape, version: int, encoding: Encoding, *, ends_initial_events: bool) -> Pieces:
    metadata: dict[str, Any] = {"resourceVersion": str(version)}
    if ends_initial_events:
        metadata["annotations"] = {INITIAL_EVENTS_END: "true"}
    resource, kind = shape.type.resource, shape.type.kind
    if resource in PROTOBUF_TYPES:
        item = protobuf.serialize(kind, {"metadata": metadata})
        if encoding is Encoding.JSON:
            item = msgspec.json.encode(protobuf.converter(kind)(protobuf.parse(kind, item)))
    elif encoding is Encoding.PROTOBUF:
        item = protobuf.serialize("AnyObject", {"metadata": metadata})
    else:
        item = msgspec.json.encode({"metadata": metadata})
    return encode_typed(resource.api_version, kind, item, encoding)


def encode_list(shape: Shape, metadata: dict[str, Any], items: list[bytes], encoding: Encoding) -> Pieces:
    api_version = shape.type.resource.api_version
    if encoding is Encoding.PROTOBUF:
        body: Pieces = [protobuf.serialize("List", {"metadata": metadata})]
        for item in items:
            body += (protobuf.field_header(2, len(item)), item)
        return _enveloped(api_version, shape.list_kind, body)
    body = [json_type_prefix(api_version, shape.list_kind), b'"metadata":%b,"items":[' % msgspec.json.encode(metadata)]
    for index, item in enumerate(items):
        body += (b",", item) if index else (item,)
    return [*body, b"]}\n"]


def encode_event(event_type: str, body: Pieces, encoding: Encoding) -> Pieces:
    """Wraps an encoded object as one frame of a watch."""
    name = event_type.encode()
    if encoding is Encoding.JSON:
        return [b'{"type":"%b","object":' % name, *body, b"}\n"]
    size = _size(body)
    inner = protobuf.field_header(1, size)
    start = protobuf.field_header(1, len(name)) + name + protobuf.field_header(2, len(inner) + size) + inner
    return [(len(start) + size).to_bytes(4) + start, *body]


def error_event(error: ApiError, encoding: Encoding) -> bytes:
    return b"".join(encode_event("ERROR", encode_status(error, encoding), encoding))
