"""Taking any resource's reply apart into objects, and putting objects together into a reply.

A *form* is an encoding together with what the client asked for: whole objects, metadata only, or a Table. No schema
is needed: in each form, an object's metadata is in the same place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from kubewire.api.negotiation import Encoding, clauses
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import Resource, ResourceType
from kubewire.codec import protobuf
from kubewire.codec.decoding import json_item, open_envelope
from kubewire.codec.encoding import INITIAL_EVENTS_END, Pieces, encode_list, encode_object
from kubewire.codec.objects import CachedObject, Shape, decode_json, parse_version
from kubewire.errors import WireError

META = "meta.k8s.io/v1"
METADATA, _TABLE, _TABLE_OF_OBJECTS = "metadata", "table", "table of objects"
_TABLE_VIEWS = {"Metadata": _TABLE, "Object": _TABLE_OF_OBJECTS}


class Form(NamedTuple):
    """How a reply represents its objects: JSON or protobuf, and whole objects, metadata only or Table rows."""

    encoding: Encoding
    view: str = ""
    """Empty for whole objects; otherwise METADATA or one of the two Table views."""

    def __str__(self) -> str:
        return f"{self.encoding.name.lower()} {self.view}".rstrip()

    @classmethod
    def parse(cls, text: str) -> Form:
        encoding, _, view = text.partition(" ")
        return cls(Encoding[encoding.upper()], view)

    @property
    def is_table(self) -> bool:
        return self.view in (_TABLE, _TABLE_OF_OBJECTS)

    @property
    def list_accept(self) -> str:
        kind = "Table" if self.is_table else "PartialObjectMetadataList"
        return self.encoding.value + (f";as={kind};g=meta.k8s.io;v=v1" if self.view else "")


ALL = (
    *(Form(each, view) for each in Encoding for view in ("", METADATA)),
    *(Form(Encoding.JSON, view) for view in _TABLE_VIEWS.values()),
)


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a reply holds besides its objects: type names and a Table's columns. It is part of the stored format."""

    api_version: str
    kind: str
    list_kind: str
    columns: Raw = Raw(b"null")
    unseen_writes: dict[str, int] = {}
    """For a stored list: the writes that it lacks, as a resourceVersion by object key.

    The list's owner made them, but their replies were in a form that could not be converted to the list's.
    """

    def shape(self, form: Form, *, namespaced: bool) -> Shape:
        group, _, version = self.api_version.rpartition("/")
        return Shape(ResourceType(Resource(group, version, ""), self.kind, namespaced), form.encoding, self.list_kind)


class _JsonItems(Sequence[bytes]):
    """A JSON list's items. Each is copied out of the body on demand, so that a large list can be taken in pieces."""

    def __init__(self, items: list[Raw]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, place: Any) -> Any:
        return _on_one_line(bytes(self._items[place]))

    def __iter__(self) -> Iterator[bytes]:
        return map(_on_one_line, map(bytes, self._items))


@dataclass(frozen=True, slots=True)
class Contents:
    """A reply that has been taken apart: its form, its layout, its items and its list metadata."""

    form: Form
    layout: Layout
    items: Sequence[bytes]
    version: str = ""
    continuation: str = ""

    @property
    def list_metadata(self) -> dict[str, str]:
        """The metadata for a list that is made from these items."""
        return {"resourceVersion": self.version} | ({"continue": self.continuation} if self.continuation else {})


@dataclass(frozen=True, slots=True)
class Described:
    """One item as a CachedObject, with its UID and whether it has the annotation that ends a watch's initial events."""

    entry: CachedObject
    uid: str
    ends_initial_events: bool


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, Raw] | None = None
    continuation: str = msgspec.field(default="", name="continue")


class _Object(msgspec.Struct, rename="camel"):
    kind: str = ""
    api_version: str = ""
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


class _List(_Object):
    items: list[Raw] | None = None


class _Table(_Object):
    column_definitions: Raw = Raw(b"null")
    rows: list[Raw] | None = None


class _Row(msgspec.Struct):
    object: _Object


def accepted(accept: str, info: RequestInfo) -> list[Form]:
    """Returns the forms that an Accept header allows, the most preferred first."""
    forms = []
    for clause in clauses(accept):
        of_meta = (clause.parameters.get("g"), clause.parameters.get("v")) == ("meta.k8s.io", "v1")
        view = _view(META, clause.parameters.get("as", ""), info) if of_meta else None
        if clause.encoding and (view or not clause.parameters):
            forms.append(Form(clause.encoding, view or ""))
    return list(dict.fromkeys(forms))


def _view(api_version: str, kind: str, info: RequestInfo) -> str | None:
    if not api_version.startswith("meta.k8s.io/"):
        return None if kind == "Status" or not kind else ""
    if api_version == META and kind.startswith("PartialObjectMetadata"):
        return METADATA
    if (api_version, kind) == (META, "Table"):
        return _TABLE_VIEWS.get(info.query.get("includeObject") or "Metadata")
    return None


