import asyncio
import sqlite3

import pytest

from coordinator.store import CompactedError, Delete, HasRevision, HasValue, Put, StoreError
from coordinator.store.embedded import EmbeddedStore
from kubewire.errors import ConfigError


@pytest.fixture
async def store(tmp_path, no_leaked_tasks):
    opened = await EmbeddedStore.open(tmp_path / "data")
    yield opened
    await opened.close()


async def content(store):
    return {record.key: record.value for record in (await store.range("/")).records}


async def test_a_transaction_is_one_revision_and_all_or_nothing(store):
    first = await store.transact([HasRevision("/a", 0)], [Put("/a", b"1"), Put("/b", b"1")])
    for failing in (HasRevision("/a", 0), HasValue("/b", b"2"), HasValue("/c", b"")):
        assert await store.transact([HasValue("/a", b"1"), failing], [Delete("/a")]) is None
    assert await store.transact([], [Put("/c", b""), Put("/d", b"", lease=7)]) is None
    assert await store.transact([], [Delete("/absent")]) == first
    assert await store.transact([HasRevision("/b", first)], [Put("/c", b"2"), Delete("/a", "/b")]) == first + 1
    assert await content(store) == {"/b": b"1", "/c": b"2"}


async def test_of_many_racing_swaps_one_wins(store):
    results = await asyncio.gather(*(store.transact([HasRevision("/a", 0)], [Put("/a", b"%d" % n)]) for n in range(20)))
    (winner,) = (n for n, revision in enumerate(results) if revision)
    assert (await store.get("/a")).value == b"%d" % winner


async def test_a_watch_gets_each_commit_in_order_until_it_is_compacted(store):
    start = (await store.range("/")).revision
    await store.transact([], [Put("/a", b"1"), Put("/b", b"1")])
    watch = store.watch(start)
    assert (await anext(watch)).changes == [("/a", b"1"), ("/b", b"1")]
    second, revision = await asyncio.gather(anext(watch), store.transact([], [Delete("/a", "/z")]))
    assert (second.revision, second.changes) == (revision, [("/a", None), ("/b", None)])
    await store.compact(start + 1)
    assert await anext(store.watch(start + 1)) == second
    with pytest.raises(CompactedError):
        await anext(store.watch(start))


async def test_the_history_is_bounded(store):
    start = (await store.range("/")).revision
    for _ in range(6):
        await store.transact([], [Put("/a", bytes(2**20))])
    with pytest.raises(CompactedError):
        await anext(store.watch(start))


async def test_a_lease_that_ends_takes_its_keys_with_it(store):
    short, revoked, kept = await store.grant(1), await store.grant(3600), await store.grant(3600)
    revision = await store.transact(
        [], [Put("/short", b"", short), Put("/revoked", b"", revoked), Put("/kept", b"", kept)]
    )
    assert (await anext(store.watch(revision))).changes == [("/short", None)]
    await store.revoke(revoked)
    assert [await store.keep_alive(lease) for lease in (short, revoked, kept)] == [False, False, True]
    assert await content(store) == {"/kept": b""}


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


async def test_a_full_disk_is_reported_and_loses_nothing(store):
    await store.transact([], [Put("/a", b"1")])
    await store._database.run(lambda sql: sql.execute("PRAGMA max_page_count = 20").fetchall())
    with pytest.raises(StoreError, match="full"):
        await store.transact([], [Delete("/a"), Put("/b", bytes(2**20))])
    assert ("full" in store.failure, await content(store)) == (True, {"/a": b"1"})
    await store.transact([], [Put("/a", b"2")])
    assert not store.failure


async def test_a_newer_releases_file_is_refused_and_left_alone(tmp_path):
    file = sqlite3.connect(tmp_path / "store.db")
    file.execute("PRAGMA user_version = 2")
    file.close()
    before = (tmp_path / "store.db").read_bytes()
    with pytest.raises(ConfigError, match=r"store.db: a newer release wrote it \(format 2"):
        await EmbeddedStore.open(tmp_path)
    assert (tmp_path / "store.db").read_bytes() == before
