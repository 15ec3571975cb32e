"""A client that applies a filtered watch ends with the filtered list, whatever changes and wherever it is cut off."""

import asyncio
import json
import random

import msgspec
import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.resources import CONFIG_MAPS, PODS, PROTOBUF_TYPES, ResourceType
from kubewire.codec import protobuf
from kubewire.codec.encoding import encode_event, encode_list, encode_object
from kubewire.codec.objects import Shape, item_bytes, parse_object
from kubewire.runtime.sliced_jobs import SlicedJob
from kubewire.runtime.tasks import TaskOwner
from kubewire.watchcache.cache_watcher import CacheWatcher
from kubewire.watchcache.cacher import Cacher
from tests.support.filters import KEYS, comparable, expected, random_inputs, random_object
from tests.support.mirrors import query
from yurthub.config.values import FILTER_NAMES
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.store import CacheStore
from yurthub.filters.chain import FilterChain, ResultCache
from yurthub.filters.interface import FilterInputs
from yurthub.filters.list_history import ListHistory
from yurthub.filters.registry import FILTERS
from yurthub.filters.response_filter import ResponseFilter
from yurthub.filters.views import FilteredViews
from yurthub.request.replies import one_chunk

TYPES = PROTOBUF_TYPES | {
    PODS: ResourceType(PODS, "Pod", True),
    CONFIG_MAPS: ResourceType(CONFIG_MAPS, "ConfigMap", True),
}
CASES = [
    pytest.param(
        each,
        Shape(TYPES[resource], encoding, f"{TYPES[resource].kind}List"),
        id=f"{each.name}-{resource.name}-{encoding.name}",
    )
    for each in FILTERS
    for resource in each.resources
    for encoding in (Encoding if resource in PROTOBUF_TYPES else [Encoding.JSON])
]


class ByHand(SlicedJob):
    """It goes on only when the test says so."""

    async def _finish(self):
        pass


@pytest.fixture(autouse=True)
def smallest_pieces(monkeypatch):
    monkeypatch.setattr("kubewire.runtime.sliced_jobs._SLICE_SECONDS", 0)
    monkeypatch.setattr("kubewire.watchcache.cache_watcher._CORRECTIONS_AT_ONCE", 1)
    monkeypatch.setattr("yurthub.filters.views.SlicedJob", ByHand)


def key_of(body):
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"


class World:
    """The cloud's objects, the filter's inputs, and a hub's mirror and views of them."""

    def __init__(self, step, shape, seed, folder):
        self.step, self.shape, self.rng = step, shape, random.Random(seed)
        self.objects, self.version, self.store = {}, 10, CacheStore(folder, Keyring(None, folder))
        (self.inputs, self.services), self.enabled = random_inputs(self.rng), self.rng.random() < 0.7
        self.start()

    def entry(self, body):
        as_json = self.shape.encoding is Encoding.JSON
        return parse_object(
            self.shape, json.dumps(body).encode() if as_json else protobuf.serialize(self.shape.type.kind, body)
        )

    def start(self):
        self.cacher, self.views, self.results = Cacher(), FilteredViews(ListHistory(self.store)), ResultCache()
        self.cacher.is_live = lambda: True
        self.relist()
        self.update_view()
        self.settle()

    def relist(self):
        self.cacher.mirror.replace(self.shape, "one", self.version, map(self.entry, self.objects.values()))

    def work(self):
        """One step of filtering anew. Whether more are left."""
        return any([each.job._slice() for each in self.views._of[self.cacher].values()])  # noqa: C419

    def settle(self):
        while self.work():
            pass

    def chain(self):
        return FilterChain(
            self.shape.type.resource, (self.step,) if self.enabled else (), self.inputs, self.services, self.results
        )

    def update_view(self):
        self.views.update_view(self.cacher, "filtered", self.chain(), proven=True)

    def write(self):
        key, self.version = self.rng.choice(KEYS), self.version + 2  # the odd versions are other resources'
        earlier = self.objects.pop(key, None)
        deleted = earlier and self.rng.random() < 0.25
        body = earlier if deleted else random_object(self.rng, self.shape.type.resource, key)
        body["metadata"]["resourceVersion"] = str(self.version)
        self.objects |= {} if deleted else {key: body}
        event = ("DELETED" if deleted else "MODIFIED" if earlier else "ADDED", self.entry(body))
        self.cacher.mirror.apply(*event)
        return event

    def change_inputs(self):
        inputs, services = random_inputs(self.rng)
        if self.rng.random() < 0.3:  # only Services with no topology come and go
            services = self.inputs.topologies | {key: "" for key in services if key not in self.inputs.topologies}
            inputs = self.inputs
        elif self.rng.random() < 0.3:  # only the pool's nodes do
            inputs, services = msgspec.structs.replace(self.inputs, pool_nodes=inputs.pool_nodes), self.services
        self.inputs, self.services, self.enabled = inputs, services, self.rng.random() < 0.85

    def truth(self, filtered):
        shown = (
            expected(self.step.name, each, self.inputs, self.services) if filtered and self.enabled else each
            for each in self.objects.values()
        )
        return {key_of(each): comparable(each) for each in shown if each}


