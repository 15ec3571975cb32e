"""What an apiserver sends: frames, gzip, lists, events, Status replies and objects in both encodings."""

import asyncio
import base64
import gzip
import json
import zlib
from functools import cache, partial

import msgspec
from google.protobuf import json_format

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import PROTOBUF_TYPES
from kubewire.codec import decoding, editing, framing, protobuf
from kubewire.codec.encoding import encode_event, encode_list, encode_object, encode_status
from kubewire.codec.objects import Shape, item_bytes, parse_object, restamped
from kubewire.errors import ApiError, WireError, version_ahead
from tests.fuzz import samples
from tests.fuzz.target import Target, chunks, json_of, outcome

_LIMIT = 2000
wire = partial(outcome, refusal=WireError)


@cache
def _loop():
    return asyncio.new_event_loop()


def run(coroutine):
    return _loop().run_until_complete(coroutine)


def _reference_frames(data, encoding):
    """The frames and what is left over, or None if one is too large."""
    if encoding is Encoding.JSON:
        *lines, rest = data.split(b"\n")
        return None if max(map(len, [*lines, rest])) > _LIMIT else ([each for each in lines if each], rest)
    frames = []
    while len(data) >= 4 and (size := int.from_bytes(data[:4])) <= min(len(data) - 4, _LIMIT):
        frames.append(data[4 : 4 + size])
        data = data[4 + size :]
    return None if len(data) >= 4 and int.from_bytes(data[:4]) > _LIMIT else (frames, data)


def frames(encoding, data):
    def read(pieces):
        framer, edges, found = framing.Framer(encoding, _LIMIT), framing.FrameEdges(encoding), []
        for piece in pieces:
            found += framer.feed(piece)
            edges.feed(piece)
            assert edges.between_frames != framer.mid_frame
            assert framer.buffered <= _LIMIT + 4
        return found, data[len(data) - framer.buffered :]

    assert wire(read, [data]) == wire(read, chunks(data)) == _reference_frames(data, encoding)


def gzipped(data):
    async def source():
        for piece in chunks(data):
            yield piece

    async def read():
        return [piece async for piece in framing.gunzip(source())]

    if (pieces := wire(run, read())) is not None:
        assert b"".join(pieces) == gzip.decompress(data)
        assert all(len(piece) <= 256 * 1024 for piece in pieces)
    else:  # the module is the more lenient with a header, and skips zeros between members
        whole = outcome(gzip.decompress, data, refusal=(OSError, EOFError, zlib.error))
        assert whole is None or gzip.compress(whole, mtime=0) != data


def lists(encoding, data):
    if found := wire(decoding.decode_list, data, encoding):
        shape = Shape(samples.SHAPES[encoding].type, encoding, found.kind)
        again = b"".join(encode_list(shape, {"resourceVersion": str(found.version)}, found.items, encoding))
        assert decoding.decode_list(again, encoding) == found
        if encoding is Encoding.JSON and (plain := json_of(data)):
            assert [json.loads(each) for each in found.items] == (plain.get("items") or [])


def events(encoding, data):
    shape = samples.SHAPES[encoding]
    try:
        found = wire(decoding.decode_event, data, encoding, shape.type)
    except ApiError as error:
        _check_can_be_passed_on(error)
        return
    if found and (entry := wire(parse_object, shape, found[1])):
        _check_served(shape, entry)


def _check_served(shape, entry):
    """Whatever a mirror has taken must reach each kind of client as one event that it can read."""
    for encoding in {shape.encoding, Encoding.JSON}:
        if (body := wire(encode_object, shape, entry, encoding)) is None:
            raise AssertionError("it was taken, and cannot be served")
        (frame,) = framing.Framer(encoding).feed(b"".join(encode_event("ADDED", body, encoding)))
        again = decoding.decode_event(frame, encoding, shape.type)[1]
        assert not entry.name or parse_object(Shape(shape.type, encoding, ""), again).version == entry.version
    assert restamped(shape, entry, 77).version == 77


def _check_can_be_passed_on(error):
    assert json.loads(b"".join(encode_status(error, Encoding.JSON)))["code"] == error.code
    passed = decoding.decode_status(b"".join(encode_status(error, Encoding.PROTOBUF)), Encoding.PROTOBUF)
    assert passed.message == error.message


def status(encoding, data):
    if error := wire(decoding.decode_status, data, encoding):
        _check_can_be_passed_on(error)


