"""Measures how soon a real kube-proxy's rules follow a change to a Service's topology."""

from __future__ import annotations

import sys
import time
from pathlib import Path

from kubewire.runtime.program import print_table
from lab.cluster import start_cluster
from lab.node import start_node
from lab.script import run_script
from lab.site import start_site
from lab.topology import Topology

_RUNS, _TARGET = 5, 2


async def _bench(folder: Path) -> bool:
    figures: dict[str, list[float]] = {}
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        await cluster.start_controllers()
        topology = Topology(cluster, await start_node(site, "a"))
        await topology.set_up()
        for run in range(1, _RUNS + 1):
            print(f"Three changes of topology: run {run} of {_RUNS}", flush=True)
            async for name, wanted in topology.steps():
                began = time.monotonic()
                await topology.rules_become(wanted)
                figures.setdefault(name, []).append(time.monotonic() - began)
    rows = [(name, f"{min(runs):.2f} to {max(runs):.2f} s", _TARGET) for name, runs in figures.items()]
    print_table([("", "RULES CHANGED AFTER", "TARGET"), *rows])
    return all(max(runs) <= _TARGET for runs in figures.values())


if __name__ == "__main__":
    sys.exit(run_script(_bench))