class Informer:
    def __init__(self, world, component):
        self.world, self.component, self.tasks = world, component, TaskOwner()
        self.batches = self.waiting = None
        self.unread = []
        self.list()

    def view(self):
        return self.world.views.chooser(self.world.cacher, self.component)

    def list(self):
        world = self.world
        world.settle()
        shown = self.view()().show_all(list(world.cacher.mirror.snapshot().entries()))
        self.held = {each.key: comparable(json.loads(item_bytes(world.shape, each, Encoding.JSON))) for each in shown}
        assert self.held == world.truth(self.component == "filtered")
        self.version = world.version + world.rng.randrange(2)  # a list in the cloud is ahead of the mirror

    # It is its watch's outlet too, and one that is sometimes full.
    has_room = property(lambda self: len(self.unread) < 3)
    framed = staticmethod(bytes)

    def write(self, data):
        self.unread += data.splitlines()

    async def disconnect(self):
        await self.tasks.close()
        self.batches, self.waiting, self.unread = None, None, []

    async def read_one(self):
        """False if there is nothing to read."""
        if self.batches is None:
            asked = query(f"watch=1&resourceVersion={self.version}", path=self.world.shape.type.resource.path)
            self.batches = CacheWatcher(
                self.world.cacher, self.world.shape, asked, Encoding.JSON, self.view(), self
            ).batches()
        if not self.unread:
            self.waiting = self.waiting or self.tasks.spawn(anext(self.batches))
            for _ in range(8):
                await asyncio.sleep(0)
            if self.waiting.done():
                self.write(self.waiting.result())
                self.waiting = None
            if not self.unread:
                return False
        event = json.loads(self.unread.pop(0))
        if event["type"] == "ERROR":
            await self.disconnect()
            self.list()
            return True
        version = int(event["object"]["metadata"]["resourceVersion"])
        assert version >= self.version + (self.component != "filtered")
        self.version = version
        apply(self.held, event)
        return True


def apply(held, event):
    held.pop(key := key_of(event["object"]), None)
    held |= {} if event["type"] == "DELETED" else {key: comparable(event["object"])}


@pytest.mark.parametrize(("step", "shape"), CASES)
async def test_from_a_mirror_across_new_inputs_unfinished_filtering_reconnects_and_restarts(tmp_path, step, shape):
    altered = 0
    for seed in range(40):
        world = World(step, shape, seed, tmp_path)
        clients = [Informer(world, name) for name in ("filtered", "filtered", "other")]
        for turn in range(1, 61):
            dice, client = world.rng.random(), world.rng.choice(clients)
            if dice < 0.3:
                world.write()
            elif dice < 0.45:
                world.change_inputs()
                world.update_view()
            elif dice < 0.55:
                await client.disconnect()
            elif dice < 0.58:
                for each in clients:
                    await each.disconnect()
                world.change_inputs()
                world.start()
            elif dice < 0.6:
                world.relist()
                world.update_view()
            elif dice < 0.75:
                world.work()
            else:
                await client.read_one()
            if turn % 20 == 0:
                world.settle()
                for each in clients:
                    while await each.read_one():
                        pass
                    assert each.held == world.truth(each.component == "filtered"), f"seed {seed}, turn {turn}"
                altered += clients[0].held != clients[2].held
        for each in clients:
            await each.disconnect()
    assert altered, "the filter changed nothing: give `random_object` in tests/support/filters.py an object for it"


