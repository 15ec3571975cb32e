"""Who leads after a fault: real memberships and coordinators with the default timings, on virtual time."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest

from coordinator.certs import init_pool
from coordinator.server.daemon import CoordinatorSettings, run_coordinator
from coordinator.server.lifeline import GRACE_SECONDS, Lifelines
from kubewire.runtime.tasks import Signal, TaskOwner, now
from kubewire.server.connection import connection_of
from lab.processes import free_port
from lab.relay import Relay
from poolapi.identity import PoolCredential
from tests.support.virtual_time import run_on_virtual_time
from yurthub.pool.coordinators import Coordinators
from yurthub.pool.membership import Membership

LEASE, DEADLINE, PERIOD = 15, 10, 2


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    list(init_pool(folder := tmp_path_factory.mktemp("pki"), "pool", [], ["a", "b"], timedelta(days=1)))
    return folder


class Member:
    def __init__(self, pki, name, port):
        self.lan, self._tasks, self.coordinators = Relay(port), TaskOwner(), Coordinators(PERIOD)
        self.coordinators.offer([self.lan.url], PoolCredential.load(pki / "nodes" / name))
        settings = SimpleNamespace(
            node_name=name,
            leader_elect=True,
            leader_elect_lease_duration=LEASE,
            leader_elect_renew_deadline=DEADLINE,
            leader_elect_retry_period=PERIOD,
        )
        link = SimpleNamespace(changed=Signal(), healthy=True, relayed=False, confirmed_at=0, failed_at=-100)
        self.membership = Membership(self.coordinators, settings, link)

    async def start(self):
        await self.lan.restore()
        for loop in (self.coordinators.loops() | self.membership.loops()).values():
            self._tasks.spawn(loop())
        await asyncio.sleep(5)

    async def die(self):
        """Its connections are closed, and it says nothing."""
        await self._tasks.close()
        await self.coordinators.close()

    async def leads_after(self):
        began = now()
        assert await self.membership.changed.until(lambda: self.membership.fence, 60)
        return now() - began


@asynccontextmanager
async def pool_of_two(pki, folder):
    settings = CoordinatorSettings(PoolCredential.load(pki / "coordinator"), "127.0.0.1", free_port(), folder)
    async with AsyncExitStack() as stack:
        coordinator = await stack.enter_async_context(AsyncExitStack())
        await coordinator.enter_async_context(run_coordinator(settings))

        async def restart():
            await coordinator.aclose()
            await asyncio.sleep(1)
            await coordinator.enter_async_context(run_coordinator(settings))

        members = [Member(pki, name, settings.port) for name in "ab"]
        for member in members:
            stack.push_async_callback(member.lan.cut)
            stack.push_async_callback(member.die)
            await member.start()
        assert members[0].membership.fence
        yield *members, restart


@pytest.mark.parametrize("earlier", ["nothing", "a reset", "a restart of the coordinator"])
def test_a_dead_leader_is_replaced_after_the_grace(pki, tmp_path, earlier):
    async def scenario():
        async with pool_of_two(pki, tmp_path) as (leader, follower, restart):
            term = leader.membership.fence
            if earlier != "nothing":
                await (leader.lan.reset(abruptly=True) if earlier == "a reset" else restart())
                await asyncio.sleep(LEASE + 5)
            assert leader.membership.fence == term
            await leader.die()
            seconds = await follower.leads_after()
            members = (await follower.coordinators.client.status()).members
            assert [each.node for each in members] == ["a", "b"], "the node has time to restart its hub"
            return seconds

    assert run_on_virtual_time(scenario()) == pytest.approx(GRACE_SECONDS, abs=0.1)


def test_a_silent_leader_keeps_its_whole_lease(pki, tmp_path):
    async def scenario():
        async with pool_of_two(pki, tmp_path) as (leader, follower, _):
            leader.lan.stall()
            return await follower.leads_after()

    assert LEASE - PERIOD <= run_on_virtual_time(scenario()) < LEASE + 0.1


async def stall(lan, seconds):
    """Lost packets and a stopped process both look like this to the coordinator."""
    lan.stall()
    await asyncio.sleep(seconds)
    await lan.restore()


async def disturb(lan, rng):
    fault = rng.choice(["stall", "delay", "reset", "close"])
    lan.round_trip = rng.choice([0.1, 0.3]) if fault == "delay" else 0
    if fault == "reset":  # by a firewall, and the leader is slow to come back
        await lan.reset(abruptly=True)
        await stall(lan, rng.choice([0, 1, 3, 5]))
    elif fault == "close":  # by a proxy, and the next SYN may be lost
        await lan.reset()
        await stall(lan, rng.choice([0, 1]))
    elif fault == "stall":
        await stall(lan, rng.choice([0.2, 0.6, 1.4, 3, 6]))
    await asyncio.sleep(rng.uniform(3, 6))


async def keeps_its_term(pki, folder, seed):
    rng = random.Random(seed)
    async with pool_of_two(pki, folder) as (leader, follower, _):
        term = leader.membership.fence
        for _ in range(12):
            await disturb(leader.lan, rng)
        return (leader.membership.fence, follower.membership.leader) == (term, "a")


@pytest.mark.parametrize("seed", [pytest.param(each, marks=[pytest.mark.long] * (each > 0)) for each in range(30)])
def test_a_living_leader_keeps_its_term_on_a_bad_lan(pki, tmp_path, seed):
    assert run_on_virtual_time(keeps_its_term(pki, tmp_path, seed))


def test_that_lan_is_bad_enough_to_show_a_false_failover(pki, tmp_path, monkeypatch):
    monkeypatch.setattr("coordinator.server.lifeline.GRACE_SECONDS", 0.5)
    assert not all(run_on_virtual_time(keeps_its_term(pki, tmp_path / str(seed), seed)) for seed in range(3))


def test_a_leader_that_was_taken_for_dead_follows_its_successor(pki, tmp_path):
    async def scenario():
        async with pool_of_two(pki, tmp_path) as (leader, follower, _):
            await leader.lan.reset()
            await stall(leader.lan, 2 * GRACE_SECONDS)
            await asyncio.sleep(PERIOD)
            return leader.membership.role, follower.membership.role

    assert run_on_virtual_time(scenario()) == ("follower", "leader")


def test_a_leader_on_which_the_coordinator_hangs_up_keeps_its_term(pki, tmp_path, monkeypatch):
    held, hold = [], Lifelines.hold

    def noting(self, request, *rest):
        held.append(connection_of(request))
        return hold(self, request, *rest)

    async def scenario():
        async with pool_of_two(pki, tmp_path) as (leader, follower, _):
            held[-1].dismiss()
            await stall(leader.lan, 2 * GRACE_SECONDS)
            await asyncio.sleep(PERIOD)
            return leader.membership.role, follower.membership.role

    monkeypatch.setattr(Lifelines, "hold", noting)
    assert run_on_virtual_time(scenario()) == ("leader", "follower")
