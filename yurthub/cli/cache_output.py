"""Formats the cache's keys and objects for people to read."""

from __future__ import annotations

from typing import Any

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES, Resource
from kubewire.codec import protobuf
from kubewire.codec.forms import Form
from yurthub.diskcache.keys import Key, Kind
from yurthub.diskcache.tables import Collection


def shown(collection: Collection, body: bytes) -> Any:
    """Decodes a stored body for printing. Never call it for an encrypted collection."""
    key = collection.key
    if _encoding(collection) is Encoding.PROTOBUF:
        known = PROTOBUF_TYPES.get(Resource.parse(key.resource)) if " " not in key.form else None
        message = known.kind if known else "AnyObject"
        named = protobuf.converter(message)(protobuf.parse(message, body))
        numbered = {} if known else {name: value for name, value in _numbered(body, 0).items() if name != "1"}
        return msgspec.json.decode(msgspec.json.encode(named)) | numbered
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return _text(body) or f"({len(body)} bytes)"


def selection(key: Key) -> str:
    terms = [term.partition(" ")[2] if key.kind is Kind.LIST else term for term in key.selectors]
    return " ".join(filter(None, ["/".join(filter(None, [key.namespace, key.name])), ",".join(terms)]))


def _encoding(collection: Collection) -> Encoding | None:
    if collection.key.kind is Kind.MIRROR:
        return Encoding(msgspec.json.decode(collection.about)["shape"]["encoding"])
    return Form.parse(collection.key.form).encoding if collection.key.kind in (Kind.LIST, Kind.OBJECT) else None


def _text(raw: bytes) -> str | None:
    text = raw.decode(errors="replace")
    return text if "\ufffd" not in text and text[:1] != "\n" and "".join(text.split()).isprintable() else None


def _numbered(raw: bytes, depth: int) -> dict[str, Any]:
    """Decodes protobuf without a schema, keyed by field number. Raises DecodeError.

    Bytes that are not text are taken to be a nested message.
    """
    fields: dict[str, list[Any]] = {}
    found: Any = UnknownFieldSet(Empty.FromString(raw))
    for field in found:
        fields.setdefault(str(field.field_number), []).append(_value(field.data, depth))
    return {number: values if len(values) > 1 else values[0] for number, values in fields.items()}


def _value(data: object, depth: int) -> Any:
    if not isinstance(data, bytes):
        return data if isinstance(data, int) else "(a group)"
    if (text := _text(data)) is not None:
        return text
    try:
        return _numbered(data, depth + 1) if depth < limits.DOCUMENT_DEPTH else "(nested too deeply)"
    except DecodeError:
        return data.decode(errors="backslashreplace")