@pytest.mark.parametrize(("step", "shape"), [each for each in CASES if each.values[1].encoding is Encoding.JSON])
async def test_from_the_cloud_a_sieved_list_and_its_sieved_events_give_the_sieved_state(tmp_path, step, shape):
    def response_filter(text):
        asked = query(text, path=shape.type.resource.path)
        return ResponseFilter(asked.request, world.chain(), lambda _: None, lambda _: None)

    for seed in range(20):
        world = World(step, shape, seed, tmp_path)
        for _ in range(4):
            world.write()
        items = [world.entry(each).raw for each in world.objects.values()]
        listed = b"".join(encode_list(shape, {"resourceVersion": "1"}, items, Encoding.JSON))
        held = {
            key_of(each): comparable(each)
            for each in json.loads(await response_filter("").whole(one_chunk(listed), Encoding.JSON))["items"]
        }
        for _ in range(15):
            assert held == world.truth(True), f"seed {seed}"
            event_type, entry = world.write()
            frame = b"".join(encode_event(event_type, encode_object(shape, entry, Encoding.JSON), Encoding.JSON))
            async for passed in response_filter("watch=1").events(one_chunk(frame), Encoding.JSON):
                apply(held, json.loads(passed))


@pytest.mark.parametrize(("step", "shape"), CASES)
async def test_a_result_is_made_once_and_the_mirrors_bytes_stay_as_they_were(tmp_path, step, shape):
    shared = 0
    for seed in range(200):
        world = World(step, shape, seed, tmp_path)
        world.views.update_view(world.cacher, "second", world.chain(), proven=True)
        world.settle()
        _, entry = world.write()
        raw = entry.raw
        first, second, other = (
            world.views.chooser(world.cacher, name)().show(entry) for name in ("filtered", "second", "other")
        )
        assert (first is second, other is entry, entry.raw is raw) == (True, True, True)
        shared += first is not entry
    assert shared, "the filter changed nothing: give `random_object` in tests/support/filters.py an object for it"


async def test_a_change_of_inputs_filters_only_what_it_can_affect_and_a_list_nothing(tmp_path, monkeypatch):
    step, shape = CASES[0].values
    world, edited = World(step, shape, 0, tmp_path), []
    for name, node in (("one", "node-b"), ("two", "node-c"), ("plain", "node-b")):
        metadata = {"namespace": "n", "name": name, "uid": "u", "labels": {"kubernetes.io/service-name": name}}
        endpoints = [{"addresses": ["10.0.0.1"], "nodeName": node}]
        world.objects[name] = {"metadata": metadata | {"resourceVersion": "1"}, "endpoints": endpoints}
        world.objects[name]["addressType"] = "IPv4"
    edit = step.edit
    monkeypatch.setattr(step, "edit", lambda kind, entry, it: edited.append(entry.name) or edit(kind, entry, it))

    def after(nodes, **services):
        edited.clear()
        world.services = {"n/one": "pool", "n/two": "pool", "n/plain": ""} | {f"n/{k}": v for k, v in services.items()}
        world.inputs = FilterInputs("a", "p", frozenset(nodes), {key: it for key, it in world.services.items() if it})
        world.update_view()
        Informer(world, "filtered")
        return sorted(edited)

    world.enabled = True
    world.relist()
    after([])
    assert after([]) == []
    assert after(["node-b"]) == ["one"]
    assert after(["node-b"], other="") == []
    assert after(["node-b"], plain="node") == ["plain"]


def test_the_flags_know_every_filter():
    assert tuple(each.name for each in FILTERS) == FILTER_NAMES
