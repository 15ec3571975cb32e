"""Writes Leases in the form that a client asked for: whole, as metadata or as a Table, in JSON or protobuf."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from datetime import datetime
from typing import Any

import msgspec

from kubewire.api.negotiation import Encoding, clauses
from kubewire.api.request_info import RequestInfo
from kubewire.codec import protobuf
from kubewire.codec.encoding import encode_event, encode_list, encode_typed
from kubewire.codec.forms import META, Form, Layout
from kubewire.codec.framing import Framer
from kubewire.errors import ApiError, bad_request
from yurthub.site.leases.documents import quoted
from yurthub.site.leases.lease import KIND, MEDIA_TYPES, TYPE, Lease, holder, to_protobuf
from yurthub.site.leases.routing import LEASES

_TABLE, _METADATA = "Table", "PartialObjectMetadata"
_COLUMNS = [
    {"name": name, "type": "string", "format": form, "description": text, "priority": 0}
    for name, form, text in (
        ("Name", "name", "The name of the Lease."),
        ("Holder", "", "The identity of its present holder."),
        ("Age", "", "How long ago it was created in this site."),
    )
]
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "y": 365 * 86400}
_AGES = (("2m", "s"), ("10m", "ms"), ("3h", "m"), ("8h", "hm"), ("2d", "h"), ("8d", "dh"), ("2y", "d"), ("8y", "yd"))
"""Below each age, the units in which kubectl shows it."""


class Presenter:
    """Encodes the reply to one request."""

    def __init__(self, info: RequestInfo, accept: str) -> None:
        """Raises a 406 or a 400 if it can make nothing that the client accepts."""
        self.encoding, self._view = _negotiated(accept, many=info.verb in ("list", "deletecollection"))
        self._include, self._has_sent_columns = info.query.get("includeObject") or "Metadata", False
        if self._view == _TABLE and self._include not in ("None", "Metadata", "Object"):
            raise bad_request(f"includeObject must be Metadata, Object or None, not {quoted(self._include[:80])}")

    def one(self, value: dict[str, Any], time: float) -> bytes:
        """Encodes a Lease or a Status. `time` is for the ages in a Table."""
        if value.get("kind") == "Status":
            status = {key: each for key, each in value.items() if key not in TYPE}
            item = msgspec.json.encode(status) if self._is_json else protobuf.serialize("Status", status)
            return b"".join(encode_typed("v1", "Status", item, self.encoding))
        if self._view == _TABLE:
            version = {key: each for key, each in value["metadata"].items() if key == "resourceVersion"}
            return self._table([value], version, time)
        layout = self._layout
        return b"".join(encode_typed(layout.api_version, layout.kind, self._item(value), self.encoding))

    def many(self, leases: list[Lease], metadata: dict[str, Any], time: float) -> bytes:
        if self._view == _TABLE:
            return self._table(leases, metadata, time)
        items = [self._item(each) for each in leases]
        if self._view and self._is_json:
            items = [b"".join(encode_typed(META, _METADATA, each, self.encoding)) for each in items]
        shape = self._layout.shape(Form(self.encoding), namespaced=True)
        return b"".join(encode_list(shape, metadata, items, self.encoding))

    async def events(self, batches: AsyncIterator[bytes], clock: Callable[[], float]) -> AsyncIterator[bytes]:
        """Converts a watch of whole Leases in JSON. `clock` returns the time."""
        framer = Framer(Encoding.JSON)
        async for batch in batches:
            yield b"".join(self._event(msgspec.json.decode(frame), clock()) for frame in framer.feed(batch))

    def _event(self, event: dict[str, Any], time: float) -> bytes:
        value = event["object"]
        if value["kind"] == KIND:
            value = {"metadata": value["metadata"], "spec": value.get("spec", {})}
        return b"".join(encode_event(event["type"], [self.one(value, time)], self.encoding))

    @property
    def _is_json(self) -> bool:
        return self.encoding is Encoding.JSON

    @property
    def _layout(self) -> Layout:
        api_version, kind = (META, _METADATA) if self._view else (LEASES.api_version, KIND)
        return Layout(api_version, kind, f"{kind}List")

    def _item(self, lease: Lease) -> bytes:
        value = {"metadata": lease["metadata"]} if self._view else lease
        return msgspec.json.encode(value) if self._is_json else to_protobuf(value, "AnyObject" if self._view else KIND)

    def _table(self, leases: list[Lease], metadata: dict[str, Any], time: float) -> bytes:
        columns, self._has_sent_columns = None if self._has_sent_columns else _COLUMNS, True
        table = {"kind": _TABLE, "apiVersion": META, "metadata": metadata, "columnDefinitions": columns}
        return msgspec.json.encode(table | {"rows": [self._row(each, time) for each in leases]})

    def _row(self, lease: Lease, time: float) -> dict[str, Any]:
        metadata = lease["metadata"]
        created = metadata.get("creationTimestamp")
        age = spelt_age(time - datetime.fromisoformat(created).timestamp()) if created else "<unknown>"
        objects = {"Object": TYPE | lease, "Metadata": {"kind": _METADATA, "apiVersion": META, "metadata": metadata}}
        return {"cells": [metadata.get("name", ""), holder(lease), age], "object": objects.get(self._include)}


def _negotiated(accept: str, *, many: bool) -> tuple[Encoding, str]:
    for clause in clauses(accept):
        parameters, encoding = clause.parameters, clause.encoding
        if encoding and not parameters:
            return encoding, ""
        if not encoding or (parameters.get("g"), parameters.get("v")) != ("meta.k8s.io", "v1"):
            continue
        if parameters.get("as") == _TABLE and encoding is Encoding.JSON:
            return encoding, _TABLE
        if parameters.get("as") == _METADATA + "List" * many:
            return encoding, _METADATA
    raise ApiError(406, "NotAcceptable", f"406: Not Acceptable\n\nAvailable representations: {MEDIA_TYPES}", {})


def spelt_age(seconds: float) -> str:
    """Writes an age as kubectl shows it: `119s`, `2m5s`, `47h`. A clock that is behind gives `0s`."""
    whole = max(int(seconds), 0)
    units = next((units for below, units in _AGES if whole < int(below[:-1]) * _UNITS[below[-1]]), "y")
    count, rest = divmod(whole, _UNITS[units[0]])
    return f"{count}{units[0]}" + "".join(f"{rest // _UNITS[each]}{each}" for each in units[1:] if rest >= _UNITS[each])
