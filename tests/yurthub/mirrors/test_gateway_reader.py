"""Both ends of the stream in one process, with a mirror in place of the apiserver."""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from coordinator.gateway.connection import Connection
from coordinator.gateway.reviews import Peer
from coordinator.gateway.upstream import Delta, Upstream, Upstreams
from kubewire.api.resources import ENDPOINTS
from kubewire.client.dial import Channel, Endpoint, Traffic
from kubewire.mirror import Mirror, fingerprint
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.tasks import Signal, TaskOwner
from lab.processes import eventually
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.receiver import Receiver
from tests.support.mirrors import SHAPE, entry, filled
from yurthub.mirrors.gateway_reader import GatewayReader
from yurthub.upstream.meters import LinkMeters

OBJECTS = [entry(name, version, padding=300) for version, name in enumerate("abc", 1)]


class Ends:
    def __init__(self):
        self.tasks, self.meters, self.traffic, self.fell_back = TaskOwner(), LinkMeters(), Traffic(), asyncio.Event()
        self.upstream = Upstream(None, ENDPOINTS, True, 2**24)
        self.cloud = self.upstream.mirror
        self.cloud.replace(SHAPE, "one", 10, OBJECTS)
        self.upstream.reflector.set_live(True)
        self._upstreams = Upstreams(None, 0, 0)
        self._upstreams.running[ENDPOINTS, True] = self.upstream
        self.route = GatewayReader(self, ENDPOINTS, self, self.meters, Signal(), self.require)

    async def require(self, *_):
        pass

    require_present_history = require

    async def until_revoked(self, *_):
        await asyncio.Future()

    async def locate(self, mirror):
        return SourcePosition(SHAPE.type, mirror.epoch or "one", 0)

    def accept(self, reader, writer):
        cacher = Connection(reader, writer, Peer("node", (), 0), self._upstreams, self, Counter())
        self.tasks.spawn(cacher.run()).add_done_callback(lambda _: writer.close())

    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        made = GatewayConnection(Channel(reader, writer, Endpoint("127.0.0.1", self.port), self.traffic), 60, 60)
        self.tasks.spawn(made.run())
        return made

    def follow(self, mirror):
        async def direct():
            self.fell_back.set()
            await asyncio.Future()

        async def rounds():
            while True:
                await self.route.feed(self.reflector, direct)

        self.hub, self.reflector = mirror, Reflector(ENDPOINTS, mirror)
        self.reflector.json_only = True
        self.tasks.spawn(rounds())

    async def level(self):
        await eventually(lambda: self.reflector.live and self.hub.version == self.cloud.version, "the hub to be level")
        assert not self.fell_back.is_set()

    def change(self, name, kind="MODIFIED", **settings):
        self.cloud.apply(kind, entry(name, self.cloud.version + 1, **{"padding": 300} | settings))


@pytest.fixture
async def ends():
    made = Ends()
    server = await asyncio.start_server(made.accept, "127.0.0.1", 0)
    made.port = server.sockets[0].getsockname()[1]
    yield made
    server.close()
    await made.tasks.close()


def state(mirror):
    return [each.raw for each in mirror.snapshot().entries()]


def events(mirror, after):
    return [(each.type, each.entry.raw) for each in mirror.events_after(after)]


@pytest.mark.parametrize("seed", range(5))
async def test_any_history_arrives_exactly_however_far_behind_the_hub_starts(ends, seed):
    chance = random.Random(seed)

    def churn(count):
        for _ in range(count):
            name = chance.choice("abcdefghij")
            kind = chance.choice(["MODIFIED", "MODIFIED", "DELETED"]) if ends.cloud.get(f"ns/{name}") else "ADDED"
            ends.change(name, kind, labels={"noise": chance.randbytes(chance.randrange(200)).hex()})

    churn(chance.randrange(300))
    ends.follow(filled(10, OBJECTS))
    for _ in range(20):
        churn(chance.randrange(40))
        await asyncio.sleep(0)
    await ends.level()
    assert events(ends.hub, 10) == events(ends.cloud, 10)
    assert ends.meters.mismatches == 0
    assert ends.traffic.received > 2 * protocol.FIRST_CREDIT


async def test_a_mismatch_asks_for_the_whole_object_and_loses_no_event(ends):
    # As after an upgrade of the apiserver: the same versions, and other bytes.
    ends.follow(filled(10, [entry(each.name, each.version, {"an": "old default"}, 100) for each in OBJECTS]))
    await ends.level()
    for name in "abcabc":
        ends.change(name)
    await ends.level()
    assert events(ends.hub, 10) == events(ends.cloud, 10)
    assert ends.meters.mismatches == 1


