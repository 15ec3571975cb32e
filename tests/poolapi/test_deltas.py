"""The delta stream's compression and framing, given good bytes and bad."""

import contextlib
import random
import tracemalloc

import pytest
import zstandard

from kubewire.api.negotiation import Encoding
from kubewire.errors import WireError
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.deltas import MismatchError
from tests.support.mirrors import SHAPE

HELD = protocol.HeldState(SHAPE.type, Encoding.JSON, 7, bytes(8))
FROM_HUB = [
    protocol.Hello(10),
    protocol.Subscribe(1, "/v1/endpoints", "uid", True, HELD),
    protocol.Digests(1, bytes(16)),
    protocol.Credit(100),
    protocol.Cancel(1),
]
FROM_GATEWAY = [
    protocol.Welcome(("a",)),
    protocol.Beat(),
    protocol.Resume(1, 7),
    protocol.Compare(1, False),
    protocol.State(1, SHAPE, 9, b"k", 1, bytes(8)),
    protocol.Objects(1, b"o"),
    protocol.Change(1, "M", 10, "ns/a", bytes(8), b"p"),
    protocol.Bookmark(1, 11),
    protocol.Live(1, True),
    protocol.End(1, 410, "TooYoung", "m", 5),
]
DIRECTIONS = [(protocol.FromHub, FROM_HUB), (protocol.FromGateway, FROM_GATEWAY)]


def stream(messages):
    return protocol.PREFACE + b"".join(map(protocol.encode, messages))


def damaged(chance, data):
    changed = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(len(changed))
        changed[place : place + chance.randint(0, 2)] = chance.randbytes(chance.randint(1, 2))
    return bytes(changed)


