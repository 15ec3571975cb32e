"""Reading the apiserver's lists, watch events and Status replies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict, TypeVar, cast

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ResourceType
from kubewire.codec import protobuf
from kubewire.codec.encoding import MAGIC, json_type_prefix
from kubewire.codec.objects import decode_json, parse_version
from kubewire.errors import ApiError, WireError

T = TypeVar("T")

METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    deletion_timestamp: str | None = None
    uid: str = ""


class _Object(msgspec.Struct):
    kind: str = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _List(_Object):
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Cause(TypedDict, total=False):
    reason: str
    message: str
    field: str


class _Details(TypedDict, total=False):
    """A Status's details. They are typed, so that a Status that was read can be written again as protobuf."""

    name: str
    group: str
    kind: str
    uid: str
    causes: list[_Cause]
    retryAfterSeconds: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Status(msgspec.Struct):
    code: Annotated[int, msgspec.Meta(ge=1, le=999)]
    reason: str = ""
    message: str = ""
    details: _Details | None = None


@dataclass(frozen=True, slots=True)
class Listing:
    """A list reply, split into its kind, its resourceVersion and its still-encoded items."""

    kind: str
    version: int
    items: list[bytes]


@dataclass(frozen=True, slots=True)
class ObjectStamp:
    """An object's resourceVersion, UID and whether it is being deleted. These can be read without its schema."""

    version: int
    uid: str
    deleting: bool


class Envelope(NamedTuple):
    """The wrapper around a protobuf object, `runtime.Unknown` in Go: the object's type and its bytes."""

    api_version: str
    kind: str
    raw: bytes


def _after_magic(body: bytes) -> memoryview:
    if not body.startswith(MAGIC):
        raise WireError("a protobuf body lacks the k8s prefix")
    return memoryview(body)[len(MAGIC) :]


def open_envelope(body: bytes) -> Envelope:
    envelope = protobuf.parse("Envelope", _after_magic(body))
    return Envelope(protobuf.text(envelope.typeMeta.apiVersion), protobuf.text(envelope.typeMeta.kind), envelope.raw)


def decode_item(item: bytes, encoding: Encoding, message: str, model: type[T]) -> T:
    """Decodes a list item of either encoding into `model`. `message` is the item's type in `schema.MESSAGES`."""
    if encoding is Encoding.PROTOBUF:
        item = msgspec.json.encode(protobuf.converter(message)(protobuf.parse(message, item)))
    return cast(T, decode_json(item, model))


def decode_object(body: bytes, encoding: Encoding, message: str, model: type[T]) -> T:
    """As `decode_item`, for the body of a request or reply."""
    return decode_item(open_envelope(body).raw if encoding is Encoding.PROTOBUF else body, encoding, message, model)


def decode_list(body: bytes, encoding: Encoding) -> Listing:
    if encoding is Encoding.PROTOBUF:
        envelope = protobuf.parse("ListEnvelope", _after_magic(body))
        del body  # so that no more than two copies of a large list exist at once
        version = parse_version(protobuf.text(envelope.list.metadata.resourceVersion))
        return Listing(protobuf.text(envelope.typeMeta.kind), version, list(envelope.list.items))
    found: _List = decode_json(body, _List)
    items = [bytes(item) for item in found.items or ()]
    return Listing(found.kind, parse_version(found.metadata.resource_version), items)


def split_event(frame: bytes, encoding: Encoding) -> tuple[str, bytes]:
    """Returns a watch event's type, and its object encoded as the reply to a get would be.

    An ERROR event is raised as an ApiError.
    """
    if encoding is Encoding.PROTOBUF:
        parsed = protobuf.parse("WatchEvent", frame)
        event_type, body = protobuf.text(parsed.type), parsed.object.raw
    else:
        found: _Event = decode_json(frame, _Event)
        event_type, body = found.type, bytes(found.object)
    if event_type == "ERROR":
        raise decode_status(body, encoding)
    if event_type not in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK"):
        raise WireError(f"unknown watch event type {event_type[:40]!r}")
    return event_type, body


def decode_event(frame: bytes, encoding: Encoding, resource_type: ResourceType) -> tuple[str, bytes]:
    """As `split_event`, with the object as a list item."""
    event_type, body = split_event(frame, encoding)
    if encoding is Encoding.PROTOBUF:
        return event_type, open_envelope(body).raw
    return event_type, json_item(body, resource_type.resource.api_version, resource_type.kind)


def json_item(body: bytes, api_version: str, kind: str) -> bytes:
    """Converts a JSON object to the form that it has as a list item.

    A built-in object loses its kind and apiVersion. A custom resource, whose fields come in another order, keeps them.
    """
    prefix = json_type_prefix(api_version, kind)
    return b"{" + body[len(prefix) :] if body.startswith(prefix) else body


def item_stamp(item: bytes, encoding: Encoding) -> ObjectStamp:
    if encoding is Encoding.PROTOBUF:
        meta = protobuf.parse("AnyObject", item).metadata
        version = parse_version(protobuf.text(meta.resourceVersion))
        return ObjectStamp(version, protobuf.text(meta.uid), meta.HasField("deletionTimestamp"))
    found = decode_json(item, _Object).metadata
    return ObjectStamp(parse_version(found.resource_version), found.uid, found.deletion_timestamp is not None)


def object_stamp(body: bytes, encoding: Encoding) -> ObjectStamp:
    """Reads the stamp of a reply's object. Raises WireError if it has no resourceVersion, as with a Status."""
    if encoding is Encoding.PROTOBUF:
        _, kind, body = open_envelope(body)
        if kind == "Status":
            raise WireError("a Status has no version")
    return item_stamp(body, encoding)


def decode_status(body: bytes, encoding: Encoding) -> ApiError:
    status = decode_object(body, encoding, "Status", _Status)
    return ApiError(status.code, status.reason, status.message, None if status.details is None else {**status.details})
