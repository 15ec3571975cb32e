"""Which coordinator a hub uses: the real client and server, on virtual time."""

import asyncio
from contextlib import AsyncExitStack

from coordinator.server import broadcast
from kubewire.runtime.tasks import Signal, TaskOwner
from poolapi.identity import PoolCredential
from tests.coordinator.server.test_writer import Pool
from tests.support.virtual_time import run_on_virtual_time
from yurthub.pool.coordinators import Coordinators


def test_a_hub_stays_away_from_a_full_coordinator_and_joins_when_there_is_room(tmp_path, monkeypatch):
    """Its mirrors change their source each time that it joins."""

    async def scenario():
        async with AsyncExitStack() as stack:
            await (pool := Pool(tmp_path)).restart()
            coordinators, tasks, views = Coordinators(2), TaskOwner(), []
            for close in (pool.running.aclose, coordinators.close, tasks.close):
                stack.push_async_callback(close)
            coordinators.offer([pool.a.url], PoolCredential.load(tmp_path / "nodes" / "a"))
            changed = Signal(coordinators.changed, on_notify=lambda: views.extend(filter(None, [coordinators.view])))
            monkeypatch.setattr(broadcast, "MOST_STREAMS", 0)
            tasks.spawn(coordinators.follow())
            assert not await changed.until(lambda: len(views) > 1, 20)
            assert "its limit of 0 hubs" in coordinators.problem
            monkeypatch.undo()
            await asyncio.sleep(20)
            assert coordinators.view

    run_on_virtual_time(scenario())
