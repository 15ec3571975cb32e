"""Batches and narrowing, with both ends of the stream in one process and on virtual time."""

import asyncio
import contextlib
import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from coordinator.gateway.connection import Connection
from coordinator.gateway.reviews import Peer
from coordinator.gateway.upstream import Upstream
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import ENDPOINT_SLICES, ENDPOINTS, PROTOBUF_TYPES
from kubewire.client.dial import Channel, Endpoint, Traffic
from kubewire.codec import protobuf
from kubewire.codec.decoding import decode_item
from kubewire.codec.objects import Shape, parse_object
from kubewire.errors import ApiError, LinkError
from kubewire.mirror import Mirror
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.tasks import TaskOwner, do_nothing
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.receiver import Receiver
from poolapi.topology import MOST_NAMES, MOST_TEXT, Narrowing
from tests.support.mirrors import NODE_SHAPE, node
from tests.support.virtual_time import run_on_virtual_time

HERE = Narrowing(frozenset("ab"), frozenset(["ns/near", "ns/local"]))


class Cloud:
    """A gateway whose mirror the test writes to."""

    def __init__(self, shape, entries=(), history=2**24):
        self.shape, self.tasks = shape, TaskOwner()
        self.upstream = Upstream(None, shape.type.resource, False, history)
        self.mirror = self.upstream.mirror
        self.mirror.replace(shape, "one", 10, entries)
        self.upstream.reflector.set_live(True)

    def accept(self, reader, writer):
        upstreams = SimpleNamespace(
            reading=lambda *_: contextlib.nullcontext(self.upstream), sent={}, endings=Counter()
        )
        reviews = SimpleNamespace(require=do_nothing, until_revoked=lambda *_: asyncio.sleep(10**6))
        serving = Connection(reader, writer, Peer("node", (), 0), upstreams, reviews, Counter())
        self.tasks.spawn(serving.run()).add_done_callback(lambda _: writer.close())

    async def connect(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        made = GatewayConnection(Channel(reader, writer, Endpoint("127.0.0.1", self.port), Traffic()), 3600, 60)
        self.tasks.spawn(made.run())
        return made

    async def subscribe(self, mirror, narrowing=None, **settings):
        kind = replace(self.shape.type, narrowing=narrowing.id if narrowing else "")
        reflector, sizes = Reflector(kind.resource, mirror), []
        reflector.json_only = self.shape.encoding is Encoding.JSON
        receiver = Receiver(reflector, SourcePosition(kind, "one", 0), narrowing=narrowing)
        await receiver.open(await self.connect(), sizes.append, **settings)
        running = self.tasks.spawn(receiver.run())
        await asyncio.sleep(0.1)
        assert reflector.live
        sizes.clear()
        return SimpleNamespace(flush=receiver.flush, sizes=sizes, leave=lambda: (running.cancel(), receiver.close()))

    async def __aenter__(self):
        self.server = await asyncio.start_server(self.accept, "127.0.0.1", 0)
        self.port = self.server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self.server.close()
        await self.tasks.close()


def on_virtual_time(test):
    def run(case):
        run_on_virtual_time(test(case))

    return run


def events(mirror):
    return [(each.type, each.entry.raw) for each in mirror.events_after(10)]


@pytest.mark.parametrize("case", ["the delay", "a real change", "a new Node", "a read"])
@on_virtual_time
async def test_reports_wait_for_one_message_until(case):
    async with Cloud(NODE_SHAPE, [node(name, 1) for name in "abc"]) as cloud:
        stream = await cloud.subscribe(hub := Mirror())
        for version, name in enumerate("abca", 11):
            cloud.mirror.apply("MODIFIED", node(name, version))
            await asyncio.sleep(1)
        assert (hub.version, stream.sizes) == (10, [])
        match case:
            case "the delay":
                await asyncio.sleep(protocol.REPORT_DELAY - 4)
            case "a real change":
                cloud.mirror.apply("MODIFIED", node("b", 15, "10.0.0.2"))
            case "a new Node":
                cloud.mirror.apply("ADDED", node("d", 15))
            case "a read":
                stream.flush(14)
        await asyncio.sleep(0.01)
        assert events(hub) == events(cloud.mirror)
        assert len(stream.sizes) == 1 + (case == "a new Node")


@pytest.mark.parametrize("case", range(6))
@on_virtual_time
async def test_any_history_of_nodes_arrives_exactly(case):
    chance, first = random.Random(case), [node(name, 1) for name in "abc"]
    async with Cloud(NODE_SHAPE, first) as cloud:
        (hub := Mirror()).replace(NODE_SHAPE, "one", 10, first)
        stream = await cloud.subscribe(hub)
        for version in range(11, 400):
            name, dice = chance.choice("abcdef"), chance.random()
            kind = "ADDED" if not cloud.mirror.get(name) else "DELETED" if dice < 0.03 else "MODIFIED"
            cloud.mirror.apply(kind, node(name, version, f"10.0.0.{int(dice < 0.06)}"))
            if chance.random() < 0.03:
                stream.leave()
                stream = await cloud.subscribe(hub, wary=chance.random() < 0.3)
            if chance.random() < 0.05:  # as when the apiserver's watch brings an event while the hub subscribes
                for event in cloud.mirror.events_after(hub.version)[:1]:
                    hub.apply(event.type, event.entry)
            await asyncio.sleep(chance.choice([0, 0, 0.6, 2]))
        await asyncio.sleep(protocol.REPORT_DELAY + 1)
        assert events(hub) == events(cloud.mirror)


@pytest.mark.parametrize("case", [4000])
@on_virtual_time
async def test_reports_do_not_wait_until_they_have_left_a_short_history(case):
    async with Cloud(NODE_SHAPE, [node("a", 1)], history=case) as cloud:
        await cloud.subscribe(hub := Mirror())
        for version in range(11, 60):
            cloud.mirror.apply("MODIFIED", node("a", version))
            await asyncio.sleep(0.01)
        await asyncio.sleep(protocol.REPORT_DELAY)
        assert len(events(hub)) == 49


SHAPES = [
    Shape(PROTOBUF_TYPES[resource], encoding, f"{PROTOBUF_TYPES[resource].kind}List")
    for resource in (ENDPOINT_SLICES, ENDPOINTS)
    for encoding in Encoding
]


def endpoints(shape, name, version, placed, service="", port=80):
    """`placed` has each endpoint's node and a number for its address."""
    metadata = {"namespace": "ns", "name": name, "resourceVersion": str(version), "generation": version}
    metadata["labels"] = {"kubernetes.io/service-name": service or name}
    metadata["annotations"] = {"endpoints.kubernetes.io/last-change-trigger-time": str(version)}
    if shape.type.resource == ENDPOINT_SLICES:
        listed = [{"addresses": [f"10.0.0.{number}"], "nodeName": on} for on, number in placed.items()]
        body = {"endpoints": listed, "ports": [{"port": port}], "addressType": "IPv4"}
    else:
        listed = [{"ip": f"10.0.0.{number}", "nodeName": on} for on, number in placed.items()]
        body = {"subsets": [{"addresses": listed, "ports": [{"port": port}]}] if listed else []}
    body["metadata"] = metadata
    is_json = shape.encoding is Encoding.JSON
    return parse_object(shape, json.dumps(body).encode() if is_json else protobuf.serialize(shape.type.kind, body))


def seen(shape, entry, narrowing):
    """What the filter would show of the object."""
    if not narrowing.applies_to(shape.type.resource, entry):
        return entry.raw
    body = decode_item(entry.raw, shape.encoding, shape.type.kind, dict)
    listed = [(each, body["ports"]) for each in body.get("endpoints") or ()]
    listed += [(each, subset["ports"]) for subset in body.get("subsets") or () for each in subset["addresses"]]
    return (
        entry.labels,
        body.get("ports"),
        sorted(str(each) for each in listed if each[0]["nodeName"] in narrowing.nodes),
    )


def state(mirror, narrowing):
    return {each.key: seen(mirror.shape, each, narrowing) for each in mirror.snapshot().entries()}


@pytest.mark.parametrize("case", SHAPES, ids=lambda each: f"{each.type.kind}-{each.encoding.name}")
@on_virtual_time
async def test_a_site_is_sent_exactly_the_changes_that_its_filter_would_show(case):
    chance, held = random.Random(str(case)), {}
    sites = [HERE, Narrowing(frozenset("cd"), HERE.services), Narrowing(frozenset("a"), frozenset(["ns/plain"]))]
    async with Cloud(case) as cloud:
        hubs = [Mirror() for _ in sites]
        streams = [await cloud.subscribe(*each) for each in zip(hubs, sites, strict=True)]
        for version in range(11, 300):
            name, dice = chance.choice(["near", "local", "plain", "other"]), chance.random()
            kind = "ADDED" if name not in held else "DELETED" if dice < 0.05 else "MODIFIED"
            placed, service, port = held.pop(name, ({}, "", 80))
            placed = placed | {chance.choice("abcdefgh"): chance.randrange(3)}
            placed = {on: placed[on] for on in chance.sample(sorted(placed), len(placed)) if chance.random() < 0.95}
            service, port = chance.choice(["near", "plain"]) if dice > 0.95 else service, port + (0.05 < dice < 0.1)
            held |= {} if kind == "DELETED" else {name: (placed, service, port)}
            before = [(state(hub, site), len(events(hub))) for hub, site in zip(hubs, sites, strict=True)]
            cloud.mirror.apply(kind, endpoints(case, name, version, placed, service, port))
            if rejoins := chance.random() < 0.1:
                streams[0].leave()
                streams[0] = await cloud.subscribe(hubs[0], HERE, wary=chance.random() < 0.3)
            await asyncio.sleep(chance.choice([0.1, 20]))
            for hub, site, (earlier, count) in zip(hubs, sites, before, strict=True):
                assert state(hub, site) == state(cloud.mirror, site)
                assert len(events(hub)) - count == (earlier != state(hub, site)), (version, rejoins)
        assert [hub.swaps for hub in hubs] == [1, 1, 1], "each could resume"

        wider = Narrowing(frozenset("abc"), frozenset(["ns/near"]))
        streams[0].leave()
        await cloud.subscribe(hubs[0], wider)
        assert (state(hubs[0], wider), hubs[0].epochs_begun) == (state(cloud.mirror, wider), 1)


@pytest.mark.parametrize("case", [1, 1000])
@on_virtual_time
async def test_changes_elsewhere_cost_a_bookmark_a_minute_however_many_they_are(case):
    shape = SHAPES[1]
    async with Cloud(shape, [endpoints(shape, "near", 1, {"a": 1, "x": 0})], history=20_000) as cloud:
        stream = await cloud.subscribe(hub := Mirror(), HERE)
        for number in range(1, case + 1):
            cloud.mirror.apply("MODIFIED", endpoints(shape, "near", 10 + number, {"a": 1, "x": number}))
            await asyncio.sleep(50 / case)
        assert (hub.version, stream.sizes) == (10, [])
        await asyncio.sleep(protocol.NARROWED_BOOKMARK_SECONDS - 50)
        assert (hub.version, len(stream.sizes), events(hub)) == (10 + case, 1, [])
        assert b"10.0.0.0" not in hub.get("ns/near").raw

        stream.flush(11 + case)  # a read can learn of a write before the gateway does
        await asyncio.sleep(1)
        cloud.mirror.apply("MODIFIED", endpoints(shape, "near", 11 + case, {"a": 1}))
        await asyncio.sleep(0.01)
        assert hub.version == 11 + case


@pytest.mark.parametrize("case", ["too large", "too many names", "another id", "another resource"])
@on_virtual_time
async def test_a_bad_narrowing_is_refused(case):
    async with Cloud(NODE_SHAPE if case == "another resource" else SHAPES[0]) as cloud:
        connection = await cloud.connect()
        texts = {"too large": random.Random(1).randbytes(MOST_TEXT + 1), "too many names": b"a " * (MOST_NAMES + 1)}
        connection.send(protocol.Narrow(deltas.pack(texts.get(case, HERE.text()))))
        named, resource = "0" if case == "another id" else HERE.id, str(cloud.shape.type.resource)
        asked = connection.subscribe(lambda it: protocol.Subscribe(it, resource, "", True, None, narrowing=named), id)
        with pytest.raises(LinkError if case == "too large" else ApiError):
            await asked.next()


def test_a_narrowing_leaves_out_the_services_for_which_it_has_no_room():
    for name in ("short", "long" * 30):
        made = Narrowing.within_limits(frozenset("ab"), [f"ns/{name}-{each}" for each in range(2 * MOST_NAMES)])
        assert (Narrowing.parse(made.text()), len(made.services) > 3000) == (made, True)
