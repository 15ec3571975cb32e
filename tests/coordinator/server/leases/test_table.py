"""Two coordinators' tables on one store, on virtual time."""

import asyncio
import contextlib
import copy

import pytest

from coordinator.server.leases import table
from coordinator.server.leases.table import LeaseTable
from kubewire.errors import ApiError
from kubewire.runtime.tasks import TaskOwner, now
from poolapi.site_leases import LEASE_BYTES, MOST_LEASES, POLL_SECONDS, LeaseWrite
from tests.robustness.model_etcd import Log, store_in_memory
from tests.support.virtual_time import run_on_virtual_time


@contextlib.asynccontextmanager
async def following(store):
    made, tasks = LeaseTable(store), TaskOwner()
    tasks.spawn(made.follow())
    try:
        yield made
    finally:
        await tasks.close()


def on_two_tables(story):
    async def run():
        async with following(store := store_in_memory()) as one, following(store) as other:
            await story(store, one, other)

    def test():
        run_on_virtual_time(run())

    return test


async def put(at, key, body, **more):
    state = await at.read("", 0, 0)
    version = next((each.version for each in state.records if each.key == key), 0)
    return (await at.write(LeaseWrite(state.store, key, version, body, **more))).version


async def refusal(work):
    with pytest.raises(ApiError) as refused:
        await work
    return refused.value.code


@on_two_tables
async def test_a_read_has_each_finished_write_in_order_whoever_made_it(store, one, other):
    start = await other.read("", 0, 0)
    versions = [await put(one, "a/b", body) for body in ("1", "2", "")]
    update = await other.read(start.store, start.version, 0)
    assert [(each.version, each.body) for each in update.records] == list(zip(versions, ("1", "2", ""), strict=True))
    assert (update.whole, update.version, (await other.read("", 0, 0)).records) == (False, versions[-1], ())


@on_two_tables
async def test_a_write_needs_the_present_version(store, one, other):
    version, store = await put(one, "a/b", "1"), (await other.read("", 0, 0)).store
    for key, expected in (("a/b", 0), ("a/b", version - 1), ("a/b", 7), ("a/new", 7), ("a/new", version)):
        assert await refusal(other.write(LeaseWrite(store, key, expected, "2"))) == 409
    swaps = (each.write(LeaseWrite(store, "a/b", version, "2")) for each in (one, other))
    outcomes = await asyncio.gather(*swaps, return_exceptions=True)
    assert sorted(isinstance(each, ApiError) for each in outcomes) == [False, True]


@on_two_tables
async def test_a_poll_waits_for_a_change_and_a_hub_that_is_far_behind_gets_everything(store, one, other):
    start, began = await other.read("", 0, 0), now()
    assert (await other.read(start.store, start.version, 60)).records == ()
    assert now() - began == pytest.approx(POLL_SECONDS, abs=0.1)
    update, _ = await asyncio.gather(other.read(start.store, start.version, 60), put(one, "a/b", "0"))
    assert len(update.records) == 1
    for number in range(300):
        await put(one, "a/b", str(number))
    update = await other.read(start.store, start.version, 0)
    assert (update.whole, [each.body for each in update.records]) == (True, ["299"])


@on_two_tables
async def test_a_stores_age_is_counted_across_restarts_and_by_no_wall_clock(store, one, other):
    assert await refusal(put(one, "a/b", "1", min_age=15)) == 503
    await asyncio.sleep(16)
    await put(one, "a/b", "1", min_age=15)
    async with following(store) as restarted:
        await put(restarted, "a/b", "2", min_age=15)
        assert await refusal(put(restarted, "a/b", "3", min_age=60)) == 503


@on_two_tables
async def test_a_store_that_is_restored_begins_again_empty_and_young(store, one, other):
    await put(one, "a/b", "the old holder")
    await asyncio.sleep(100)
    await put(one, "a/b", "the old holder")
    before, backup = await other.read("", 0, 0), copy.deepcopy(store.log)
    await put(one, "a/b", "the new holder")
    store.log = backup
    await store.transact([], [])
    await asyncio.sleep(1)
    after = await other.read("", 0, 0)
    assert (after.store != before.store, after.records) == (True, ())
    assert await refusal(put(other, "a/b", "x", min_age=15)) == 503
    assert await refusal(other.write(LeaseWrite(before.store, "a/b", 0, "x"))) == 409


@on_two_tables
async def test_a_hub_reveals_a_restore_that_no_coordinator_saw(store, one, other):
    version = await put(one, "a/b", "the old holder")
    before = await other.read("", 0, 0)
    after = await other.read(before.store, version + 1, 0)
    assert (after.store != before.store, after.whole, after.records) == (True, True, ())


@on_two_tables
async def test_the_limits_refuse_and_lose_nothing(store, one, other):
    assert await refusal(put(one, "a/b", "é" * (LEASE_BYTES // 2 + 1))) == 413
    for number in range(MOST_LEASES):
        await put(one, f"a/{number}", "x")
    assert await refusal(put(other, "a/more", "x")) == 403
    await put(other, "a/0", "y")
    assert len((await one.read("", 0, 0)).records) == MOST_LEASES


@pytest.mark.parametrize("clock", [0, 1.8e9, 1e11])
def test_versions_have_18_digits_and_differ_between_stores_whatever_the_clock(clock, monkeypatch):
    monkeypatch.setattr(table.time, "time", lambda: clock)

    async def first_versions():
        async with following(store := store_in_memory()) as one:
            first, store.log = await put(one, "a/b", "1"), Log()
            await store.transact([], [])
            return first, await put(one, "a/b", "1")

    first, second = run_on_virtual_time(first_versions())
    assert (len(str(first)), len(str(second)), first != second) == (18, 18, True)
