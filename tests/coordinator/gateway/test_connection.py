"""What the gateway's end of a connection writes and when, on virtual time."""

import asyncio
import contextlib
import math
from collections import Counter
from types import SimpleNamespace

from coordinator.gateway.connection import Connection
from coordinator.gateway.reviews import Peer
from coordinator.gateway.upstream import Upstream
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import SERVICES
from kubewire.runtime.tasks import TaskOwner, do_nothing
from poolapi.deltastream import protocol
from poolapi.deltastream.protocol import Beat, Bookmark, Fetch, HeldState, Hello, Live, Subscribe
from tests.support.mirrors import SHAPE
from tests.support.virtual_time import run_on_virtual_time


def connect(tasks, upstream=None, fetches=None):
    """Returns a function that sends as the hub, the messages of each write, and the connection's task."""
    reader, decoder, writes = asyncio.StreamReader(), protocol.Decoder(protocol.FromGateway), []
    writer = SimpleNamespace(is_closing=lambda: False, drain=do_nothing)
    writer.write = lambda data: writes.append([each for each, _ in decoder.feed(data)])
    upstreams = SimpleNamespace(reading=lambda *_: contextlib.nullcontext(upstream), sent={})
    reviews = SimpleNamespace(require=do_nothing, until_revoked=lambda *_: asyncio.sleep(3600))
    connection = Connection(reader, writer, Peer("a", (), math.inf), upstreams, reviews, Counter(), fetches)
    reader.feed_data(protocol.PREFACE + protocol.encode(Hello(10)))
    return lambda message: reader.feed_data(protocol.encode(message)), writes, tasks.spawn(connection.run())


def test_a_bookmark_takes_no_packet_of_its_own():
    async def run():
        upstream, tasks = Upstream(None, SERVICES, False, 10_000), TaskOwner()
        upstream.mirror.replace(SHAPE, "epoch", 2, [])
        upstream.reflector.set_live(True)
        send, writes, _ = connect(tasks, upstream)
        held = HeldState(SHAPE.type, SHAPE.encoding, 2, upstream.mirror.fingerprint(2))
        send(Subscribe(1, str(SERVICES), "", False, held))
        await asyncio.sleep(6)
        writes.clear()
        for version in (3, 4):
            upstream.mirror.advance(version)
            await asyncio.sleep(1)
        await asyncio.sleep(13)
        upstream.mirror.advance(5)
        await asyncio.sleep(1)
        upstream.reflector.set_live(False)
        await asyncio.sleep(1)
        await tasks.close()
        return writes

    assert run_on_virtual_time(run()) == [[Bookmark(1, 4)], [Beat()], [Bookmark(1, 5), Live(1, False)]]


def test_too_many_unanswered_fetches_close_the_connection():
    async def run():
        tasks, still_open = TaskOwner(), []
        send, _, running = connect(tasks, fetches=SimpleNamespace(answer=lambda *_: asyncio.sleep(60)))
        for channel in range(1, protocol.MOST_FETCHES + 2):
            send(Fetch(channel, "/v1/nodes", "", "a", 5, Encoding.JSON, False, b""))
            await asyncio.sleep(0.1)
            still_open.append(not running.done())
        await tasks.close()
        return still_open

    assert run_on_virtual_time(run()) == [True] * protocol.MOST_FETCHES + [False]
