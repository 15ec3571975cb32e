"""Message classes built from `schema`, and their conversion to the JSON that the apiserver would write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import Annotated, Any

import msgspec
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from kubewire.codec import schema
from kubewire.errors import UnknownFieldError, WireError

_SCALARS = {
    "string": FieldDescriptor.TYPE_BYTES,  # a Go string need not be UTF-8
    "bytes": FieldDescriptor.TYPE_BYTES,
    "int32": FieldDescriptor.TYPE_INT32,
    "int64": FieldDescriptor.TYPE_INT64,
    "bool": FieldDescriptor.TYPE_BOOL,
}
_ZEROS = {"string": "", "bytes": b"", "int32": 0, "int64": 0, "bool": False}
_SECONDS_IN_400_YEARS = 146_097 * 86_400
_UNIX_EPOCH = datetime(1970, 1, 1)

Convert = Callable[[Any], Any]


@dataclass(frozen=True, slots=True)
class Field:
    """One field of a message in `schema`. `presence` is the mark after its name there: `?`, `!` or nothing."""

    number: int
    name: str
    type: str
    repeated: bool
    presence: str

    @property
    def is_message(self) -> bool:
        return self.type not in _OWN_RULES


@cache
def fields_of(message: str) -> tuple[Field, ...]:
    fields = []
    for line in schema.MESSAGES[message].split(","):
        number, marked_name, type_name = line.split()
        name = marked_name.rstrip("?!")
        repeated = type_name.startswith("[]")
        fields.append(Field(int(number), name, type_name.lstrip("[]"), repeated, marked_name[len(name) :]))
    return tuple(fields)


def _delimited(number: int, value: bytes) -> bytes:
    return field_header(number, len(value)) + value


def _described(field: Field) -> bytes:
    """Encodes the field as a FieldDescriptorProto: 1 name, 3 number, 4 label, 5 type, 6 type_name."""
    label = FieldDescriptor.LABEL_REPEATED if field.repeated or field.type == "map" else FieldDescriptor.LABEL_OPTIONAL
    numbers = {3: field.number, 4: label, 5: _SCALARS.get(field.type, FieldDescriptor.TYPE_MESSAGE)}
    parts = [_delimited(1, field.name.encode()), *(_varint(key << 3) + _varint(each) for key, each in numbers.items())]
    if field.type not in _SCALARS:
        parts.append(_delimited(6, b"Pair" if field.type == "map" else field.type.encode()))
    return b"".join(parts)


@cache
def _descriptors() -> Any:
    """Builds the descriptor pool for `schema`.

    The FileDescriptorProto is encoded by hand, since importing `descriptor_pb2` costs every daemon 0.6 MB.
    """
    file = _delimited(1, b"kubewire.proto")
    for message in schema.MESSAGES:
        fields = b"".join(_delimited(2, _described(each)) for each in fields_of(message))
        file += _delimited(4, _delimited(1, message.encode()) + fields)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file)
    return pool


@cache
def message_class(message: str) -> Any:
    return message_factory.GetMessageClass(_descriptors().FindMessageTypeByName(message))


def parse(message: str, raw: bytes | memoryview) -> Any:
    try:
        return message_class(message).FromString(raw)
    except DecodeError as error:
        raise WireError(f"not a protobuf {message}: {error}") from None


def parse_whole(message: str, raw: bytes) -> Any:
    """Like `parse`, but raises UnknownFieldError if the message has a field that the schema lacks."""
    parsed = parse(message, raw)
    size = parsed.ByteSize()
    parsed.DiscardUnknownFields()
    if parsed.ByteSize() != size:
        raise UnknownFieldError(f"a {message} has a protobuf field that this release does not know")
    return parsed


def text(value: bytes) -> str:
    return value.decode(errors="replace")


def mapping(pairs: Any) -> dict[str, str]:
    return {text(pair.key): text(pair.value) for pair in pairs}


def _time(value: Any) -> str | None:
    return f"{_date_and_time(value.seconds)}Z" if value.ByteSize() else None


def _micro_time(value: Any) -> str | None:
    carried, microseconds = divmod(value.nanos // 1000, 1_000_000)
    return f"{_date_and_time(value.seconds + carried)}.{microseconds:06}Z" if value.ByteSize() else None


def _date_and_time(since_epoch: int) -> str:
    # The apiserver accepts years that `datetime` does not, and the calendar repeats every 400 years.
    cycles, seconds = divmod(since_epoch, _SECONDS_IN_400_YEARS)
    moment = _UNIX_EPOCH + timedelta(seconds=seconds)
    year = moment.year + 400 * cycles
    return f"{'-' if year < 0 else ''}{abs(year):04}{moment.isoformat()[4:]}"


def _time_from(written: object) -> dict[str, int]:
    """Reads the RFC 3339 text of a Time or a MicroTime. Raises msgspec.ValidationError."""
    since = msgspec.convert(written, Annotated[datetime, msgspec.Meta(tz=True)]) - _UNIX_EPOCH.replace(tzinfo=UTC)
    return {"seconds": since // timedelta(seconds=1), "nanos": since.microseconds * 1000}


def _embedded_json(value: Any) -> msgspec.Raw:
    """Returns the JSON inside a FieldsV1, or null if it is invalid and would spoil the list or watch around it."""
    try:
        return msgspec.Raw(msgspec.json.format(value.raw, indent=-1))
    except (msgspec.DecodeError, RecursionError):
        return msgspec.Raw(b"null")


_OWN_RULES: dict[str, Convert] = {
    "string": text,
    "bytes": bytes,
    "int32": int,
    "int64": int,
    "bool": bool,
    "map": mapping,
    "Time": _time,
    "MicroTime": _micro_time,
    "IntOrString": lambda value: text(value.strVal) if value.type else value.intVal,
    "FieldsV1": _embedded_json,
}


@cache
def converter(type_name: str) -> Convert:
    """Returns a function that turns a parsed message of this type into plain values, ready to encode as JSON."""
    if type_name in _OWN_RULES:
        return _OWN_RULES[type_name]
    rules = {}
    always = {}
    for field in fields_of(type_name):
        convert = _each(converter(field.type)) if field.repeated else converter(field.type)
        rules[field.number] = (field.name, convert, bool(field.presence))
        if field.presence == "!":
            always[field.name] = None if field.repeated else convert(getattr(parse(type_name, b""), field.name))

    def convert_message(message: Any) -> dict[str, Any]:
        result = always.copy()
        for descriptor, value in message.ListFields():
            name, convert, keep_zero = rules[descriptor.number]
            if (converted := convert(value)) or keep_zero:
                result[name] = converted
        return result

    return convert_message


def _each(convert: Convert) -> Convert:
    return lambda values: [convert(value) for value in values]


def serialize(message: str, fields: dict[str, Any]) -> bytes:
    """Encodes a message from its JSON fields. It is meant for the small messages that we make ourselves."""
    return bytes(message_class(message)(**_as_arguments(message, fields)).SerializeToString())


def merge_field(parsed: Any, field: Field, value: Any) -> None:
    parsed.MergeFrom(type(parsed)(**{field.name: _as_argument(field.type, value)}))


def _as_argument(type_name: str, value: Any) -> Any:
    if type_name == "map":
        return [_as_arguments("Pair", {"key": key, "value": each}) for key, each in value.items()]
    if type_name in ("Time", "MicroTime") and value != {}:
        return _time_from(value)
    if isinstance(value, list):
        return [_as_argument(type_name, each) for each in value]
    if isinstance(value, dict):
        return _as_arguments(type_name, value)
    return value.encode(errors="replace") if isinstance(value, str) else value


def _as_arguments(message: str, fields: dict[str, Any]) -> dict[str, Any]:
    # As Go does, every field that is not a pointer or a list is written, even if it is zero.
    zeros = {
        field.name: _ZEROS.get(field.type, {})
        for field in fields_of(message)
        if field.presence != "?" and not field.repeated and message != "Time"
    }
    values = zeros | fields
    return {
        field.name: _as_argument(field.type, values[field.name]) for field in fields_of(message) if field.name in values
    }


@lru_cache(maxsize=2048)
def field_header(number: int, length: int) -> bytes:
    """Returns the tag and length that precede a field's bytes, so that stored bytes can be nested without parsing."""
    return _varint(number << 3 | 2) + _varint(length)


def _varint(value: int) -> bytes:
    written = bytearray()
    while value > 0x7F:
        written.append(value & 0x7F | 0x80)
        value >>= 7
    written.append(value)
    return bytes(written)
