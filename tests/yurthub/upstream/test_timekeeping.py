import asyncio
import json

from kubewire.runtime.clock import Clock
from kubewire.runtime.tasks import TaskOwner, now
from tests.support.virtual_time import run_on_virtual_time
from yurthub.upstream.timekeeping import Timekeeper


def test_the_time_is_saved_hourly_when_an_outage_begins_and_every_ten_minutes_in_it(tmp_path):
    async def run():
        clock, tasks = Clock(wall=lambda: 0, uptime=now), TaskOwner()
        keeper = Timekeeper(tmp_path, clock)
        clock.set(start := 1_800_000_000)
        tasks.spawn(keeper.run())

        async def saved_after(seconds):
            await asyncio.sleep(seconds)
            return round(json.loads((tmp_path / "time.json").read_text())["reached"] - start, -1)

        assert [await saved_after(3500), await saved_after(500)] == [0, 3600]
        keeper.is_offline = lambda: True
        assert [await saved_after(5), await saved_after(700)] == [4000, 4600]
        await tasks.close()

    run_on_virtual_time(run())
