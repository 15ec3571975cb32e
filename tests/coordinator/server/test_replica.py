"""What a coordinator does with a stored copy that it cannot read."""

import msgspec
import pytest

from coordinator.server import layout
from coordinator.server.replica import Replica
from coordinator.server.store import Put
from coordinator.server.store.embedded import EmbeddedStore
from kubewire.runtime.tasks import first_of
from poolapi.protocol import SNAPSHOT, ResourceHead, encode_record
from tests.support.mirrors import SHAPE, entry

RESOURCE = str(SHAPE.type.resource)


def copy_of(generation, record):
    head = msgspec.json.encode(ResourceHead(generation, SHAPE, "one", 10, 10, 1))
    return [Put(layout.record_key(RESOURCE, generation, entry("x", 4)), record), Put(layout.head_key(RESOURCE), head)]


@pytest.fixture(params=[copy_of("bad", b"S{"), [Put(layout.head_key(RESOURCE), b"{")]], ids=["record", "head"])
async def damaged(request, tmp_path):
    store = await EmbeddedStore.open(tmp_path)
    await store.transact([], request.param)
    yield store
    await store.close()


async def test_a_copy_that_cannot_be_read_is_dropped(damaged):
    await Replica(damaged, "pool").load()
    assert (await damaged.range(layout.RESOURCES)).records == []


async def test_a_copy_that_was_written_again_meanwhile_is_kept_and_served(damaged):
    read = damaged.range

    async def read_just_before_the_leader_writes(prefix):
        damaged.range, found = read, await read(prefix)
        await damaged.transact([], copy_of("good", encode_record(SNAPSHOT, entry("x", 4).raw)))
        return found

    damaged.range = read_just_before_the_leader_writes
    await (replica := Replica(damaged, "pool")).load()
    assert await damaged.get(layout.head_key(RESOURCE))
    await first_of(replica.follow(), replica.advanced.until(lambda: replica.copies))
    assert replica.copies[RESOURCE].cacher.mirror.snapshot().keys == ["ns/x"]
