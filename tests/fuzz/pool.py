"""What the members of a pool say to the coordinator and to each other."""

import asyncio
import re
from functools import partial

import h11
import msgspec

from kubewire.api.negotiation import Encoding
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError
from poolapi import protocol
from poolapi.members import Members
from poolapi.pod_reports import PodReport, PodReportUpdate, PodState
from poolapi.protocol import FeedState, Fence, Leader, MemberReport, PoolView, RelayStatus, ResourceHead, WriteHeader
from poolapi.stream import News, Ports
from tests.fuzz import samples
from tests.fuzz.target import Target, chunks, outcome, text_of
from tests.fuzz.wire import run, wire
from yurthub.pool.relay import tunnel

_SHAPE = samples.SHAPES[Encoding.PROTOBUF]
_NOTE, _FEEDS = RelayStatus("192.0.2.1", 10269, "ab", "b"), {"/v1/services": FeedState.LIVE}
_STATEMENT = PodReport((PodState("u", "n", "p", ("192.0.2.1", "2001:db8::1"), True),), True)
_HEADS = {"/v1/services": ResourceHead("g", _SHAPE, "e", 1, 2)}
_MESSAGES = {
    "report": MemberReport(10, ("/v1/services",), True, 1, ("/v1/services",), _FEEDS, held={"/v1/a": "e"}, relay=_NOTE),
    "view": PoolView("t", "s", Leader("a", 1), ("/v1/services",), _HEADS, _FEEDS, True, relays={"a": _NOTE}),
    "write": WriteHeader(Fence("s", 1), "g", 1, 2, _SHAPE, "e"),
    "news": PodReportUpdate("t-1", ("a",), ("a",), {"a": _STATEMENT}),
}
_MESSAGES["stream"] = News(_MESSAGES["view"], {"a": Ports(_NOTE)}, _MESSAGES["news"])


def message(model, data):
    """The coordinator stores what it takes, and must be able to read that again."""
    if found := wire(decode_json, data, model):
        assert decode_json(msgspec.json.encode(found), model) == found


def record(data):
    if found := wire(protocol.decode_record, data):
        assert protocol.encode_record(*found) == data


def versions(data):
    text = text_of(data)
    accepted = outcome(lambda: protocol.check_versions(text) or True, refusal=ApiError)
    low, _, high = text.partition("-")
    numbers = all(each.isascii() and each.isdigit() and len(each) <= 6 for each in (low, high))
    assert bool(accepted) == (numbers and int(low) <= protocol.NEWEST and int(high) >= protocol.OLDEST)


def members(data):
    found = Members.parse(text_of(data))
    assert Members.parse(str(found)) == found
    assert not any(re.search(r"[\s,#]", each) for each in found.nodes)


def tunnel_head(data):
    async def read(pieces):
        reader = asyncio.StreamReader(tunnel.HEAD_BYTES)

        async def feed():
            for piece in pieces:
                reader.feed_data(piece)
                await asyncio.sleep(0)
            reader.feed_eof()

        found, _ = await asyncio.gather(tunnel.read_request(reader), feed(), return_exceptions=True)
        if isinstance(found, tunnel.RefusalError):
            return found.answer
        assert isinstance(found, str | EOFError), found
        return found if isinstance(found, str) else None

    found = run(read([data]))
    assert found == run(read(chunks(data)))
    if isinstance(found, str):
        (peer := h11.Connection(h11.SERVER)).receive_data(data.partition(b"\r\n")[0] + b"\r\nHost: a\r\n\r\n")
        request = peer.next_event()
        assert (request.method, request.target) == (b"CONNECT", found.encode())


TARGETS = {
    **{
        f"pool-{name}": Target(
            partial(message, type(sample)), lambda sample=sample: [msgspec.json.encode(sample)], quick_runs=500
        )
        for name, sample in _MESSAGES.items()
    },
    "pool-record": Target(record, lambda: [b"Sabc", b"A", b"M{}", b"D\0"], quick_runs=200),
    "pool-versions": Target(versions, lambda: ["1-1", "0-22", "2-3"], "- 0 1", quick_runs=500),
    "members": Target(members, lambda: ["# as of 17\na\nb, c # d\r\n"], "# ,", quick_runs=500),
    "tunnel-head": Target(
        tunnel_head, lambda: ["CONNECT a.example:443 HTTP/1.1\r\nHost: a\r\n\r\nmore"], quick_runs=300
    ),
}
