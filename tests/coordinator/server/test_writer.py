"""Fenced writes, through the real client, server and store."""

import contextlib
import math
import random
import shutil
from contextlib import AsyncExitStack
from datetime import timedelta
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from coordinator.certs import init_pool
from coordinator.server import layout
from coordinator.server.daemon import CoordinatorSettings, run_coordinator
from coordinator.server.store.embedded import EmbeddedStore
from coordinator.server.writer import FencedWriter
from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec.decoding import decode_list
from kubewire.codec.objects import parse_object
from kubewire.errors import ApiError, ConfigError, LinkError
from kubewire.runtime.tasks import Signal, TaskOwner
from kubewire.watchcache.cacher import Cacher
from lab.etcd import start_etcd
from lab.processes import eventually, free_port
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.protocol import SNAPSHOT, FeedState, Fence, LeaseRequest, MemberReport, WriteHeader, encode_record
from tests.support.mirrors import SHAPE, entry
from yurthub.mirrors.publisher import Publisher

RESOURCE = str(SHAPE.type.resource)
HOUR = LeaseRequest(3600)


class Pool:
    def __init__(self, folder):
        self.folder, self.port, self.running = folder, free_port(), AsyncExitStack()
        list(init_pool(folder, "pool", [], ["a", "b"], timedelta(days=1)))
        self.a, self.b = (
            PoolClient(f"https://127.0.0.1:{self.port}", PoolCredential.load(folder / "nodes" / node)) for node in "ab"
        )

    async def restart(self, data="data", pki=None):
        await self.running.aclose()
        for client in (self.a, self.b):
            client.session.disconnect("restarted")
        settings = CoordinatorSettings(
            PoolCredential.load(pki or self.folder / "coordinator"),
            "127.0.0.1",
            self.port,
            self.folder / data if isinstance(data, str) else data,
        )
        await self.running.enter_async_context(run_coordinator(settings))

    async def state(self, version=None):
        query = f"?resourceVersion={version}&resourceVersionMatch=Exact" if version else ""
        with await self.b.read(SHAPE.type.resource.path + query, Encoding.JSON.value, "one") as reply:
            items = decode_list(await reply.read(limits.LIST_BODY), Encoding.JSON).items
        return {each.name: each.version for each in (parse_object(SHAPE, item) for item in items)}


@pytest.fixture
async def pool(tmp_path, no_leaked_tasks):
    made = Pool(tmp_path)
    await made.restart()
    yield made
    for close in (made.a.close, made.b.close, made.running.aclose):
        await close()


def record(record_type, name, version, padding=0):
    return encode_record(record_type, entry(name, version, padding=padding).raw)


async def lead(pool):
    fence = await pool.a.acquire(HOUR)
    head = await pool.a.replace(WriteHeader(fence, "", 10, 10, SHAPE, "one"), [record(SNAPSHOT, "x", 4)])
    return WriteHeader(fence, head.generation, 10, 11, SHAPE, "one")


async def refused(code, call):
    with pytest.raises(ApiError) as refusal:
        await call
    assert refusal.value.code == code


async def test_one_hub_at_a_time_holds_the_lease(pool):
    first = await pool.a.acquire(HOUR)
    await refused(409, pool.b.acquire(HOUR))
    await refused(409, pool.b.renew(first))
    await pool.b.release(first)
    await refused(409, pool.a.acquire(HOUR))
    await pool.a.release(first)
    second = await pool.a.acquire(HOUR)
    await refused(409, pool.a.renew(first))
    await pool.a.release(first)
    await pool.a.renew(second)
    await pool.a.release(second)
    await pool.b.acquire(HOUR)
    assert (await pool.a.view()).leader.node == "b"


@pytest.mark.parametrize("fault", ["deposed", "another node", "another store", "gap", "repeat", "generation", "epoch"])
async def test_a_write_that_is_not_the_leaders_next_changes_nothing(pool, fault):
    write, writer = await lead(pool), pool.b if fault == "another node" else pool.a
    if fault == "deposed":
        await pool.a.release(write.fence)
        await pool.b.acquire(HOUR)
    changes = {
        "another store": {"fence": Fence("rebuilt", write.fence.lease)},
        "gap": {"after": 11},
        "repeat": {"after": 9},
        "generation": {"generation": "earlier"},
        "epoch": {"epoch": "two"},
    }
    write = replace(write, through=12, **changes.get(fault, {}))
    await refused(409, writer.append(write, [record("ADDED", "y", 12)]))
    await refused(409, writer.append(write, []))  # a bookmark
    if fault not in ("gap", "repeat", "epoch"):
        await refused(409, writer.replace(write, []))
    assert (await pool.state(), (await pool.a.view()).heads[RESOURCE].version) == ({"x": 4}, 10)


