"""The gateway's stream: its frames, its deltas, and each end's reaction to the other's messages."""

import asyncio
import contextlib
import json
import math
from collections import Counter
from functools import partial
from types import SimpleNamespace

import msgspec
from structlog.testing import capture_logs

from coordinator.gateway.connection import Connection
from coordinator.gateway.reviews import Peer
from coordinator.gateway.upstream import Upstream, _pack
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import SERVICES
from kubewire.errors import PEER_ERRORS, LinkError
from kubewire.mirror import Mirror, fingerprint
from kubewire.reflector.reflector import Reflector, SourcePosition
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.protocol import FromGateway, FromHub
from poolapi.deltastream.receiver import Receiver
from tests.fuzz import samples
from tests.fuzz.target import Target, chunks
from tests.fuzz.wire import run, wire

_SHAPE = samples.SHAPES[Encoding.PROTOBUF]
_HELD = samples.entries(Encoding.PROTOBUF, [1, 2])
_NEW = samples.entries(Encoding.PROTOBUF, [3, 4, 12])


def _stream(messages):
    return protocol.PREFACE + b"".join(map(protocol.encode, messages))


def _from_gateway():
    raw, base = _NEW[1].raw, _HELD[0]
    later = deltas.joined([_NEW[2].raw])
    changes = [
        protocol.Change(1, "A", 4, base.key, deltas.digest(raw), deltas.pack(raw, base.raw)),
        protocol.Live(1, True),
        protocol.Bookmark(1, 9),
        protocol.Batch(1, (0,), deltas.digest(later), deltas.pack(later, deltas.joined([base.raw]))),
    ]
    total = deltas.state_digest(deltas.digest(each.raw) for each in (_HELD[0], _NEW[0]))
    listing = [
        protocol.Compare(1, False),
        protocol.State(1, _SHAPE, 3, deltas.pack(b"\1\0"), 1, total),
        protocol.Objects(1, deltas.pack(next(deltas.parts([_NEW[0].raw])))),
    ]
    return [[protocol.Resume(1, 2), *changes], [*listing, *changes, protocol.End(1, 410, "Expired", "old")]]


def _from_hub():
    held = protocol.HeldState(_SHAPE.type, _SHAPE.encoding, 2, fingerprint(_HELD))
    subscribe = partial(protocol.Subscribe, 1, str(SERVICES), "", False)
    return [
        [protocol.Hello(10), subscribe(held), protocol.Credit(99), protocol.Cancel(1)],
        [protocol.Hello(10), protocol.Narrow(deltas.pack(b"a\nns/b")), subscribe(held), protocol.Flush(1, 9)],
        [protocol.Hello(1), subscribe(None, 0, True, True), protocol.Digests(1, deltas.digest(_HELD[0].raw))],
    ]


def _messages(kinds, data):
    """Those of a list in JSON, whose fields are far easier to vary than MessagePack's."""
    return msgspec.json.decode(data, type=list[kinds])


def frames(kinds, data):
    def read(pieces):
        decoder = protocol.Decoder(kinds, 4096)
        return [message for piece in pieces for message, _ in decoder.feed(piece)]

    messages = wire(read, [data])
    assert messages == wire(read, chunks(data))
    assert not messages or read([_stream(messages)]) == messages


def delta(data):
    base = _HELD[0].raw
    assert deltas.rebuild(deltas.pack(data, base), base, deltas.digest(data)) == data
    assert wire(deltas.rebuild, data, base, deltas.digest(_NEW[0].raw)) in (None, _NEW[0].raw)
    if parts := wire(lambda: list(deltas.split_part(data))):
        assert b"".join(deltas.parts(parts)) == data


class _Script:
    """Stands for the connection and its one subscription."""

    channel = 1

    def __init__(self, messages):
        self._messages = iter(messages)

    def subscribe(self, *_):
        return self

    async def offers(self, _):
        return True

    def send(self, _):
        pass

    async def next(self):
        if (message := next(self._messages, None)) is None:
            raise LinkError("the end")
        return message


def receiver(data):
    async def receive(messages):
        reader = Receiver(Reflector(SERVICES, mirror), SourcePosition(_SHAPE.type, "epoch", 2))
        await reader.open(_Script(messages))
        await reader.run()

    try:
        messages = _messages(FromGateway, data)
    except (ValueError, RecursionError):
        return
    mirror = Mirror()
    mirror.replace(_SHAPE, "epoch", 2, _HELD)
    with contextlib.suppress(*PEER_ERRORS):
        run(receive(messages))
    # No damage may leave the mirror with an object that the gateway never had.
    assert {each.raw for each in mirror.snapshot().entries()} <= {each.raw for each in _HELD + _NEW}
    assert mirror.version >= 2 or mirror.epoch != "epoch"


class _Hub(bytearray):
    """The writer of the gateway's connection. Only a bug in a subscription makes the gateway abort it."""

    aborted = False
    write = bytearray.extend

    @property
    def transport(self):
        return self

    def abort(self):
        self.aborted = True

    def is_closing(self):
        return False

    async def drain(self):
        pass


async def _allow(*_):
    pass


async def _serve(stream):
    upstream = Upstream(None, SERVICES, False, 10_000)
    upstream.mirror.replace(_SHAPE, "epoch", 2, _HELD)
    upstream.mirror.apply("ADDED", _NEW[0])
    upstream.reflector.set_live(True)
    upstream.packed = lambda part: asyncio.sleep(0, _pack(part))  # a thread would make runs differ
    upstreams = SimpleNamespace(reading=lambda *_: contextlib.nullcontext(upstream), sent={}, endings=Counter())
    reviews, held = SimpleNamespace(require=_allow, until_revoked=lambda *_: asyncio.sleep(60)), Counter()
    reader, hub = asyncio.StreamReader(), _Hub()

    async def talk():
        reader.feed_data(stream)
        for _ in range(30):
            await asyncio.sleep(0)
        reader.feed_eof()

    await asyncio.gather(Connection(reader, hub, Peer("node", (), math.inf), upstreams, reviews, held).run(), talk())
    assert not hub.aborted
    assert not held
    return [message for message, _ in protocol.Decoder(FromGateway).feed(bytes(hub))]


def gateway(data):
    try:
        messages = _messages(FromHub, data)
        stream = _stream(messages)
    except (ValueError, RecursionError, OverflowError):
        messages, stream = None, data
    with capture_logs():
        answers = run(_serve(stream))
    if messages is not None:
        assert {each.channel for each in answers} <= {getattr(each, "channel", None) for each in messages}


def _as_json(scripts):
    return [json.loads(msgspec.json.encode(each)) for each in scripts]


TARGETS = {
    "frames-from-gateway": Target(partial(frames, FromGateway), lambda: map(_stream, _from_gateway()), quick_runs=500),
    "frames-from-hub": Target(partial(frames, FromHub), lambda: map(_stream, _from_hub()), quick_runs=500),
    "delta": Target(
        delta, lambda: [deltas.pack(_NEW[0].raw, _HELD[0].raw), *deltas.parts([b"ab", b"", b"c"])], quick_runs=500
    ),
    "gateway-receiver": Target(receiver, lambda: _as_json(_from_gateway()), "A M D", quick_runs=600),
    "gateway-connection": Target(gateway, lambda: [*_as_json(_from_hub()), *map(_stream, _from_hub())], quick_runs=300),
}
