"""A heartbeat of the node's own Node is served at once, but is no reason to write to the disk. Any other change is."""

import json

import pytest

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.codec import protobuf
from kubewire.codec.forms import Form, Layout
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore, StoredObject

LAYOUT = Layout("v1", "Node", "NodeList")


def field(number, value):
    return protobuf.field_header(number, len(value)) + value


class Cache:
    def __init__(self, folder, encoding, name="a"):
        self.store, self.form, self.name = CacheStore(folder, Keyring(None, folder)), Form(encoding), name
        self.objects = ObjectStore(self.store, "a")
        self.key = Key(Kind.LIST, NODE, "/v1/nodes", "", "", (f"field metadata.name={name}",), str(self.form))
        info = parse_request("GET", f"/api/v1/nodes/{name}")
        self.read = CacheRequest(NODE, info, parse_options(info), self.form.encoding.value)

    def node(self, version, ready="True", label="x", cidr="10.0.0.0/24", image="one"):
        """Its heartbeat time follows its version."""
        metadata = {"name": self.name, "resourceVersion": str(version), "labels": {"a": label}}
        if self.form.encoding is Encoding.JSON:
            status = {"conditions": [{"status": ready, "lastHeartbeatTime": str(version)}], "images": [image]}
            body = json.dumps({"metadata": metadata, "spec": {"podCIDR": cidr}, "status": status}).encode()
        else:
            condition = field(2, ready.encode()) + field(3, bytes([8, version]))
            status = field(4, condition) + field(8, field(1, image.encode()))
            body = protobuf.serialize("AnyObject", {"metadata": metadata})
            body += field(2, field(1, cidr.encode())) + field(3, status)
        return StoredObject(version, "uid", body)

    async def lists(self, item):
        self.objects.take_list(self.key, LAYOUT, item.version, {self.name: item})
        assert await self.store.save()

    def writes(self, item):
        self.objects.take_object(self.read, self.form, LAYOUT, item, written=True)

    def sees(self, item):
        self.objects.take_event(self.store.collections[self.key], item.version, {self.name: item})

    async def answer(self):
        return (await self.store.read(self.objects.find(self.read).collection))[self.name]


@pytest.fixture(params=Encoding)
async def cache(request, tmp_path):
    made = Cache(tmp_path, request.param)
    await made.lists(made.node(10))
    yield made
    await made.store.close()


async def test_heartbeats_are_answered_with_but_wait_for_the_next_whole_save(cache, tmp_path):
    for version, steps in ((11, (cache.writes, cache.sees)), (12, (cache.sees, cache.writes))):
        for step in steps:
            step(cache.node(version))
            assert (cache.store.due, await cache.answer()) == (0, cache.node(version).body)
    await cache.store.close()
    restarted = Cache(tmp_path, cache.form.encoding)
    await restarted.store.open()
    assert await restarted.answer() == cache.node(12).body
    await restarted.store.close()


@pytest.mark.parametrize("change", [{"ready": "False"}, {"label": "y"}, {"cidr": "10.0.1.0/24"}, {"image": "two"}])
@pytest.mark.parametrize("step", [Cache.writes, Cache.sees])
async def test_any_other_change_is_due_and_so_is_its_undoing(cache, change, step):
    for node in (cache.node(11, **change), cache.node(12)):
        step(cache, node)
        assert cache.store.due
        await cache.store.save()


async def test_a_write_that_undoes_what_the_watch_brought_is_due(cache):
    cache.writes(cache.node(11))
    cache.sees(cache.node(12, label="y"))
    await cache.store.save()
    cache.writes(cache.node(13))
    assert cache.store.due


@pytest.mark.parametrize("event", ["heartbeat", "bookmark"])
async def test_an_event_is_due_if_the_saved_list_would_not_answer_without_it(tmp_path, event):
    cache = Cache(tmp_path, Encoding.JSON)
    await cache.lists(cache.node(10))
    cache.objects.outdate(cache.read, 11, None, None)  # a write whose reply is in another form
    await cache.store.save()
    assert not cache.objects.find(cache.read)
    change = {"a": cache.node(11)} if event == "heartbeat" else {}
    cache.objects.take_event(cache.store.collections[cache.key], 11, change)
    await cache.store.save()
    cache.sees(cache.node(12))
    assert not cache.store.due
    await cache.store.disk.close()  # the power fails
    restarted = Cache(tmp_path, Encoding.JSON)
    await restarted.store.open()
    assert restarted.objects.find(restarted.read)
    await restarted.store.close()