def json_object(data):
    shape = samples.SHAPES[Encoding.JSON]
    if entry := wire(parse_object, shape, data):
        _check_served(shape, entry)
        if plain := json_of(data):
            assert (entry.name, entry.labels) == (plain["metadata"]["name"], plain["metadata"].get("labels") or {})


def _check_against_library(type_name, ours, theirs):
    """`theirs` is the library's own JSON, which has our strings in base64 and our maps as lists."""

    def text(value):
        return base64.b64decode(value).decode(errors="replace")

    if type_name == "string":
        assert (ours or "") == text(theirs or "")
    elif type_name in ("int32", "int64", "bool"):
        assert int(ours or 0) == int(theirs or 0)
    elif type_name == "map":
        assert (ours or {}) == {text(each.get("key", "")): text(each.get("value", "")) for each in theirs or ()}
    elif type_name not in ("Time", "IntOrString", "FieldsV1"):
        for field in protobuf.fields_of(type_name):
            own, other = (ours or {}).get(field.name), (theirs or {}).get(field.name)
            assert field.presence != "?" or field.type == "Time" or (field.name in (ours or {})) == (other is not None)
            for pair in zip(own or (), other or (), strict=True) if field.repeated else [(own, other)]:
                _check_against_library(field.type, *pair)


def _odd_items(kind):
    """One has a label that is not UTF-8, which few mutations would hit upon."""
    metadata = {"name": "a", "resourceVersion": "1", "labels": {"k": b"\xff"}}
    return [*_items(kind), protobuf.serialize(kind, {"metadata": metadata})]


def conversion(resource_type, data):
    shape, kind = Shape(resource_type, Encoding.PROTOBUF, "List"), resource_type.kind
    if entry := wire(parse_object, shape, data):
        _check_served(shape, entry)
        converted = msgspec.json.decode(item_bytes(shape, entry, Encoding.JSON), type=dict[str, msgspec.Raw])
        converted = {name: json.loads(bytes(value).decode(errors="replace")) for name, value in converted.items()}
        theirs = json_format.MessageToDict(protobuf.parse(kind, data), preserving_proto_field_name=True)
        _check_against_library(kind, converted, theirs)


def edit(data):
    def change(found):
        found["metadata"]["labels"] = {"edited": "yes"}
        if found["endpoints"]:
            found["endpoints"] = [*reversed(found["endpoints"][1:]), {"addresses": ["192.0.2.1"], "conditions": {}}]
        return True

    def as_json(item):
        return protobuf.converter("EndpointSlice")(protobuf.parse("EndpointSlice", item))

    if (same := wire(editing.edited, data, Encoding.PROTOBUF, "EndpointSlice", lambda _: True)) is None:
        return
    assert same is data
    unknown = b"\xfa\x7f\x07unknown"
    after = editing.edited(data + unknown, Encoding.PROTOBUF, "EndpointSlice", change)
    change(expected := as_json(data))
    assert as_json(after) == expected
    assert unknown in after


def _statuses(encoding):
    return [b"".join(encode_status(version_ahead(9, 7), encoding))]


def _event_seeds(encoding):
    framed = [*samples.events(encoding), b"".join(encode_event("ERROR", _statuses(encoding), encoding))]
    return framing.Framer(encoding).feed(b"".join(framed))


def _items(kind):
    return [samples.item(kind, number) for number in range(1, 9)]


def _by_encoding(encoding):
    name = encoding.name.lower()
    return {
        f"{name}-frames": Target(
            partial(frames, encoding), lambda: [b"".join(samples.events(encoding))], quick_runs=300
        ),
        f"{name}-list": Target(partial(lists, encoding), lambda: [samples.listing(encoding)], quick_runs=600),
        f"{name}-event": Target(partial(events, encoding), partial(_event_seeds, encoding), quick_runs=600),
        f"{name}-status": Target(partial(status, encoding), partial(_statuses, encoding), quick_runs=600),
    }


TARGETS = {
    **_by_encoding(Encoding.JSON),
    **_by_encoding(Encoding.PROTOBUF),
    "gzip": Target(
        gzipped, lambda: [gzip.compress(b"ab" * 200_000, mtime=0), gzip.compress(b"c", mtime=0) * 2], quick_runs=200
    ),
    "json-object": Target(json_object, lambda: [each.raw for each in samples.entries(Encoding.JSON)], quick_runs=600),
    **{
        f"{each.resource.name}-to-json": Target(
            partial(conversion, each), partial(_odd_items, each.kind), quick_runs=400
        )
        for each in PROTOBUF_TYPES.values()
    },
    "protobuf-edit": Target(edit, partial(_items, "EndpointSlice"), quick_runs=400),
}
