"""A Lease as plain values in the apiserver's own spelling, and its conversion from and to bytes.

A Lease here has `metadata` and `spec`, and no kind. Two that mean the same are equal, and none is changed in place.
"""

from __future__ import annotations

import re
from datetime import UTC, datetime
from typing import Any

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.decoding import open_envelope
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError, WireError
from yurthub.site.leases.documents import Document, parse_json, parse_yaml, quoted
from yurthub.site.leases.routing import LEASES

Lease = dict[str, Any]

KIND = "Lease"
TYPE = {"kind": KIND, "apiVersion": LEASES.api_version}
MEDIA_TYPES = f"{Encoding.JSON.value}, application/yaml, {Encoding.PROTOBUF.value}"
BODY_BYTES = 512 * limits.KIB
_UNIX_EPOCH, _ZERO_TIME = datetime(1970, 1, 1, tzinfo=UTC), datetime(1, 1, 1, tzinfo=UTC)
_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d%s(Z|[-+]\d\d:\d\d)"
_TIMES = {"Time": re.compile(_TIME % r"([.,]\d+)?", re.ASCII), "MicroTime": re.compile(_TIME % r"[.,]\d{6}", re.ASCII)}
_PYTHON_TYPES = {"string": str, "bool": bool, "int32": int, "int64": int, "Time": str, "MicroTime": str}
_ZEROS = {"string": "", "bool": False, "int32": 0, "int64": 0}


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def parse_body(content_type: str, body: bytes, message: str = KIND) -> Document:
    """Parses an object in any of the three encodings. Raises ValueError, or a 413 or 415."""
    match media_type(content_type):
        case "" | Encoding.JSON.value:
            return parse_json(body)
        case "application/yaml":
            return parse_yaml(body)
        case Encoding.PROTOBUF.value:
            try:
                api_version, kind, raw = open_envelope(body)
                fields = protobuf.converter(message)(protobuf.parse(message, raw))
            except WireError as error:
                raise ValueError(str(error)) from None
            return parse_json(msgspec.json.encode(fields | {"kind": kind, "apiVersion": api_version}))
    message = f"the body of the request was in an unknown format - accepted media types include: {MEDIA_TYPES}"
    raise ApiError(415, "UnsupportedMediaType", message)


def _spelt(moment: datetime, type_name: str) -> str:
    precision = "seconds" if type_name == "Time" else "microseconds"
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat(timespec=precision) + "Z"


def typed(value: Any, complaints: list[str], message: str = KIND) -> dict[str, Any]:
    """Returns what Go would make of the value: without its kind, its empty fields and those that `message` lacks.

    It adds a complaint for each unknown field. Raises ValueError for a value of the wrong type.
    """
    if not isinstance(value, dict):
        raise ValueError("the body is not an object")
    for name in TYPE:
        _typed(value.get(name), "string", name, complaints)
    return dict(_typed({key: each for key, each in value.items() if key not in TYPE}, message, "", complaints))


def _is_of(value: Any, type_name: str) -> bool:
    return type(value) is _PYTHON_TYPES.get(type_name, dict)  # to `isinstance` a bool is a number


def _typed(value: Any, type_name: str, path: str, complaints: list[str]) -> Any:
    if type_name == "FieldsV1":
        return value
    if value is None and type_name in _PYTHON_TYPES:
        return _ZEROS.get(type_name)
    value = {} if value is None else value
    if not _is_of(value, type_name):
        raise ValueError(f"{path} must be of type {type_name}")
    if type_name in _TIMES:
        return _time(value, type_name, path)
    if type_name in ("int32", "int64") and not -(most := 2 ** (int(type_name[3:]) - 1)) <= value < most:
        raise ValueError(f"{path} is out of the range of {type_name}")
    if type_name == "map":
        return {key: _typed(value[key], "string", path, complaints) for key in sorted(value)}
    return value if type_name in _PYTHON_TYPES else _message(value, type_name, path, complaints)


def _message(value: dict[str, Any], message: str, path: str, complaints: list[str]) -> dict[str, Any]:
    result, fields, prefix = {}, protobuf.fields_of(message), path and f"{path}."
    for field in fields:
        where, given = prefix + field.name, value.get(field.name)
        if given is None and field.presence != "!":
            continue
        if not field.repeated:
            found = _typed(given, field.type, where, complaints)
        elif isinstance(given, list):
            found = [_typed(each, field.type, f"{where}[{place}]", complaints) for place, each in enumerate(given)]
        else:
            raise ValueError(f"{where} must be a list")
        if found or (field.presence and found is not None):
            result[field.name] = found
    known = {field.name for field in fields}
    complaints.extend(f"unknown field {quoted(prefix + key)}" for key in value if key not in known)
    return result


def _time(text: str, type_name: str, path: str) -> str | None:
    try:
        if _TIMES[type_name].fullmatch(text):
            moment = datetime.fromisoformat(text)
            spelt = _spelt(moment, type_name)
            return None if spelt == _spelt(_ZERO_TIME, type_name) else spelt
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{path} must be a time such as {_spelt(_UNIX_EPOCH, type_name)}, not {quoted(text[:80])}")


def with_metadata(lease: Lease, **fields: Any) -> Lease:
    """Returns a copy with those fields of its metadata replaced. None removes one."""
    return typed(lease | {"metadata": lease["metadata"] | fields}, [])


def holder(lease: Lease | None) -> str:
    return str(lease["spec"].get("holderIdentity", "")) if lease else ""


def to_stored(lease: Lease) -> str:
    """Returns the text that the store keeps. It is a stored format, whose version is the apiVersion in it."""
    return msgspec.json.encode(TYPE | with_metadata(lease, resourceVersion=None)).decode()


def from_stored(body: str, version: int) -> Lease:
    """Raises WireError."""
    found = decode_json(body.encode(), dict[str, Any])
    if found.get("apiVersion") != LEASES.api_version:
        raise WireError(f"it is not of {LEASES.api_version}")
    try:
        return with_metadata(typed(found, []), resourceVersion=str(version))
    except ValueError as error:
        raise WireError(str(error)) from None


def to_protobuf(value: dict[str, Any], message: str = KIND) -> bytes:
    """Encodes a Lease, or with `AnyObject` only its metadata, as an item of a list."""
    return protobuf.serialize(message, _for_protobuf(value, message))


def _for_protobuf(value: Any, type_name: str) -> Any:
    if type_name == "FieldsV1":
        return {"raw": msgspec.json.encode(value)}
    if isinstance(value, list):
        return [_for_protobuf(each, type_name) for each in value]
    if type_name == "map" or not isinstance(value, dict):
        return value
    fields = (each for each in protobuf.fields_of(type_name) if each.name in value)
    return {each.name: _for_protobuf(value[each.name], each.type) for each in fields}