async def test_a_write_that_makes_no_sense_is_refused_whole(pool):
    write = replace(await lead(pool), through=20)
    for wrong in (record("ADDED", "z", 11), record("ADDED", "z", 21), record(SNAPSHOT, "z", 3), b"A{", b"?"):
        await refused(400, pool.a.append(write, [record("ADDED", "y", 12), wrong]))
    await refused(409, pool.a.replace(replace(write, after=5, through=5), []))
    assert await pool.state() == {"x": 4}


async def test_a_replacement_that_fails_halfway_leaves_the_old_state(pool):
    write = await lead(pool)
    many = [record(SNAPSHOT, f"y{number}", 5, padding=10_000) for number in range(300)]
    for _ in range(3):
        await refused(400, pool.a.replace(write, [*many, b"A{"]))
    assert await stored_records(pool) <= 1 + len(many)
    await pool.restart()
    assert await pool.state() == {"x": 4}
    await pool.a.replace(write, [record(SNAPSHOT, "z", 7), record("ADDED", "w", 11)])
    assert (await pool.state(10), await pool.state()) == ({"z": 7}, {"z": 7, "w": 11})
    assert await stored_records(pool) == 2


async def stored_records(pool):
    await pool.running.aclose()
    store = await EmbeddedStore.open(pool.folder / "data")
    records = (await store.range(f"/resources/{RESOURCE}/log/")).records
    await store.close()
    return len(records)


async def test_state_and_history_outlast_restarts_and_the_store_stays_bounded(pool):
    write, rng, states = await lead(pool), random.Random(1), {10: {"x": 4}}
    size = limits.HISTORY // 40
    for version in range(11, 211):
        name, state = rng.choice("vwxyz"), dict(states[version - 1])
        record_type = rng.choice(["MODIFIED", "DELETED"]) if state.pop(name, None) else "ADDED"
        states[version] = state | ({} if record_type == "DELETED" else {name: version})
        await pool.a.append(
            replace(write, after=version - 1, through=version), [record(record_type, name, version, size)]
        )
        if version % 45 == 0:
            await pool.restart()
            for remembered in range(version - 30, version + 1, 10):
                assert await pool.state(remembered) == states[remembered]
    await refused(410, pool.state(100))
    assert await stored_records(pool) <= 40 + 5 + 1


async def stored_version(pool):
    return (await pool.b.view()).heads[RESOURCE].version


async def test_a_bookmark_is_saved_only_with_the_next_event_or_at_a_clean_stop(pool):
    def files():
        return [(pool.folder / "data" / name).read_bytes() for name in ("store.db", "store.db-wal")]

    write = await lead(pool)
    before = files()
    await pool.a.append(write, [])
    assert (await stored_version(pool), files()) == (11, before)
    await pool.a.append(replace(write, after=11, through=12), [record("ADDED", "y", 12)])
    await pool.a.append(replace(write, after=12, through=13), [])
    shutil.copytree(pool.folder / "data", pool.folder / "crashed")
    for data, version in (("data", 13), ("crashed", 12)):
        await pool.restart(data)
        assert (await stored_version(pool), await pool.state()) == (version, {"x": 4, "y": 12})


async def test_the_leader_writes_a_bookmark_again_that_a_crash_has_lost(pool):
    cacher, tasks, coordinators = Cacher(), TaskOwner(), SimpleNamespace(client=pool.a, view=None)
    cacher.mirror.replace(SHAPE, "one", 10, [entry("x", 4)])
    live = {"reflector": SimpleNamespace(following=None, live=True), "cloud_source": None, "has_its_narrowing": True}
    controller = SimpleNamespace(name=RESOURCE, cacher=cacher, changed=Signal(), proven=True, **live)

    async def published():
        coordinators.view = await pool.a.view()
        cacher.changed.notify()
        return getattr(coordinators.view.heads.get(RESOURCE), "version", 0) == cacher.mirror.version

    tasks.spawn(Publisher(controller, coordinators, await pool.a.acquire(HOUR)).run())
    await eventually(published, "the list")
    cacher.mirror.advance(20)
    await eventually(published, "the bookmark")
    shutil.copytree(pool.folder / "data", pool.folder / "crashed")
    await pool.restart("crashed")
    assert await stored_version(pool) == 10
    await eventually(published, "the bookmark again")
    await tasks.close()


