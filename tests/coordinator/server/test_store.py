"""One contract, for both back ends."""

import asyncio
import contextlib
import signal

import pytest

from coordinator.server.store import CompactedError, Delete, HasRevision, HasValue, Put, StoreError
from coordinator.server.store.embedded import EmbeddedStore
from coordinator.server.store.etcd import EtcdStore
from coordinator.server.store.etcd_gateway import EtcdSettings
from lab.etcd import start_etcd
from lab.processes import eventually
from tests.support.needs import etcd_binary


@pytest.fixture(scope="module", params=["embedded", "etcd-3.4", "etcd-3.5"])
async def etcd(request, tmp_path_factory):
    if request.param == "embedded":
        yield None
        return
    async with start_etcd(
        tmp_path_factory.mktemp("store") / "etcd", tls=True, binary=etcd_binary(request.param)
    ) as running:
        yield running


@pytest.fixture
async def store(etcd, tmp_path, no_leaked_tasks):
    opened = EtcdStore(etcd.settings(), tmp_path.name) if etcd else await EmbeddedStore.open(tmp_path)
    yield opened
    await opened.close()


async def content(store):
    return {record.key: record.value for record in (await store.range("/")).records}


async def test_a_transaction_is_one_revision_and_all_or_nothing(store):
    first = await store.transact([HasRevision("/a", 0)], [Put("/a", b"1"), Put("/b", b"1")])
    for failing in (HasRevision("/a", 0), HasValue("/b", b"2"), HasValue("/c", b"")):
        assert await store.transact([HasValue("/a", b"1"), failing], [Delete("/a")]) is None
    assert await store.transact([], [Put("/c", b""), Put("/d", b"", lease=7)]) is None
    assert await store.transact([], [Delete("/absent")]) == 0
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


async def test_a_lease_that_ends_takes_its_keys_with_it(store):
    short, revoked, kept = await store.grant(1), await store.grant(3600), await store.grant(3600)
    revision = await store.transact(
        [], [Put("/short", b"", short), Put("/revoked", b"", revoked), Put("/kept", b"", kept)]
    )
    assert (await anext(store.watch(revision))).changes == [("/short", None)]
    await store.revoke(revoked)
    assert [await store.keep_alive(lease) for lease in (short, revoked, kept)] == [False, False, True]
    assert await content(store) == {"/kept": b""}


async def test_a_range_of_many_keys_is_whole_and_stops_at_its_prefix(store):
    for start in range(0, 1200, 100):
        await store.transact([], [Put(f"/many/{number:04}", b"\0\xff") for number in range(start, start + 100)])
    revision = await store.transact([], [Put("/many0", b""), Put("/many", b"")])
    found = await store.range("/many/")
    assert found.revision >= revision
    assert [each.key for each in found.records] == [f"/many/{number:04}" for number in range(1200)]
    assert (await store.get("/many")).value == b""
    assert await store.get("/absent") is None


async def test_megabytes_can_be_read_and_watched_at_once(store):
    start, value = (await store.range("/")).revision, bytes(100_000)
    watch = store.watch(start)
    for batch in range(15):
        await store.transact([], [Put(f"/{batch:02}/{number}", value) for number in range(4)])
        if isinstance(store, EmbeddedStore):  # whose history is shorter
            assert len((await anext(watch)).changes) == 4
    if not isinstance(store, EmbeddedStore):
        assert [len((await anext(watch)).changes) for _ in range(15)] == [4] * 15
    await watch.aclose()
    assert list((await content(store)).values()) == [value] * 60


async def test_a_watch_on_etcd_goes_on_when_its_member_falls_silent(tmp_path):
    async with start_etcd(tmp_path / "etcd", 3) as etcd:
        reader, writer = EtcdStore(etcd.settings(), "pool"), EtcdStore(EtcdSettings((etcd.urls[2],)), "pool")
        watch = reader.watch(0)
        await writer.transact([], [Put("/a", b"1")])
        assert (await anext(watch)).changes == [("/a", b"1")]
        etcd.members[0].send_signal(signal.SIGSTOP)

        async def written():
            with contextlib.suppress(StoreError):  # while the others elect a leader
                await writer.transact([HasRevision("/b", 0)], [Put("/b", b"2")])
                return True

        await eventually(written, "a write")
        assert (await anext(watch)).changes == [("/b", b"2")]
        for close in (watch.aclose, reader.close, writer.close):
            await close()


@pytest.mark.parametrize("release", ["etcd-3.4", "etcd-3.5"])
async def test_an_etcd_whose_certificate_is_only_a_servers_is_named_as_the_cause(tmp_path, release):
    async with start_etcd(tmp_path / "etcd", tls=True, binary=etcd_binary(release)) as etcd:
        await etcd.kill()
        etcd.serve_with_server_auth_only()
        await etcd.start()
        store = EtcdStore(etcd.settings(), "pool")
        try:
            with pytest.raises(StoreError, match="its certificate lacks the extended key usage clientAuth"):
                await store.get("/a")
        finally:
            await store.close()
