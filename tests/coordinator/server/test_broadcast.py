"""The stream of news, through the real client and server, on virtual time."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from coordinator.server import broadcast, pool_api
from coordinator.server.pool_time import PoolTime
from kubewire.errors import ApiError, LinkError
from kubewire.runtime.tasks import TaskOwner, now
from kubewire.server.memory_budget import CLIENT_MEMORY
from lab.relay import Relay
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.pod_reports import MOST_PODS, PodReport, PodState
from poolapi.protocol import ImagePort, MemberReport, RelayStatus
from tests.coordinator.server.test_writer import Pool
from tests.support.virtual_time import run_on_virtual_time

REPORT = MemberReport(6, relay=RelayStatus(port=1))
PODS = PodReport((PodState("1", "ns", "web"),))


class Hub:
    """Node `a`, which follows the stream over a LAN of its own, and reports every two seconds."""

    def __init__(self, pool):
        self.lan, self.tasks, self.views, self.updates = Relay(pool.port), TaskOwner(), [], []
        self.client = PoolClient(self.lan.url, PoolCredential.load(pool.folder / "nodes" / "a"))

    async def start(self):
        await self.lan.restore()
        self.following = self.tasks.spawn(self._follow(await self.client.view()))
        self.reporting = self.tasks.spawn(self._report())
        await self.client.put_pod_report(PODS)
        await asyncio.sleep(1)
        self.listening = self.tasks.spawn(self.listen())
        await asyncio.sleep(2)

    async def _follow(self, first):
        try:
            async for view in self.client.views(first, 2):
                self.views.append(view)
        except (ApiError, LinkError) as error:
            return error

    async def listen(self):
        async for update in self.client.pod_report_updates(streams=True):
            self.updates.append(update)

    async def _report(self):
        while True:
            await self.client.report(REPORT)
            await asyncio.sleep(2)

    def reports_of(self, node):
        return [each.statements[node] for each in self.updates if node in each.statements]


def with_a_hub(scenario):
    async def run(folder, monkeypatch):
        async with AsyncExitStack() as stack:
            await (pool := Pool(folder)).restart()
            hub = Hub(pool)
            for close in (pool.running.aclose, pool.b.close, hub.lan.cut, hub.client.close, hub.tasks.close):
                stack.push_async_callback(close)
            await hub.start()
            await scenario(pool, hub, monkeypatch)

    def test(tmp_path, monkeypatch):
        run_on_virtual_time(run(tmp_path, monkeypatch))

    return test


@with_a_hub
async def test_an_idle_hub_stays_a_member_with_few_calls_and_is_not_charged_for_its_stream(pool, hub, monkeypatch):
    calls, handle = [], pool_api.PoolApi.handle
    monkeypatch.setattr(pool_api.PoolApi, "handle", lambda *given: calls.append(given[2].path) or handle(*given))
    hub.updates.clear()
    await asyncio.sleep(61)
    assert calls == ["/pool/v1/member"] * 2
    assert len(hub.updates) >= 30
    assert {(each.members, each.stated) for each in hub.updates} == {(("a",), ("a",))}
    assert CLIENT_MEMORY.size == CLIENT_MEMORY._resting_size


@with_a_hub
async def test_a_hub_that_stops_reporting_lapses_and_keeps_its_pod_report(pool, hub, monkeypatch):
    hub.reporting.cancel()
    await asyncio.sleep(20)
    assert (hub.updates[-1].members, hub.updates[-1].stated) == ((), ("a",))
    await hub.client.report(REPORT)  # only a beat
    await asyncio.sleep(2)
    assert hub.updates[-1].members == ("a",)


@with_a_hub
async def test_a_report_that_the_coordinator_has_forgotten_is_sent_again(pool, hub, monkeypatch):
    await pool.a.leave()
    await pool.a.close()
    await asyncio.sleep(5)
    assert (await pool.b.pod_reports()).members == ("a",)


@with_a_hub
async def test_silence_ends_the_stream_at_the_hub_and_both_reports_at_the_coordinator(pool, hub, monkeypatch):
    hub.lan.stall()
    began = now()
    assert "no full answer within 5s" in str(await hub.following)
    await asyncio.sleep(began + 6 - now())
    update = await pool.b.pod_reports()
    assert (update.members, update.stated) == ((), ())


@with_a_hub
async def test_time_in_which_the_hub_stood_still_is_not_the_coordinators_silence(pool, hub, monkeypatch):
    hub.lan.stall()
    asyncio.get_running_loop()._jumping.time += 20
    await asyncio.sleep(1)
    await hub.lan.restore()
    await asyncio.sleep(10)
    assert not hub.following.done()


@with_a_hub
async def test_a_change_arrives_at_once_and_every_view_has_the_relays(pool, hub, monkeypatch):
    hub.views.clear()
    await pool.b.report(MemberReport(60, wants=("/v1/services",)))
    await asyncio.sleep(0.01)
    assert hub.views[-1].wanted == ("/v1/services",)
    await asyncio.sleep(5)
    assert [each.relays for each in hub.views] == [{"a": REPORT.relay}] * 3
    await pool.b.report(MemberReport(60, relay=RelayStatus(port=2)))
    await pool.b.put_pod_report(PODS)
    await asyncio.sleep(0.1)
    assert (hub.views[-1].relays.keys(), hub.reports_of("b")) == ({"a", "b"}, [PODS])
    for report in (MemberReport(60, image_port=ImagePort("", 3, "")), MemberReport(1, relay=RelayStatus(port=4)), None):
        await (pool.b.report(report) if report else asyncio.sleep(2))
        await asyncio.sleep(0.1)
        assert hub.views[-1] == await pool.b.view()
    assert hub.views[-1].relays.keys() == {"a"}


@with_a_hub
async def test_pod_reports_are_neither_lost_nor_repeated_when_a_stream_breaks_or_ends(pool, hub, monkeypatch):
    monkeypatch.setattr(broadcast, "_LIFE_SECONDS", (1, 2))
    sent = [PodReport(tuple(PodState(str(each), "ns", "web") for each in range(count))) for count in (1, MOST_PODS, 2)]
    for report in sent:
        await hub.lan.reset(abruptly=True)
        await pool.b.put_pod_report(report)
        await asyncio.sleep(4)
    assert (hub.reports_of("b"), hub.following.done()) == (sent, False)


@with_a_hub
async def test_a_new_listener_gets_all_pod_reports_again(pool, hub, monkeypatch):
    hub.listening.cancel()
    await asyncio.sleep(0)
    hub.updates.clear()
    hub.tasks.spawn(hub.listen())
    await asyncio.sleep(0.1)
    assert (hub.updates[0].members, hub.updates[0].statements) == (("a",), {"a": PODS})


@with_a_hub
async def test_a_hub_whose_certificate_expires_loses_its_stream_with_its_next_whole_report(pool, hub, monkeypatch):
    monkeypatch.setattr(PoolTime, "now_for", lambda *_: time.time() + 2 * 86400)
    async with asyncio.timeout(32):
        assert "certificate has expired" in str(await hub.following)


@with_a_hub
async def test_a_coordinator_that_stops_or_is_full_says_so(pool, hub, monkeypatch):
    monkeypatch.setattr(broadcast, "MOST_STREAMS", 1)
    with pytest.raises(ApiError, match="its limit of 1 hubs"):
        await anext(pool.b.views(await pool.b.view(), 2))
    began = now()
    await pool.running.aclose()
    assert (type(await hub.following), now() - began < 0.5) == (LinkError, True)
