"""When the link's heartbeats are sent. On virtual time."""

import asyncio
from types import SimpleNamespace

from kubewire.client.dial import Traffic
from kubewire.runtime.tasks import Signal, TaskOwner, now
from tests.support.virtual_time import run_on_virtual_time
from yurthub.upstream.link import Link

SETTINGS = SimpleNamespace(
    heartbeat_interval_seconds=10, heartbeat_timeout_seconds=2, heartbeat_failed_retry=3, longest_silence=18
)


def test_a_failed_heartbeat_is_followed_by_one_that_succeeds_however_busy_the_link_is():
    """A lossy link takes two pings, and during the second another connection gets bytes."""
    traffic, pings = Traffic(), []

    async def ping(timeout):
        pings.append(now())
        await asyncio.sleep(timeout)
        if len(pings) > 1:
            traffic.last_received_at = now()
        return len(pings) > 2

    async def run():
        session = SimpleNamespace(ping=ping)
        cloud = SimpleNamespace(changed=Signal(), traffic=traffic, hop=None, node_session=session, longest_wait=0)
        link, tasks = Link(cloud, SETTINGS), TaskOwner()
        link.healthy, link.confirmed_at = True, now()
        tasks.spawn(link.monitor())
        for _ in range(12):
            await asyncio.sleep(5)
            traffic.last_received_at = traffic.vouched_at = now()
        await tasks.close()
        return link

    link = run_on_virtual_time(run())
    assert link.confirmed_at > link.failed_at > 0
    assert len(pings) == 3
