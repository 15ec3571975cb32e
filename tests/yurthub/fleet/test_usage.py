import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from kubewire.client.dial import Traffic
from kubewire.runtime.clock import Clock
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.fleet import LinkBytes
from tests.support.virtual_time import run_on_virtual_time
from yurthub.fleet.usage import MOST_OUTAGES, Usage, UsageRecord

JANUARY_30, DAY = 1801267200, 86400


def test_the_counts_begin_again_each_day_and_month_but_not_by_a_clock_that_may_be_wrong():
    record = UsageRecord()
    record.count(1, 0, None)
    assert record.link_bytes is None
    record.count(10, -5, JANUARY_30 + DAY - 1)
    assert record.link_bytes == LinkBytes("2027-01-30", 11, 11, 0, 0)
    record.count(100, 50, JANUARY_30 + DAY)
    record.count(1000, 0, None)
    assert record.link_bytes == LinkBytes("2027-01-31", 1100, 1111, 50, 45)
    record.count(7, 3, JANUARY_30 + 2 * DAY)
    assert record.link_bytes == LinkBytes("2027-02-01", 7, 7, 3, 3)
    record.count(1, 0, JANUARY_30 + 367 * DAY)
    assert record.link_bytes == LinkBytes("2028-02-01", 1, 1, 0, 0)


@contextlib.asynccontextmanager
async def running(folder, *, crashes=False, node="till"):
    """A hub's run on a machine whose clock says 1970."""
    link = SimpleNamespace(healthy=False, down=False, failed_at=-1, confirmed_at=0, changed=Signal())
    clock, traffic, tasks = Clock(wall=lambda: 0, uptime=now), Traffic(), TaskOwner()
    settings = SimpleNamespace(root_dir=folder, node_name=node)
    usage = Usage(settings, SimpleNamespace(traffic=traffic), link, clock, [traffic], lambda: 0)

    async def spend(seconds, *, online):
        for second in range(0, seconds, 10):
            if online:
                clock.set(JANUARY_30 + now())
                traffic.on_wire, traffic.last_received_at = traffic.on_wire + 100, now()
            if online or second >= 10:  # it takes a while to notice
                link.healthy, link.down = online, not online
            link.changed.notify()
            await asyncio.sleep(10)

    tasks.spawn(*(loop() for loop in usage.loops().values()))
    yield SimpleNamespace(spend=spend, status=lambda: usage.status()["usage"])
    await tasks.close()
    if not crashes:
        await usage.close()


def lengths(hub):
    return [each["seconds"] for each in hub.status()["outages"]]


def test_the_counts_outlive_a_restart_and_a_power_cut_loses_an_hour_at_most(tmp_path):
    async def run():
        for crashes in (False, True):
            async with running(tmp_path, crashes=crashes) as hub:
                await hub.spend(4000, online=True)
        async with running(tmp_path) as hub:
            assert 76_000 <= hub.status()["linkBytes"]["thisMonth"] < 80_000
        async with running(tmp_path, node="clone") as hub:
            assert hub.status()["linkBytes"] is None

    run_on_virtual_time(run())


def test_an_outage_counts_from_the_clouds_last_word_and_through_a_power_cut(tmp_path):
    async def run():
        async with running(tmp_path, crashes=True) as hub:
            await hub.spend(100, online=True)
            await hub.spend(300, online=False)
            assert hub.status()["offlineSeconds"] == 310
        await asyncio.sleep(5000)
        async with running(tmp_path) as hub:
            await hub.spend(200, online=False)
            await hub.spend(100, online=True)
            assert (lengths(hub), hub.status()["offlineSeconds"]) == ([5510], None)

    run_on_virtual_time(run())


def test_a_night_with_the_power_off_is_no_outage_even_if_the_router_starts_late(tmp_path):
    async def run():
        for late in (0, 0, 60):
            async with running(tmp_path) as hub:
                await hub.spend(late, online=False)
                await hub.spend(100, online=True)
                found = lengths(hub)
            await asyncio.sleep(40_000)
        assert found == [60]

    run_on_virtual_time(run())


def test_only_the_last_outages_are_kept(tmp_path):
    async def run():
        async with running(tmp_path) as hub:
            for length in range(100, 1400, 100):
                await hub.spend(20, online=True)
                await hub.spend(length, online=False)
            await hub.spend(20, online=True)
            assert lengths(hub) == list(range(1310, 100, -100))[:MOST_OUTAGES]

    run_on_virtual_time(run())


@pytest.mark.parametrize("content", ["", "{", '{"node": "till", "day": "2027-01-01", "today": -1}', "\0" * 100])
def test_a_damaged_file_begins_the_counts_again(tmp_path, content):
    async def run():
        async with running(tmp_path) as hub:
            await hub.spend(10, online=True)
            assert hub.status()["linkBytes"]["today"] == 100

    (tmp_path / "usage.json").write_text(content)
    run_on_virtual_time(run())