def _form(encoding: Encoding, api_version: str, kind: str, info: RequestInfo) -> Form:
    view = _view(api_version, kind, info)
    if view is None or (view in _TABLE_VIEWS.values() and encoding is not Encoding.JSON):
        raise WireError(f"a {kind[:60]} of {api_version[:60]} has no objects that can be told apart")
    return Form(encoding, view)


def has_objects(body: bytes, encoding: Encoding) -> bool:
    """Whether a reply holds whole objects, and not a Table, metadata alone or a Status. Raises WireError."""
    if encoding is Encoding.PROTOBUF:
        api_version, kind, _ = open_envelope(body)
    else:
        found: _Object = decode_json(body, _Object)
        api_version, kind = found.api_version, found.kind
    return kind != "Status" and not api_version.startswith("meta.k8s.io/")


def _split_table(form: Form, body: bytes) -> Contents:
    table: _Table = decode_json(body, _Table)
    layout = Layout(META, "Table", "Table", table.column_definitions.copy())
    rows = [bytes(row) for row in table.rows or ()]
    return Contents(form, layout, rows, table.metadata.resource_version, table.metadata.continuation)


def table_version(body: bytes) -> str:
    """Returns the resourceVersion of a Table. In a watch event that is the object's. Raises WireError."""
    found: _Object = decode_json(body, _Object)
    return found.metadata.resource_version


def split_list(body: bytes, encoding: Encoding, info: RequestInfo) -> Contents:
    """Takes a list reply apart. Raises WireError."""
    if encoding is Encoding.PROTOBUF:
        api_version, list_kind, raw = open_envelope(body)
        parsed = protobuf.parse("List", raw)
        version, continuation = (
            protobuf.text(getattr(parsed.metadata, name)) for name in ("resourceVersion", "continue")
        )
        items, kind = parsed.items, ""
    else:
        found: _List = decode_json(body, _List)
        api_version, list_kind = found.api_version, found.kind
        version, continuation = found.metadata.resource_version, found.metadata.continuation
        items = _JsonItems(found.items or [])
        kind = decode_json(items[0], _Object).kind if items else ""  # a custom resource's list can have any name
    form = _form(encoding, api_version, list_kind, info)
    if form.is_table:
        return _split_table(form, _on_one_line(body))
    layout = Layout(api_version, kind or list_kind.removesuffix("List"), list_kind)
    return Contents(form, layout, items, version, continuation)


def split_object(body: bytes, encoding: Encoding, info: RequestInfo) -> Contents:
    """Takes apart the reply to a get, or a watch event's object. Raises WireError."""
    if encoding is Encoding.PROTOBUF:
        api_version, kind, body = open_envelope(body)
    else:
        body = _on_one_line(body.strip())
        found: _Object = decode_json(body, _Object)
        api_version, kind = found.api_version, found.kind
    form = _form(encoding, api_version, kind, info)
    if form.is_table:
        return _split_table(form, body)
    item = json_item(body, api_version, kind) if form == Form(Encoding.JSON) else body
    return Contents(form, Layout(api_version, kind, f"{kind}List"), [item])


def _on_one_line(item: bytes) -> bytes:
    """Removes JSON indentation. The apiserver indents for curl and browsers, but a watch event must be one line."""
    return msgspec.json.format(decode_json(item, Raw), indent=-1) if b"\n" in item else item


def describe(form: Form, item: bytes) -> Described:
    """Reads an item's metadata. Raises WireError, for example if the object has no resourceVersion."""
    if form.encoding is Encoding.PROTOBUF:
        meta = protobuf.parse("AnyObject", item).metadata
        names = map(protobuf.text, (meta.name, meta.namespace, meta.uid, meta.resourceVersion))
        found = _Metadata(*names, labels=protobuf.mapping(meta.labels))  # type: ignore[misc,arg-type]
        marked, typed = any(pair.key == INITIAL_EVENTS_END.encode() for pair in meta.annotations), False
    else:
        whole: _Object = decode_json(item, _Row).object if form.is_table else decode_json(item, _Object)
        found, typed = whole.metadata, bool(whole.kind)
        marked = INITIAL_EVENTS_END in (found.annotations or ())
    version = parse_version(found.resource_version)
    return Described(
        CachedObject(found.namespace, found.name, version, found.labels or {}, {}, item, typed), found.uid, marked
    )


def join_items(form: Form, layout: Layout, metadata: dict[str, Any], items: list[bytes]) -> Pieces:
    """Builds a list reply. Each item becomes one of the returned pieces unchanged: only its length is read."""
    if not form.is_table:
        return encode_list(layout.shape(form, namespaced=True), metadata, items, form.encoding)
    table = {"kind": "Table", "apiVersion": META, "metadata": metadata, "columnDefinitions": layout.columns}
    rows = [piece for item in items for piece in (b",", item)][1:]
    return [msgspec.json.encode(table)[:-1] + b',"rows":[', *rows, b"]}"]


def join_object(form: Form, layout: Layout, entry: CachedObject) -> Pieces:
    if form.is_table:
        return join_items(form, layout, {"resourceVersion": str(entry.version)}, [entry.raw])
    return encode_object(layout.shape(form, namespaced=True), entry, form.encoding)
