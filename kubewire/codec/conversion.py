"""Converts an object between forms: any form to metadata-only, and protobuf to JSON if the schema is known."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Raw

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import PROTOBUF_TYPES, Resource
from kubewire.codec import forms, protobuf
from kubewire.codec.decoding import split_event
from kubewire.codec.encoding import encode_event
from kubewire.codec.forms import META, METADATA, Form, Layout
from kubewire.codec.framing import Framer
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError
from kubewire.runtime.tasks import Pacer

_METADATA_LAYOUT = Layout(META, "PartialObjectMetadata", "PartialObjectMetadataList")


class _Object(msgspec.Struct):
    metadata: Raw


class _Row(msgspec.Struct):
    object: _Object


def sources(wanted: Form, resource: Resource) -> list[Form]:
    """Returns the forms that can be converted to `wanted`, including `wanted` itself."""
    if wanted.view == METADATA:
        return [each for each in forms.ALL if wanted.encoding in (each.encoding, Encoding.JSON)]
    return (
        [wanted, Form(Encoding.PROTOBUF)] if wanted == Form(Encoding.JSON) and resource in PROTOBUF_TYPES else [wanted]
    )


def layout_as(layout: Layout, wanted: Form) -> Layout:
    return _METADATA_LAYOUT if wanted.view == METADATA else layout


def convert(item: bytes, form: Form, wanted: Form, kind: str) -> bytes:
    """Converts a list item from `form`, which must be one of `sources(wanted)`, to `wanted`.

    Raises WireError, for example for a protobuf field that the schema lacks.
    """
    if form == wanted:
        return item
    if wanted.view != METADATA:
        return msgspec.json.encode(_as_json(kind, item))
    metadata: Any
    if form.encoding is Encoding.JSON:
        metadata = (decode_json(item, _Row).object if form.is_table else decode_json(item, _Object)).metadata
    else:
        metadata = protobuf.parse("RawObject", item).raw  # the first field of every object
        if wanted.encoding is Encoding.PROTOBUF:
            return protobuf.field_header(1, len(metadata)) + bytes(metadata)
        metadata = _as_json("ObjectMeta", metadata)
    return msgspec.json.encode({"kind": _METADATA_LAYOUT.kind, "apiVersion": META, "metadata": metadata})


def _as_json(message: str, raw: bytes) -> Any:
    return protobuf.converter(message)(protobuf.parse_whole(message, raw))


async def metadata_reply(body: bytes, encoding: Encoding, info: RequestInfo) -> bytes:
    """Converts a reply of whole objects, other than a watch, to a metadata-only reply. Raises WireError."""
    if info.verb != "list":
        return _metadata_object(body, encoding, info)
    contents, wanted, items, pacer = forms.split_list(body, encoding, info), Form(encoding, METADATA), [], Pacer()
    for item in contents.items:
        items.append(convert(item, contents.form, wanted, ""))
        await pacer.breathe()
    return b"".join(forms.join_items(wanted, _METADATA_LAYOUT, contents.list_metadata, items))


async def metadata_events(chunks: AsyncIterator[bytes], encoding: Encoding, info: RequestInfo) -> AsyncIterator[bytes]:
    """Converts a watch of whole objects to a metadata-only watch. Raises WireError."""
    framer = Framer(encoding)
    async for chunk in chunks:
        for frame in framer.feed(chunk):
            try:
                event_type, body = split_event(frame, encoding)
            except ApiError:
                yield frame + b"\n" if encoding is Encoding.JSON else len(frame).to_bytes(4) + frame
            else:
                yield b"".join(encode_event(event_type, [_metadata_object(body, encoding, info)], encoding))


def _metadata_object(body: bytes, encoding: Encoding, info: RequestInfo) -> bytes:
    contents, wanted = forms.split_object(body, encoding, info), Form(encoding, METADATA)
    entry = forms.describe(wanted, convert(contents.items[0], contents.form, wanted, "")).entry
    return b"".join(forms.join_object(wanted, _METADATA_LAYOUT, entry))
