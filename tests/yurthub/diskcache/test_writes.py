import asyncio
import threading
from types import SimpleNamespace

from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject
from yurthub.diskcache.writes.handlers import WriteHandlers

NODES, PODS = Key(Kind.OBJECT, NODE, "/v1/nodes", "", "a"), Key(Kind.LIST, NODE, "/v1/pods")


async def test_a_write_saves_only_its_own_resource_and_does_not_hang_on_a_disk_that_does(tmp_path, monkeypatch):
    store = CacheStore(tmp_path, Keyring(None, tmp_path))
    await store.open()
    writes = WriteHandlers(SimpleNamespace(store=store), [])
    for key in (NODES, PODS):
        store.replace(key, b"", 1, {"a": StoredObject(1, "", b"{}")})
    await writes.save(NODE, NODES.resource)
    assert [store.is_due(key.__eq__) for key in (NODES, PODS)] == [False, True]

    monkeypatch.setattr("yurthub.diskcache.writes.handlers._DISK_SECONDS", 0.01)
    disk_answers = threading.Event()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(store.disk.run(lambda _: disk_answers.wait()))
        await writes.save(NODE, PODS.resource)
        monkeypatch.setattr("yurthub.diskcache.writes.handlers._DISK_SECONDS", None)
        await writes.save(NODE, PODS.resource)  # it has not answered since, so it is not waited for at all
        assert store.due == 1
        disk_answers.set()
    await writes.close()
    assert store.due == 0
    await store.close()
