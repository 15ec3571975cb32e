"""What the embedded store does besides keeping the contract."""

import sqlite3

import pytest

from coordinator.server.store import CompactedError, Delete, HasRevision, Put, StoreError
from coordinator.server.store.embedded import EmbeddedStore
from kubewire.errors import ConfigError


@pytest.fixture
async def store(tmp_path, no_leaked_tasks):
    opened = await EmbeddedStore.open(tmp_path / "data")
    yield opened
    await opened.close()


async def content(store):
    return {record.key: record.value for record in (await store.range("/")).records}


async def test_the_history_is_bounded(store):
    start = (await store.range("/")).revision
    for _ in range(6):
        await store.transact([], [Put("/a", bytes(2**20))])
    with pytest.raises(CompactedError):
        await anext(store.watch(start))


async def test_keys_revisions_and_leases_outlast_a_restart(tmp_path):
    store = await EmbeddedStore.open(tmp_path)
    lease = await store.grant(3600)
    revision = await store.transact([], [Put("/a", b"\0\xff", lease)])
    await store.close()
    store = await EmbeddedStore.open(tmp_path)
    assert (await content(store), await store.keep_alive(lease)) == ({"/a": b"\0\xff"}, True)
    assert await store.transact([HasRevision("/a", revision)], [Put("/b", b"")]) == revision + 1
    await store.close()
    assert (tmp_path / "store.db").stat().st_mode & 0o077 == 0


async def test_keys_in_memory_are_like_the_others_and_never_touch_the_disk(tmp_path):
    store = await EmbeddedStore.open(tmp_path)
    await store.transact([], [Put("/busy/earlier", b"0"), Put("/quiet", b"1")])
    await store.close()
    store = await EmbeddedStore.open(tmp_path, "/busy/")
    files = {each.name: each.read_bytes() for each in tmp_path.glob("store.db*") if "shm" not in each.name}
    revision = await store.transact([], [Put("/busy/a", b"2"), Put("/busy/b", b"3")])
    assert await store.transact([HasRevision("/busy/a", revision)], [Delete("/busy/b", "/busy/c")]) == revision + 1
    assert await content(store) == {"/busy/a": b"2", "/busy/earlier": b"0", "/quiet": b"1"}
    assert (await anext(store.watch(revision))).changes == [("/busy/b", None)]
    assert files == {name: (tmp_path / name).read_bytes() for name in files}
    revision = await store.transact([], [Put("/saved", b"4")])
    await store.close()
    store = await EmbeddedStore.open(tmp_path, "/busy/")
    assert await content(store) == {"/quiet": b"1", "/saved": b"4"}
    assert await store.transact([HasRevision("/saved", revision)], [Put("/next", b"")]) == revision + 1
    await store.close()


async def test_a_full_disk_is_reported_and_loses_nothing(store):
    await store.transact([], [Put("/a", b"1")])
    await store._database.run(lambda sql: sql.execute("PRAGMA max_page_count = 20").fetchall())
    with pytest.raises(StoreError, match="full"):
        await store.transact([], [Delete("/a"), Put("/b", bytes(2**20))])
    assert ("full" in store.failure, await content(store)) == (True, {"/a": b"1"})
    await store.transact([], [Put("/a", b"2")])
    assert not store.failure


async def test_one_damaged_page_fails_only_the_call_that_reads_it(store):
    def read_damaged_page(_sql):
        raise sqlite3.DatabaseError("database disk image is malformed")

    await store.transact([], [Put("/a", b"1")])
    with pytest.raises(StoreError, match="malformed"):
        await store._run(read_damaged_page)
    await store.transact([], [Put("/b", b"2")])
    assert await content(store) == {"/a": b"1", "/b": b"2"}


async def test_a_newer_releases_file_is_refused_and_left_alone(tmp_path):
    file = sqlite3.connect(tmp_path / "store.db")
    file.execute("PRAGMA user_version = 2")
    file.close()
    before = (tmp_path / "store.db").read_bytes()
    with pytest.raises(ConfigError, match=r"store.db: a newer release wrote it \(format 2"):
        await EmbeddedStore.open(tmp_path)
    assert (tmp_path / "store.db").read_bytes() == before