async def test_a_feed_is_live_only_while_the_present_leader_says_so(pool):
    fence = (await lead(pool)).fence
    live = MemberReport(3600, lease=fence.lease, offers=(RESOURCE, "/v1/services"), feeds={RESOURCE: FeedState.LIVE})
    await pool.b.report(replace(live, wants=("/v1/services",)))
    assert (await pool.b.view()).feed(RESOURCE) is FeedState.UNLED
    await pool.a.report(live)
    view = await pool.b.view()
    assert [view.feed(each).value for each in (RESOURCE, "/v1/services", "/v1/nodes")] == [
        "live",
        "starting",
        "declined",
    ]
    assert view.wanted == ("/v1/services",)
    await pool.restart()
    assert (await pool.b.view()).feed(RESOURCE) is FeedState.UNLED
    await pool.a.report(live)
    view = await pool.b.view()
    await pool.a.report(replace(live, seconds=0.2))
    silent = await pool.b.view(view.tag, wait=30)
    assert (silent.leader.node, silent.feed(RESOURCE)) == ("a", FeedState.UNLED)


async def test_a_coordinator_whose_etcd_was_full_serves_again_by_itself(pool, tmp_path):
    async def answers():
        with contextlib.suppress(ApiError):
            return await pool.b.view()

    async with start_etcd(tmp_path / "etcd", flags=["--quota-backend-bytes=2000000"]) as etcd:
        await pool.restart(etcd.settings())
        write = await lead(pool)
        with pytest.raises(ApiError, match="space exceeded"):  # noqa: PT012
            for version in range(11, 200):
                await pool.a.append(
                    replace(write, after=version - 1, through=version), [record("MODIFIED", "x", version, 500_000)]
                )
        await refused(503, pool.b.view())
        etcd.members[0].command.append("--quota-backend-bytes=2000000000")
        await etcd.kill()
        await etcd.members[0].start()
        (await etcd.control("alarm", "disarm")).checked()
        await eventually(answers, "the coordinator to serve again")
        await pool.running.aclose()


async def test_a_data_folder_belongs_to_one_pool_and_a_hub_trusts_only_its_coordinator(pool, tmp_path):
    other = tmp_path / "other"
    (other / "ca").mkdir(parents=True)
    for name in ("ca.crt", "ca.key"):
        (other / "ca" / name).write_bytes((tmp_path / "ca" / name).read_bytes())
    list(init_pool(other, "other", [], [], timedelta(days=1)))
    with pytest.raises(ConfigError, match="holds the data of pool pool, not of pool other"):
        await pool.restart(pki=other / "coordinator")
    await pool.restart("elsewhere", other / "coordinator")
    with pytest.raises(LinkError, match="it is the coordinator of pool other, not the coordinator of pool pool"):
        await pool.a.view()


async def test_a_member_that_came_back_through_another_coordinator_has_its_present_lease_renewed(tmp_path):
    store, report, renewed = await EmbeddedStore.open(tmp_path), MemberReport(3600), []
    caught_up = SimpleNamespace(members={"a": report}, advanced=Signal(), revision=math.inf)
    one, other = FencedWriter(store, caught_up), FencedWriter(store, caught_up)
    try:
        await one.report("a", report)
        await other.leave("a")
        await other.report("a", report)
        keep_alive, store.keep_alive = store.keep_alive, lambda lease: renewed.append(lease) or keep_alive(lease)
        await one.report("a", report)
        assert (await store.get(layout.MEMBERS + "a")).lease in renewed
    finally:
        await store.close()


async def test_a_slow_leave_does_not_delete_the_report_of_the_members_next_run(tmp_path):
    store = await EmbeddedStore.open(tmp_path)
    caught_up = SimpleNamespace(members={}, advanced=Signal(), revision=math.inf)
    one, other, get = FencedWriter(store, caught_up), FencedWriter(store, caught_up), store.get

    async def get_just_before_it_comes_back(key):
        store.get, found = get, await get(key)
        await other.report("a", MemberReport(1800))
        return found

    try:
        await one.report("a", MemberReport(3600))
        store.get = get_just_before_it_comes_back
        await one.leave("a")
        assert await store.get(layout.MEMBERS + "a")
    finally:
        await store.close()
