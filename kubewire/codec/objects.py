"""An object as a mirror holds it: immutable wire bytes and the few fields that selectors need."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES, ResourceType, indexed_fields
from kubewire.codec import protobuf
from kubewire.errors import WireError


class Shape(msgspec.Struct, frozen=True):
    """A resource's type, encoding and list details.

    It is all that a mirror needs, besides the objects, to answer as the apiserver does.
    """

    type: ResourceType
    encoding: Encoding
    """How the objects are held. Protobuf can be served as JSON too, but not the other way round."""
    list_kind: str
    warnings: tuple[str, ...] = ()
    """The apiserver's Warning headers, such as a notice of deprecation."""
    release: str = ""
    """The gitVersion of the apiserver that the objects were listed from; empty if it is unknown."""


@dataclass(slots=True, eq=False, weakref_slot=True)
class CachedObject:
    """One version of one object: its wire bytes, plus the name, labels and fields that selectors need.

    Instances are compared and hashed by identity. Most code calls one an *entry*.
    """

    namespace: str
    name: str
    version: int
    labels: Mapping[str, str]
    fields: Mapping[str, str]
    raw: bytes
    """The object's bytes, as they appear as an item of a list."""
    self_describing: bool = False
    """Whether `raw` has its own kind and apiVersion, as a custom resource's does."""
    converted: bytes | None = None
    """A protobuf object's JSON, once `item_bytes` has made it."""

    @property
    def key(self) -> str:
        return key_of(self.namespace, self.name)

    def with_raw(self, raw: bytes, version: int = 0) -> CachedObject:
        """Returns a copy with other bytes, which must have the same name, labels and selectable fields."""
        version = version or self.version
        return CachedObject(self.namespace, self.name, version, self.labels, self.fields, raw, self.self_describing)

    def field(self, path: str) -> str:
        if path == "metadata.name":
            return self.name
        return self.namespace if path == "metadata.namespace" else self.fields[path]


def key_of(namespace: str, name: str) -> str:
    """Returns an object's key. Keys sort as they do in the apiserver's storage, which paging depends on."""
    return f"{namespace}/{name}" if namespace else name


def parse_version(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise WireError(f"resourceVersion {text[:40]!r} is not a number")
    return int(text)


def decode_json(raw: bytes | msgspec.Raw, model: Any) -> Any:
    try:
        return msgspec.json.decode(raw, type=model)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"unexpected JSON: {error}") from None


class _Metadata(msgspec.Struct, rename="camel"):
    name: str
    resource_version: str
    namespace: str = ""
    labels: dict[str, str] | None = None


class _Object(msgspec.Struct):
    metadata: _Metadata
    kind: str = ""
    spec: msgspec.Raw = msgspec.Raw(b"{}")
    status: msgspec.Raw = msgspec.Raw(b"{}")


_NO_FIELDS: Mapping[str, str] = {}


def parse_object(shape: Shape, raw: bytes) -> CachedObject:
    """Makes a CachedObject from a list item.

    Raises WireError, or UnknownFieldError for protobuf that could not be converted to JSON without loss.
    """
    resource = shape.type.resource
    paths = [(path, *path.split(".")) for path in indexed_fields(resource)]
    if shape.encoding is Encoding.PROTOBUF:
        if resource not in PROTOBUF_TYPES:
            raise WireError(f"{resource} cannot be held as protobuf")
        parsed = protobuf.parse_whole(PROTOBUF_TYPES[resource].kind, raw)
        meta = parsed.metadata
        fields = {path: protobuf.text(getattr(getattr(parsed, part), leaf)) for path, part, leaf in paths}
        return CachedObject(
            sys.intern(protobuf.text(meta.namespace)),
            protobuf.text(meta.name),
            parse_version(protobuf.text(meta.resourceVersion)),
            _interned(protobuf.mapping(meta.labels)),
            fields or _NO_FIELDS,
            raw,
        )
    if not raw.isascii():  # msgspec checks only the strings that it keeps
        raw = raw.decode(errors="replace").encode()
    found: _Object = decode_json(raw, _Object)
    if b"\n" in raw or not raw.startswith(b"{"):  # an event is one line, and a kind is put in after the brace
        raw = msgspec.json.format(raw, indent=-1)
    fields = {
        path: decode_json(decode_json(getattr(found, part), dict[str, msgspec.Raw]).get(leaf, b'""'), str)
        for path, part, leaf in paths
    }
    return CachedObject(
        sys.intern(found.metadata.namespace),
        found.metadata.name,
        parse_version(found.metadata.resource_version),
        _interned(found.metadata.labels or {}),
        fields or _NO_FIELDS,
        raw,
        self_describing=bool(found.kind),
    )


def _interned(labels: dict[str, str]) -> Mapping[str, str]:
    return {sys.intern(key): value for key, value in labels.items()} or _NO_FIELDS


def item_bytes(shape: Shape, entry: CachedObject, encoding: Encoding) -> bytes:
    """Returns the entry as a list item in that encoding. A conversion to JSON is made once and kept."""
    if encoding is shape.encoding:
        return entry.raw
    if entry.converted is None:
        kind = shape.type.kind
        entry.converted = msgspec.json.encode(protobuf.converter(kind)(protobuf.parse(kind, entry.raw)))
    return entry.converted


def restamped(shape: Shape, entry: CachedObject, version: int) -> CachedObject:
    """Returns a copy of the object with another resourceVersion."""
    if shape.encoding is Encoding.PROTOBUF:
        parsed = protobuf.parse(shape.type.kind, entry.raw)
        parsed.metadata.resourceVersion = b"%d" % version
        return entry.with_raw(parsed.SerializeToString(), version)
    members = decode_json(entry.raw, dict[str, msgspec.Raw])
    metadata = decode_json(members["metadata"], dict[str, msgspec.Raw])
    members["metadata"] = metadata | {"resourceVersion": str(version)}
    return entry.with_raw(msgspec.json.encode(members), version)