async def test_a_gateway_whose_objects_never_verify_is_left_and_the_mirror_is_untouched(ends):
    ends.upstream.whole = lambda sent: Delta("", bytes(8), deltas.pack(sent.raw))
    ends.upstream.delta = lambda event: Delta("ns/a", bytes(8), deltas.pack(event.entry.raw))
    ends.follow(filled(10, OBJECTS))
    await ends.level()
    ends.change("a")
    await eventually(ends.fell_back.is_set, "the hub to go to the apiserver")
    assert (ends.hub.version, ends.reflector.live, ends.route.at_fault) == (10, False, True)


async def test_a_list_that_does_not_verify_is_not_taken(ends):
    ends.upstream.digest = lambda sent: deltas.digest(b"other" + sent.raw)
    ends.follow(Mirror())
    await eventually(ends.fell_back.is_set, "the hub to go to the apiserver")
    assert (ends.hub.shape, "do not add up" in ends.route.why_not) == (None, True)


async def test_a_comparison_sends_only_what_differs_and_drops_what_has_gone(ends):
    ends.follow(filled(5, [OBJECTS[0], entry("b", 1), OBJECTS[2], entry("gone", 4)]))
    ends.reflector.expired_by = ends
    await ends.level()
    assert (state(ends.hub), ends.hub.listed_at, ends.hub.epoch) == (state(ends.cloud), 10, "one")
    assert ends.meters.rebuilt.total() == len(OBJECTS[1].raw)


async def test_a_hub_from_before_the_gateways_history_tries_the_apiserver_first(ends):
    ends.follow(filled(5, OBJECTS))
    await eventually(ends.fell_back.is_set, "the hub to go to the apiserver")
    assert (ends.hub.version, ends.route.at_fault) == (5, False)


async def test_other_objects_at_the_same_version_begin_a_new_epoch(ends):
    ends.follow(filled(10, OBJECTS[:2]))
    await ends.level()
    assert (state(ends.hub), ends.hub.epochs_begun, ends.hub.epoch[:4]) == (state(ends.cloud), 2, "one/")


async def test_a_hub_that_is_ahead_by_a_bookmark_resumes_and_never_goes_back(ends):
    ends.follow(filled(12, OBJECTS))
    await eventually(lambda: ends.reflector.live, "the hub to be live")
    assert ends.hub.version == 12
    ends.cloud.advance(12)
    ends.change("a")
    await ends.level()
    assert events(ends.hub, 10) == events(ends.cloud, 10)


async def test_the_hub_is_live_only_while_the_gateway_is(ends):
    ends.follow(filled(10, OBJECTS))
    await ends.level()
    ends.upstream.reflector.set_live(False)
    await eventually(lambda: not ends.reflector.live, "the hub to be told")
    assert ends.route.in_use, "renewing a watch is no reason to leave"
    ends.upstream.reflector.set_live(True)
    await ends.level()


async def test_a_hub_that_gives_no_credit_is_sent_no_more_and_holds_back_no_other(ends):
    reader, writer = await asyncio.open_connection("127.0.0.1", ends.port)
    held = protocol.HeldState(SHAPE.type, SHAPE.encoding, 10, fingerprint(OBJECTS))
    asked = (protocol.Hello(60), protocol.Subscribe(1, str(ENDPOINTS), "", True, held))
    with contextlib.closing(writer):
        writer.write(protocol.PREFACE + b"".join(map(protocol.encode, asked)))
        ends.follow(filled(10, OBJECTS))
        for number in range(100):
            ends.change("a", labels={"noise": random.Random(number).randbytes(2000).hex()})
        await ends.level()
        await reader.readexactly(protocol.FIRST_CREDIT)
        writer.write(protocol.encode(asked[1]))  # a channel that is in use, for which the gateway hangs up
        assert await reader.read() == b""


async def answers(ends, *asked, last):
    """What the gateway sends until a message for which `last` holds, or until it hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", ends.port)
    decoder, found = protocol.Decoder(protocol.FromGateway), []
    with contextlib.closing(writer):
        writer.write(protocol.PREFACE + b"".join(map(protocol.encode, (protocol.Hello(60), *asked))))
        while not any(map(last, found)) and (data := await reader.read(1000)):
            found += [message for message, _ in decoder.feed(data)]
    return found


def subscribe(channel, cluster=""):
    return protocol.Subscribe(channel, str(ENDPOINTS), cluster, True, None)


async def test_a_large_subscribe_is_not_kept(ends):
    assert await answers(ends, subscribe(1, "x" * protocol.LARGEST_SUBSCRIBE), last=lambda _: True) == []


async def test_a_connection_reads_a_resource_once(ends):
    found = await answers(ends, subscribe(1), subscribe(2), last=lambda each: each.channel == 2)
    assert [getattr(each, "code", None) for each in found if each.channel == 2] == [409]


async def test_a_cancelled_subscription_can_be_replaced_at_once(ends):
    connection, reflector = await ends.connection(), Reflector(ENDPOINTS, Mirror())
    reflector.json_only = True
    for _ in range(3):
        with contextlib.closing(Receiver(reflector, SourcePosition(SHAPE.type, "one", 0))) as receiver:
            await receiver.open(connection)
    assert connection.failure is None
