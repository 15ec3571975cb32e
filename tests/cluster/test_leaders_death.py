"""A leader's lease of an hour ends when its process does, and for no other reason."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest

from lab.node.machine import Machine
from lab.processes import eventually, free_port
from lab.relay import Relay
from tests.support.audience import audience_of, lists_on_the_link
from tests.support.needs import need_program, need_real_node

pytestmark = pytest.mark.long
AN_HOUR = ("--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m")
LOSS = "table inet lan { chain in { type filter hook input priority 0; numgen random mod 100 < 5 counter drop; }; }"


async def term_of(site):
    return (await site.coordinator_client().read("/pool/v1/view"))["leader"]


async def test_with_a_coordinator_that_is_embedded_in_a_follower(cluster, site, namespace):
    await site.issue_certificates("host", "a", "b")
    embedding = ("--embed-coordinator", f"127.0.0.1:{site.coordinator_port}", "--leader-elect=false")
    host = await site.add_hub("host", *embedding, pooled=True)
    leader = await site.add_hub("a", *AN_HOUR, pooled=True)
    assert await site.leader() is leader
    heir = await site.add_hub("b", pooled=True)
    async with audience_of(cluster, namespace, [host, heir]) as audience:
        await leader.process.kill()
        await audience.sees_updates()
        assert await site.leader() is heir
    assert lists_on_the_link(site) == 1


async def test_with_two_coordinators_on_etcd_between_which_the_leader_has_moved(cluster, site, namespace):
    await site.issue_certificates("a", "b")
    (first, _), _ = await site.start_coordinators_on_etcd(2, members=1)
    leader = await site.add_hub("a", *AN_HOUR, pooled=True)
    assert await site.leader() is leader
    heir, term = await site.add_hub("b", pooled=True), await term_of(site)

    async def leader_uses(index):
        async def there():
            return (await leader.status())["coordinator"] == {"healthy": True, "server": urls[index]}

        urls = site.coordinator_url.split(",")
        await eventually(there, f"the leader to use {urls[index]}")
        await audience.sees_updates()

    async with audience_of(cluster, namespace, [heir]) as audience:
        for _ in range(2):
            first.send_signal(signal.SIGSTOP)
            await leader_uses(1)
            first.send_signal(signal.SIGCONT)
            await leader_uses(0)
        assert await term_of(site) == term
        await first.kill()
        await leader_uses(1)
        await leader.process.kill()
        await audience.sees_updates()
        assert await site.leader() is heir
    assert lists_on_the_link(site) == 1


async def test_on_a_lan_that_loses_packets_and_resets_connections(cluster, site, namespace, tmp_path):
    """The leader's way to the coordinator leads through a network that drops one packet in twenty."""
    need_real_node()
    need_program("nft")
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    async with AsyncExitStack() as stack:
        await (lan := Machine(tmp_path, "lan")).boot({})
        stack.push_async_callback(lan.halt)
        for command in (("ip", "link", "set", "lo", "up", "mtu", 1500), ("nft", LOSS)):
            (await lan.run(*command)).checked()
        firewall = Relay(site.coordinator_port, port=free_port())
        cable = Relay(firewall.port, far=lan.socket)
        cable.round_trip = 0.05
        await firewall.move(lan.socket)
        for relay in (firewall, cable):
            stack.push_async_callback(relay.cut)
            await relay.restore()
        direct, site.coordinator_url = site.coordinator_url, cable.url
        leader = await site.add_hub("a", *AN_HOUR, pooled=True)
        assert await site.leader() is leader
        site.coordinator_url = direct
        heir, term = await site.add_hub("b", pooled=True), await term_of(site)

        audience = await stack.enter_async_context(audience_of(cluster, namespace, [heir]))
        for stopped_for, reset in ((0, True), (4, False), (4, True), (7, False), (0, True)):
            leader.process.send_signal(signal.SIGSTOP)
            if reset:
                await firewall.reset(abruptly=True)
            await asyncio.sleep(stopped_for)
            leader.process.send_signal(signal.SIGCONT)
            await audience.sees_updates()
            assert await term_of(site) == term
        assert "packets 0 " not in (await lan.run("nft", "list", "ruleset")).checked()

        # The leader may have missed a reset, and so have no lifeline. This one is sure to reach it.
        (await lan.run("nft", "flush", "ruleset")).checked()
        for relay in (firewall, cable):
            await relay.reset(abruptly=True)
        await audience.sees_updates()
        assert await term_of(site) == term
        (await lan.run("nft", LOSS)).checked()

        await leader.process.kill()
        await audience.sees_updates()
        assert await site.leader() is heir
