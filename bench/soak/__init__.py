"""Checks that hubs, coordinator and gateway stay the same size under churn and faults.

`python -m bench.soak [MINUTES]` runs for thirty minutes, or that many. Each round has the same faults under new
names, then checks the watchers, fills the histories, comes to rest, and takes a reading.

`pool` runs the programs and their faults, `churn` is the workload, `informers` are the long-lived clients, and
`flatness` judges the readings.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

from bench.report import Row
from bench.soak.churn import FILTERED, PATIENCE, Churn
from bench.soak.flatness import FEWEST_ROUNDS, Reading, judge
from bench.soak.informers import Informer, state_at
from bench.soak.pool import Pool
from kubewire.runtime.tasks import TaskOwner
from lab.api import Api
from lab.cluster import start_cluster
from lab.processes import eventually
from lab.rollout import SLICES_PATH, Rollout
from lab.script import ProgressLog
from lab.site import start_site

_ROUND_SECONDS = 90


async def _converge(admin: Api, informers: Sequence[Informer]) -> bool:
    truth = {path: (await state_at(admin, path))[0] for path in {each.path for each in informers}}
    try:
        await eventually(lambda: all(each.state == truth[each.path] for each in informers), "watchers", PATIENCE / 2)
    except TimeoutError:
        return False
    return True


async def measure(folder: Path, log: ProgressLog, minutes: float = 30) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "soak") as site:
        log.say("Starting three hubs, two coordinators and two gateways")
        pool, tasks = Pool(site), TaskOwner()
        await Rollout(cluster.admin, await cluster.create_namespace("rollout"), large=2, small=48).create()
        await pool.start()
        churn = Churn(cluster.admin, pool.hubs)
        caller = await churn.prepare()
        reads = [
            (SLICES_PATH, {}),
            (SLICES_PATH, FILTERED),
            ("/api/v1/services", FILTERED),
            ("/api/v1/secrets", caller),
        ]
        informers = [Informer(hub.api, path, headers) for hub in pool.hubs for path, headers in reads]
        site.on_close(tasks.close)
        for informer in informers:
            tasks.spawn(informer.run())
        began, converged = time.monotonic(), 0
        rounds: list[dict[str, Reading]] = []
        while time.monotonic() < began + minutes * 60 or len(rounds) < FEWEST_ROUNDS:
            async with churn.going_on():
                await pool.go_through_faults()
            # Before the filling too: a watcher that it outruns lists again, which would make up for a lost event.
            after_faults = await _converge(cluster.admin, informers)
            await churn.fill_histories()
            converged += await _converge(cluster.admin, informers) and after_faults
            await pool.settled(site.coordinator_port)
            rounds.append(await pool.read())
            figures = "  ".join(
                f"{each.memory:.1f}/{each.tasks:.0f}/{each.descriptors:.0f}" for each in rounds[-1].values()
            )
            log.say(f"Round {len(rounds)}, MB/tasks/descriptors: {figures}")
            await asyncio.sleep(began + len(rounds) * _ROUND_SECONDS - time.monotonic())
        backwards, events = sum(each.backwards for each in informers), sum(each.events for each in informers)
        relists = sum(max(each.lists - 1, 0) for each in informers)
        bugs = sum(path.read_text().count("Traceback") for path in site.folder.glob("**/*.log"))
        served, asked = churn.answers[True], churn.answers.total()
        return [
            Row("A soak", f"{(time.monotonic() - began) / 60:.0f} minutes, {len(rounds)} rounds of faults"),
            *(row for name in pool.judged for row in judge(f"  {name}", [each[name] for each in rounds])),
            Row("  Rounds after which all watchers held the truth", str(converged), "all", converged == len(rounds)),
            Row("  Events that went backwards", f"{backwards} of {events:,}", "none", not backwards),
            Row(f"  Lists by the {len(informers)} watchers after their first", str(relists)),
            Row(
                "  Passing clients' requests that succeeded", f"{served:,} of {asked:,}", "a third", served > asked / 3
            ),
            Row("  Tracebacks in the logs", str(bugs), "none", not bugs),
        ]
