"""The store against a model, with crashes, a failing disk, and changes made while a write is under way."""

import asyncio
import random
import shutil
import sqlite3

import pytest

from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject

KEYS = [Key(Kind.LIST, NODE, f"/v1/{resource}", form="json") for resource in ("pods", "secrets", "configmaps")]


async def opened(folder):
    store = CacheStore(folder / "cache", Keyring(None, folder))
    await store.open()
    return store


async def contents(store):
    return {key: (each.version, await store.read(each)) for key, each in list(store.collections.items())}


class Model:
    def __init__(self, store, seed):
        self.store, self.random, self.version = store, random.Random(seed), 0
        self.now = {}
        self.since_saved = {key: [None] for key in KEYS}

    def change(self):
        self.version += 1
        key, version, dice = self.random.choice(KEYS), self.version, self.random.random()
        items = {name: StoredObject(version, "uid", b"%d" % version) for name in self.random.sample("abcde", 2)}
        if dice < 0.1:
            self.store.drop(key)
            self.now.pop(key, None)
        elif dice < 0.3 or key not in self.now:
            self.store.replace(key, b"", version, items)
            self.now[key] = (version, {name: item.body for name, item in items.items()})
        else:
            change = items | {self.random.choice("abcde"): None}
            bodies = self.now[key][1] | {name: item and item.body for name, item in change.items()}
            self.store.update(self.store.collections[key], version, change)
            self.now[key] = (version, {name: body for name, body in bodies.items() if body})
        self.since_saved[key].append(self.now.get(key))

    async def save_while_changing(self):
        places = {key: len(states) - 1 for key, states in self.since_saved.items()}
        async with asyncio.TaskGroup() as group:
            saving = group.create_task(self.store.save(everything=True))
            for _ in range(self.random.randrange(4)):
                await asyncio.sleep(0)
                self.change()
        if saving.result():
            self.since_saved = {key: states[places[key] :] for key, states in self.since_saved.items()}


@pytest.mark.parametrize("seed", range(12))
async def test_a_crash_leaves_each_collection_as_it_was_at_some_time_since_the_last_save(tmp_path, monkeypatch, seed):
    model, write = Model(await opened(tmp_path / "live"), seed), tables.write

    def unreliable(*arguments):
        if failing:
            raise sqlite3.OperationalError("database or disk is full")
        write(*arguments)

    monkeypatch.setattr(tables, "write", unreliable)
    for turn in range(25):
        failing = turn > 0 and model.random.random() < 0.25
        for _ in range(model.random.randrange(4)):
            model.change()
        await model.save_while_changing()
        assert bool(model.store.problem) == failing
        assert await contents(model.store) == model.now
        assert model.store.size == sum(map(tables.size_of, model.store.collections.values()))
        if turn % 5 == 4:
            after_crash = await opened(shutil.copytree(tmp_path / "live", tmp_path / f"crash-{turn}"))
            found = await contents(after_crash)
            assert all(found.get(key) in model.since_saved[key] for key in KEYS)
            await after_crash.disk.close()
    failing = False
    await model.store.close()
    again = await opened(tmp_path / "live")
    assert await contents(again) == model.now
    await again.close()


async def test_a_write_that_fails_halfway_through_a_replacement_keeps_the_old_list(tmp_path, monkeypatch):
    store, write_change = await opened(tmp_path), tables._write_change
    for key in KEYS:
        store.replace(key, b"", 1, {"old": StoredObject(1, "uid", b"old")})
    await store.save()
    before = await contents(store)

    def fail_at_the_last(sql, seal, change):
        write_change(sql, seal, change)
        if change.key == KEYS[-1]:
            raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr(tables, "_write_change", fail_at_the_last)
    for key in KEYS:
        store.drop(key)
        store.replace(key, b"", 2, {"new": StoredObject(2, "uid", b"new")})
    assert not await store.save()
    await store.disk.close()
    again = await opened(tmp_path)
    assert await contents(again) == before
    await again.close()


@pytest.mark.parametrize(
    ("written", "damaged"),
    [(b"layout", b"lay0ut"), (b"prices", b"pricer"), (b"the-uid", b"the-\xe3id"), (b"/v1/pods", b"/v1/\xe3ods")],
)
async def test_a_damaged_byte_outside_the_bodies_is_noticed_and_the_store_goes_on(tmp_path, written, damaged):
    store = await opened(tmp_path)
    store.replace(KEYS[0], b"layout", 1, {"prices": StoredObject(1, "the-uid", b"body")})
    await store.close()
    raw = store.disk.path.read_bytes()
    assert written in raw
    store.disk.path.write_bytes(raw.replace(written, damaged))
    store = await opened(tmp_path)
    assert await contents(store) == {}
    store.replace(KEYS[0], b"", 2, {"new": StoredObject(2, "uid", b"new")})
    await store.close()
    store = await opened(tmp_path)
    assert await contents(store) == {KEYS[0]: (2, {"new": b"new"})}
    await store.close()


def test_a_key_that_cannot_be_read_is_not_replaced(tmp_path):
    (tmp_path / "cache.key").mkdir()
    keyring = Keyring(None, tmp_path)
    assert (keyring.unsaved, "cache.key" in keyring.problem) == (b"", True)


async def test_kubelets_lease_reaches_the_disk_with_any_other_change_and_never_alone(tmp_path):
    store = await opened(tmp_path)
    lease = Key(Kind.OBJECT, NODE, "coordination.k8s.io/v1/leases", "kube-node-lease", "a", form="json")
    store.replace(lease, b"", 5, {"kube-node-lease/a": StoredObject(5, "uid", b"renewed")}, due=False)
    await store.save()
    assert store.bytes_written == 0
    store.replace(KEYS[0], b"", 6, {"a": StoredObject(6, "uid", b"pod")})
    await store.save()
    await store.disk.close()
    after_a_crash = await opened(tmp_path)
    assert (await contents(after_a_crash))[lease] == (5, {"kube-node-lease/a": b"renewed"})
    await after_a_crash.close()