@pytest.mark.parametrize("size", [1, 7, 100, 13_000, 300_000, 1_500_000])
def test_a_small_change_is_a_small_delta_whatever_the_objects_size(size):
    base = random.Random(size).randbytes(size)
    changed = base[: size // 2] + b"something new" + base[size // 2 + 5 :]
    packed = deltas.pack(changed, base)
    assert deltas.rebuild(packed, base, deltas.digest(changed)) == changed
    assert len(packed) < 60 + size / 5000


def test_a_wrong_base_or_a_damaged_delta_never_gives_a_wrong_object():
    chance = random.Random(1)
    base = chance.randbytes(2000)
    changed = base[:900] + b"new" + base[900:]
    packed, digest = deltas.pack(changed, base), deltas.digest(changed)
    for wrong in (base[:-1], b"x" + base[1:], b"short"):
        with pytest.raises(MismatchError):
            deltas.rebuild(packed, wrong, digest)
    for _ in range(3000):
        with contextlib.suppress(WireError):
            assert deltas.rebuild(damaged(chance, packed), base, digest) == changed


def test_decoding_is_bounded():
    bomb = bytes(deltas.LARGEST_UNPACKED + 1)
    for packed in (deltas.pack(bomb), zstandard.ZstdCompressor(write_content_size=False).compress(bomb)):
        with pytest.raises(WireError, match="must state its size"):
            deltas.unpack(packed)
    with pytest.raises(WireError, match="larger than the limit"):
        protocol.Decoder(protocol.FromHub).feed(protocol.PREFACE + (protocol.LARGEST_FRAME + 1).to_bytes(4))
    deep = b"\x93\x01\x0a" + b"\x91" * 100_000 + b"\x00"
    with pytest.raises(WireError):
        protocol.Decoder(protocol.FromHub).feed(protocol.PREFACE + len(deep).to_bytes(4) + deep)


def test_a_delta_keeps_no_room_for_the_whole_object():
    whole = random.Random(1).randbytes(100_000)
    tracemalloc.start()
    try:
        packed = deltas.pack(whole + b"!", whole)
        assert len(packed) < tracemalloc.get_traced_memory()[0] < len(whole) / 10
    finally:
        tracemalloc.stop()


def test_parts_hold_whole_objects():
    objects = [random.Random(size).randbytes(size) for size in (10, 200_000, 100_000, 900_000, 5)]
    parts = list(deltas.parts(objects))
    assert (len(parts), [raw for part in parts for raw in deltas.split_part(part)]) == (3, objects)
    with pytest.raises(WireError):
        list(deltas.split_part(parts[0][:-1]))


@pytest.mark.parametrize(("kind", "messages"), DIRECTIONS)
def test_messages_survive_any_split_and_damage_is_a_wire_error(kind, messages):
    data, decoder, chance = stream(messages), protocol.Decoder(kind), random.Random(1)
    assert [each for place in range(len(data)) for each, _ in decoder.feed(data[place : place + 1])] == messages
    for _ in range(3000):
        with contextlib.suppress(WireError):
            protocol.Decoder(kind).feed(damaged(chance, data))


@pytest.mark.parametrize(
    ("preface", "cause"), [(b"yurthub-delta/2\n", "another version"), (b"HTTP", "something other")]
)
def test_another_version_or_protocol_is_named(preface, cause):
    with pytest.raises(WireError, match=cause):
        protocol.Decoder(protocol.FromGateway).feed(preface)


def test_a_field_that_a_later_release_adds_is_skipped():
    later = b"\x94\x16\x01\x0b\xa3new"
    found = protocol.Decoder(protocol.FromGateway).feed(protocol.PREFACE + len(later).to_bytes(4) + later)
    assert found == [(protocol.Bookmark(1, 11), 12)]


@pytest.mark.parametrize(("kind", "messages"), DIRECTIONS)
def test_version_1_stays_as_it_was_released(request, kind, messages):
    name = "hub" if kind is protocol.FromHub else "gateway"
    sample = (request.config.rootpath / "tests" / "formats" / f"delta-stream-1-{name}.hex").read_text()
    released = [each for each in messages if not isinstance(each, protocol.Welcome)]
    assert [each for each, _ in protocol.Decoder(kind).feed(bytes.fromhex(sample))] == released


FEATURES = [
    protocol.Narrow(b"n"),
    protocol.Subscribe(1, "/v1/endpoints", "uid", True, None, takes_batches=True, narrowing="ab12"),
    protocol.Flush(1, 12),
    protocol.Batch(1, (0, 300), bytes(8), b"p"),
    protocol.Skipped(1, 13, "ns/a", 12),
]


def test_batches_and_narrowing_stay_as_they_were_released(request):
    sample = (request.config.rootpath / "tests" / "formats" / "delta-stream-1-holding-back.hex").read_text()
    found = protocol.Decoder(protocol.FromHub | protocol.FromGateway).feed(bytes.fromhex(sample))
    assert [each for each, _ in found] == FEATURES


def test_the_messages_for_a_lease_stay_as_they_were_released(request):
    sample = (request.config.rootpath / "tests/formats/delta-stream-1-lease.hex").read_text()
    found = protocol.Decoder(protocol.FromHub | protocol.FromGateway).feed(protocol.PREFACE + bytes.fromhex(sample))
    assert [each for each, _ in found] == [
        protocol.HoldLease(2, "till"),
        protocol.Renew(2, 10_200, 1_798_761_600_123_456),
        protocol.Lease(2, b"k8s", ("299 - a",)),
        protocol.Renewed(2, 12, 1_798_761_600),
    ]


def test_a_fetch_and_its_answer_stay_as_they_were_released(request):
    asked = protocol.Fetch(3, "/v1/configmaps", "shop", "prices", 12, Encoding.PROTOBUF, False, b"12345678")
    answer = protocol.Fetched(3, "v1", "ConfigMap", True, b"87654321", b"packed")
    samples = (request.config.rootpath / "tests" / "formats" / "delta-stream-1-fetch.hex").read_text().split()
    for kind, message, sample in zip((protocol.FromHub, protocol.FromGateway), (asked, answer), samples, strict=True):
        assert protocol.Decoder(kind).feed(protocol.PREFACE + bytes.fromhex(sample))[0][0] == message
