"""A whole hub whose kubelet renews its Lease, on virtual time."""

import asyncio
from contextlib import AsyncExitStack

from kubewire.runtime.tasks import now
from tests.robustness.whole_hubs import LEASES, World
from tests.support.virtual_time import run_on_virtual_time

PING_WITH_TLS = 39


def test_renewals_replace_the_heartbeat_and_a_dead_link_is_noticed_as_soon(tmp_path):
    async def run():
        async with AsyncExitStack() as stack:
            await (world := World(0, tmp_path, stack, pooled=False)).start_hubs()
            hub, sizes = world.hubs[0], []
            hub.link.tap = lambda: lambda up, data: sizes.append(len(data)) if up else None
            await hub.link.reset()
            await asyncio.sleep(60)
            pings_alone = sizes.count(PING_WITH_TLS)
            sizes.clear()
            for _ in range(30):
                (await hub.api.call("PUT", f"{LEASES}/a", {})).checked()
                renewed_at = now()
                await asyncio.sleep(10.4)
            hub.link.stall()
            assert (await hub.api.call("PUT", f"{LEASES}/a", {})).status == 503
            return pings_alone, sizes.count(PING_WITH_TLS), now() - renewed_at

    pings_alone, pings, noticed_after = run_on_virtual_time(run())
    assert pings_alone > 0
    assert pings == 0
    assert noticed_after <= 18
