"""`make demo`: three hubs serve their clients from a single list and watch on the cloud."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable
from pathlib import Path

from kubewire.runtime.program import print_table
from lab.api import JSON, PROTOBUF
from lab.cluster import start_cluster
from lab.comparison import Arrangement, direct, measure, through
from lab.gateway import start_gateway
from lab.programs import program
from lab.rollout import Rollout
from lab.script import ProgressLog, run_script
from lab.site import Hub, start_site

_NODES = ("a", "b", "c")
_COUNT = 1000


class _CountingLog(ProgressLog):
    """Adds a counter to the progress log, for steps that repeat a thousand times."""

    def counting(self, what: str) -> Callable[[int], None]:
        def progress(done: int) -> None:
            if done % (10 if sys.stdout.isatty() else 250) == 0:
                self.say(f"  {what}: {done} of {_COUNT}", end="\r" if sys.stdout.isatty() and done < _COUNT else "\n")

        return progress


async def _demo(folder: Path) -> bool:
    await program("kube-apiserver")
    log = _CountingLog()
    log.say("Starting etcd and kube-apiserver")
    async with (
        start_cluster(folder) as cluster,
        start_site(cluster, "shop") as pooled,
        start_site(cluster, "alone") as unpooled,
        start_site(cluster, "far") as distant,
    ):
        log.say("Creating the rollout: 10 EndpointSlices of 100 endpoints and 990 of 10")
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create(log.counting("slices"))

        log.say("Starting a coordinator with three hubs, and for comparison three hubs without one")
        pool = await pooled.start_pool(_NODES)
        alone = await asyncio.gather(*(unpooled.add_hub(node) for node in _NODES))
        log.say(f"  {pool[0].name} leads the pool")
        log.say("Starting a gateway beside the apiserver, and a second pool that reads through it")
        route = await (await start_gateway(distant)).add_route()
        with_gateway = await distant.start_pool(_NODES, *route.flags)

        arrangements = [
            await direct(unpooled, "One protobuf watcher, direct", 1, [PROTOBUF]),
            await direct(unpooled, "Three nodes, no hubs", len(_NODES), [PROTOBUF, JSON]),
            through(alone, "Three hubs, no pool"),
            through(pool, "Three hubs in a pool"),
            through(with_gateway, "The same, with the gateway", [route.link]),
        ]
        log.say("Each node has a protobuf and a JSON client. They list, and watch while endpoints are replaced")
        await measure(cluster.admin, rollout, arrangements, _COUNT, log.counting("updates"))
        _print_bytes(arrangements)
        await _print_pool(pool)
    log.say("Every process has been stopped")
    return all(each.exact == len(each.clients) for each in arrangements)


def _print_bytes(arrangements: list[Arrangement]) -> None:
    print("\nBytes on all links together (TCP payload in both directions, TLS included):\n")
    rows = [
        (
            each.name,
            f"{each.list_bytes / 1e6:5.2f} MB",
            f"{each.update_bytes / 1e6:6.2f} MB",
            f"{each.update_bytes / arrangements[0].update_bytes:6.3f} x",
            f"{each.exact} of {len(each.clients)}",
        )
        for each in arrangements
    ]
    print_table([("", "LISTS", "UPDATES", "VS ONE WATCHER", "WATCHERS WITH EXACT EVENTS"), *rows])


async def _print_pool(pool: list[Hub]) -> None:
    print("\nThe pool's EndpointSlice requests, from the apiserver's audit log:\n")
    rows = []
    for hub in pool:
        status = await hub.status()
        counts = [len(hub.cloud_requests(verb, "endpointslices")) for verb in ("list", "watch")]
        rows.append((hub.name, status["role"], *(each["source"] for each in status["resources"].values()), *counts))
    print_table([("HUB", "ROLE", "READS FROM", "LISTS", "WATCHES"), *rows])
    print()


if __name__ == "__main__":
    sys.exit(run_script(_demo))
