"""Reads, merges and writes the Events of /v1 and of events.k8s.io/v1. Pure: no I/O.

A recorder creates an Event once, and then patches in how often and when it last recurred. Those patches carry totals
and not increments, so of two states of one Event the later says all that the earlier did.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from kubewire.codec.encoding import MAGIC
from kubewire.codec.objects import decode_json
from kubewire.errors import WireError

Json = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_LONGEST_NAME, _LONGEST_PREFIX = 253, 58
_AUTHORS_METADATA = ("name", "generateName", "namespace", "labels", "annotations", "ownerReferences", "finalizers")
_TIMES = ("eventTime", "firstTimestamp", "lastTimestamp", "deprecatedFirstTimestamp", "deprecatedLastTimestamp")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None
_Time = Annotated[datetime, msgspec.Meta(tz=True)] | None


class _Series(msgspec.Struct, rename="camel"):
    count: _Count = None
    last_observed_time: _Time = None


class _Recurrence(msgspec.Struct, rename="camel"):
    count: _Count = None
    last_timestamp: _Time = None
    series: _Series | None = None


@dataclass(frozen=True, slots=True)
class _Api:
    """What differs between the two APIs."""

    message: str
    subject: str
    """The field that names the object which the Event is about."""
    recurring: tuple[str, ...]
    """The fields that a recorder changes when the Event recurs."""


_APIS = {
    "": _Api("CoreEvent", "involvedObject", ("count", "lastTimestamp", "message", "series")),
    "events.k8s.io": _Api("Event", "regarding", ("series",)),
}


@dataclass(frozen=True, slots=True)
class Event:
    """One Event, as the JSON fields that its author has set."""

    group: str
    fields: Json

    @classmethod
    def parse(cls, group: str, body: bytes, encoding: Encoding) -> Event:
        """Reads a request's or a reply's body. Like the apiserver, it ignores unknown fields. Raises WireError."""
        if encoding is Encoding.JSON:
            return cls.from_json(group, decode_json(body, Json))
        _, kind, raw = open_envelope(body)
        if kind != "Event":
            raise WireError("the body is not an Event")
        return cls(group, _from_protobuf(_APIS[group].message, raw))

    @classmethod
    def from_json(cls, group: str, fields: Json) -> Event:
        """Raises WireError."""
        if fields.get("kind") not in (None, "", "Event"):
            raise WireError("the body is not an Event")
        message = _APIS[group].message
        return cls(group, _from_protobuf(message, _to_protobuf(message, fields)))

    @property
    def resource(self) -> Resource:
        return Resource(self.group, "v1", "events")

    @property
    def namespace(self) -> str:
        return str(self.fields["metadata"].get("namespace", ""))

    @property
    def name(self) -> str:
        return str(self.fields["metadata"].get("name", ""))

    @property
    def subject(self) -> str:
        """Names the object that the Event is about."""
        about = self.fields.get(_APIS[self.group].subject, {})
        return "/".join(about.get(part, "") for part in ("kind", "namespace", "name"))

    @property
    def progress(self) -> tuple[int, datetime]:
        """How often the Event has occurred, and when it last did. Of two states, the later has the greater."""
        found = msgspec.convert(self.fields, _Recurrence)
        series = found.series or _Series()
        last = max(each or _EPOCH for each in (found.last_timestamp, series.last_observed_time))
        return max(1, found.count or 0, series.count or 0), last

    @property
    def recurrence(self) -> Json:
        """The merge patch that brings an earlier state of this Event up to this one."""
        return {name: self.fields[name] for name in _APIS[self.group].recurring if name in self.fields}

    def is_same(self, other: Event) -> bool:
        """Whether the two can be states of one Event, as opposed to different Events with one name."""
        return (self.subject, self.fields.get("reason")) == (other.subject, other.fields.get("reason"))

    def placed(self, namespace: str) -> Event:
        """Returns the Event with that namespace and a name, which is generated if need be. Raises WireError."""
        metadata = self.fields["metadata"]
        if self.namespace not in ("", namespace):
            raise WireError("the namespace of the provided object does not match the namespace sent on the request")
        name = self.name
        if not name and (prefix := metadata.get("generateName")):
            name = prefix[:_LONGEST_PREFIX] + "".join(secrets.choice(_NAME_LETTERS) for _ in range(5))
        if name in ("", ".", "..") or len(name) > _LONGEST_NAME or "/" in name or "%" in name:
            raise WireError(f"an Event needs a name of at most {_LONGEST_NAME} characters, with no / or %")
        return Event(self.group, self.fields | {"metadata": metadata | {"name": name, "namespace": namespace}})

    def patched(self, patch: Json) -> Event | None:
        """Applies a merge patch. Returns None if it changes more than a recurrence does. Raises WireError."""
        after = self.from_json(self.group, _merged(self.fields, patch, 0)).fields
        changed = {name for name in after.keys() | self.fields.keys() if after.get(name) != self.fields.get(name)}
        return Event(self.group, after) if changed <= set(_APIS[self.group].recurring) else None

    def encode(self, encoding: Encoding) -> bytes:
        kind = {"kind": "Event", "apiVersion": self.resource.api_version}
        if encoding is Encoding.JSON:
            return msgspec.json.encode(kind | self.fields)
        raw = _to_protobuf(_APIS[self.group].message, self.fields)
        return MAGIC + protobuf.serialize("Envelope", {"typeMeta": kind, "raw": raw})


def is_recurrence(group: str, patch: Json) -> bool:
    """Whether a patch is a recorder's, which says how often the Event has occurred."""
    return any(patch.get(name) for name in ("count", "series") if name in _APIS[group].recurring)


def _merged(target: Any, patch: Any, depth: int) -> Any:
    """Applies a JSON merge patch. For the fields that recur, a strategic merge patch means the same."""
    if not isinstance(patch, dict) or depth > 3:
        return patch
    before = target if isinstance(target, dict) else {}
    after = before | {name: _merged(before.get(name), value, depth + 1) for name, value in patch.items()}
    return {name: value for name, value in after.items() if value is not None}


def _authors_own(fields: Json) -> Json:
    """Returns a copy with only that metadata which is the author's to set."""
    metadata = fields.get("metadata") or {}
    return fields | {"metadata": {name: metadata[name] for name in _AUTHORS_METADATA if metadata.get(name)}}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return value


def _to_protobuf(message: str, fields: Json) -> bytes:
    """Encodes JSON fields, which checks their types and drops the unknown ones. Raises WireError."""
    try:
        return protobuf.serialize(message, _authors_own(_without_nulls(fields)))
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError, msgspec.ValidationError):
        raise WireError("a field of the Event has the wrong type, or is not a time") from None


def _from_protobuf(message: str, raw: bytes) -> Json:
    """Raises WireError."""
    try:
        fields = _authors_own(protobuf.converter(message)(protobuf.parse(message, raw)))
        msgspec.convert(fields, _Recurrence)
        for name in _TIMES:
            msgspec.convert(fields.get(name), _Time)
    except msgspec.ValidationError:
        raise WireError("a count or a time of the Event is out of range") from None
    return fields
