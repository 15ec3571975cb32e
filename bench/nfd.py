"""Measures `nfd-agent aggregate` with 50 and 5,000 nodes: the delay to lift a label, CPU for a change, and memory."""

from __future__ import annotations

import asyncio
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kubewire.api.resources import NODES
from kubewire.runtime.program import print_table
from lab.cluster import Cluster, start_cluster
from lab.fleet import Member, add_node, agents_in, define_kinds, relabel
from lab.processes import eventually
from lab.script import run_script
from lab.usage import cpu_seconds, peak_memory

_SIZES = (50, 5000)
_CHANGES = 200
_PREFIX = "node.clusternet.io/"
_ANY = "any.example.com/"
_MOST_SECONDS, _MOST_MEGABYTES, _MOST_GROWTH = 2.0, 200, 1.5


@dataclass(frozen=True)
class Figures:
    """Holds all that is measured at one number of nodes."""

    delays: list[float]
    cpu_for_a_change: float
    peak_megabytes: float
    lifted: int


def _labels(number: int) -> dict[str, str]:
    """Returns 20 labels common to all nodes, 60 that are not lifted, and the worst two: a unique value and key."""
    labels = {f"{_PREFIX}feature-{each}": "true" for each in range(20)}
    labels |= {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{each}": "true" for each in range(60)}
    return labels | {f"{_PREFIX}serial": f"serial-{number}", f"{_PREFIX}only-{number}": "true"}


async def _grow(child: Cluster, numbers: range) -> None:
    for first in numbers[::10]:
        await asyncio.gather(*(add_node(child, f"node-{each}", _labels(each)) for each in range(first, first + 10)))


async def _lift(child: Cluster, member: Member, node: int, value: str) -> float:
    """Labels a node, and returns the seconds from before that patch until the parent serves the label."""
    began = time.monotonic()
    await relabel(child, f"{NODES.path}/node-{node}", {f"{_ANY}fpga-{value}": "true", f"{_PREFIX}serial": value})
    while f"{_ANY}fpga-{value}" not in await member.labels():
        if time.monotonic() > began + 60:
            raise TimeoutError("a label was not lifted")
        await asyncio.sleep(0.005)
    return time.monotonic() - began


async def _measure(child: Cluster, parent: Cluster, nodes: int) -> Figures:
    member = Member(parent, await parent.create_namespace(f"of-{nodes}"))
    await member.create()
    async with agents_in(child.folder) as agents:
        clusters = member.flags(child.admin_kubeconfig, parent.admin_kubeconfig)
        agent = await agents.start("aggregate", *clusters, f"--labels-aggregate-prefix={_PREFIX},{_ANY}=any")
        lifted = len(await eventually(member.labels, "the first labels", timeout=300))
        before = cpu_seconds(agent.process.pid)
        delays = [await _lift(child, member, change % 50, f"{nodes}-{change}") for change in range(_CHANGES)]
        spent = cpu_seconds(agent.process.pid) - before
        # A second list, while the first is still held, is when it needs the most memory.
        await child.restart_apiserver()

        async def listed_again() -> bool:
            return await agent.api.metric("nfd_agent_lists_total", view="nodes") > 1

        await eventually(listed_again, "the second list", timeout=300)
        peak = peak_memory(agent.process.pid)
    for node in range(50):
        added = {f"{_ANY}fpga-{nodes}-{change}": None for change in range(node, _CHANGES, 50)}
        await relabel(child, f"{NODES.path}/node-{node}", added)
    return Figures(delays, spent / _CHANGES, peak, lifted)


async def _bench(folder: Path) -> bool:
    figures = {}
    async with start_cluster(folder / "parent") as parent, start_cluster(folder / "child") as child:
        await define_kinds(parent)
        for had, nodes in zip((0, *_SIZES), _SIZES, strict=False):
            print(f"Measuring with {nodes} nodes ...", file=sys.stderr)
            await _grow(child, range(had, nodes))
            figures[nodes] = await _measure(child, parent, nodes)
    rows = [
        (
            nodes,
            each.lifted,
            f"{statistics.median(each.delays):.3f} s",
            f"{max(each.delays):.3f} s",
            f"{each.cpu_for_a_change * 1000:.2f} ms",
            f"{each.peak_megabytes:.0f} MB",
        )
        for nodes, each in figures.items()
    ]
    print_table([("NODES", "COMMON LABELS", "MEDIAN DELAY", "LONGEST DELAY", "CPU FOR A CHANGE", "PEAK MEMORY"), *rows])
    small, large = figures.values()
    growth = large.cpu_for_a_change / small.cpu_for_a_change
    print(f"\n{_SIZES[1] // _SIZES[0]} times the nodes take {growth:.2f} times the CPU for a change.")
    prompt = max(small.delays + large.delays) < _MOST_SECONDS
    return prompt and growth < _MOST_GROWTH and large.peak_megabytes < _MOST_MEGABYTES


if __name__ == "__main__":
    sys.exit(run_script(_bench))
