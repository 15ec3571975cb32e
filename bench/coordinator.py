"""Measures what one coordinator costs as its pool grows, and whether each of its hubs gets every event.

`python -m bench.coordinator [HUBS...]` measures with 100 and 500 simulated followers, or with those numbers.

The pool is *idle* while no endpoint changes. Even then each hub reports every 2 s, and watches Services, EndpointSlices
and Nodes. Each Node reports its status every 5 minutes, and each second one node's pods change.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from bench.report import Row, run_part
from kubewire import limits
from kubewire.runtime.tasks import TaskOwner
from lab import many_sites, usage
from lab.api import PROTOBUF, Api
from lab.cluster import start_cluster
from lab.followers import FollowerResult
from lab.processes import eventually, spawn
from lab.rollout import SLICES, SLICES_PATH, Rollout
from lab.script import ProgressLog
from lab.simulated_fleet import for_each
from lab.site import Site, start_site
from lab.topology import let_read_nodes
from lab.watchers import Watcher, list_version, watch_from

_UPDATES_A_SECOND, _SECONDS = 10, 30
_UPDATES = _UPDATES_A_SECOND * _SECONDS
_SIZES = (100, 500)
_EVENT_BYTES = 13_000
_IDLE_SECONDS, _NODE_REPORT_SECONDS = 20, 300
_TARGET_HUBS, _IDLE_CPU, _IDLE_MEMORY = 500, 0.10, 300
_KEPT_UP = 0.95
_SLOWEST_RATE = _KEPT_UP * _UPDATES_A_SECOND


async def _report_nodes(admin: Api, nodes: Sequence[str], reported: list[float]) -> None:
    for node in itertools.cycle(nodes):
        await asyncio.gather(
            many_sites.report(admin, node, time.time()), asyncio.sleep(_NODE_REPORT_SECONDS / len(nodes))
        )
        reported.append(time.monotonic())


async def _with_followers(site: Site, rollout: Rollout, count: int) -> list[Row]:
    admin, pid, pipe = site.cluster.admin, site.coordinator.pid, asyncio.subprocess.PIPE
    folders = [site.pki / "nodes" / site.node_name(str(number)) for number in range(count)]
    command = (sys.executable, "-m", "lab.followers", site.coordinator_url, _UPDATES, *folders)
    at_start = usage.cpu_seconds(pid)
    followers = await spawn(*command, stdin=pipe, stdout=pipe, cwd=Path(__file__).parent.parent)
    assert followers.stdout
    if not await followers.stdout.readline():
        raise RuntimeError("the followers could not join")
    await asyncio.sleep(3)  # for their reports to settle
    joined, joined_at, kubelets, reported = usage.cpu_seconds(pid), time.monotonic(), TaskOwner(), list[float]()
    kubelets.spawn(_report_nodes(admin, [each.name for each in folders], reported))
    await asyncio.sleep(_IDLE_SECONDS)
    await kubelets.close()
    idle_until = time.monotonic()
    idle, idle_memory = (usage.cpu_seconds(pid) - joined) / (idle_until - joined_at), usage.memory(pid)

    target = watch_from(SLICES_PATH, await list_version(admin, SLICES_PATH, PROTOBUF))
    async with Watcher(admin, target, PROTOBUF, keep=False) as truth:
        began, before = time.monotonic(), usage.cpu_seconds(pid)
        for number in range(1, _UPDATES + 1):
            await rollout.update(1)
            await asyncio.sleep(began + number / _UPDATES_A_SECOND - time.monotonic())
        seconds, cpu, memory = time.monotonic() - began, usage.cpu_seconds(pid) - before, usage.memory(pid)
        members = len((await site.coordinator_client().read("/pool/v1/status"))["members"]) - 1
        await truth.wait_for(_UPDATES)
    results = msgspec.json.decode((await followers.communicate(b"\n"))[0], type=list[FollowerResult])

    digest, rate = hashlib.sha256(b"".join(truth.digests)).digest(), _UPDATES / seconds
    exact = sum(each.digest == digest for each in results)
    informed = sum(each.neighbours == count for each in results)
    delays = [late - due for each in results for due, late in zip(truth.times, each.times, strict=False)]
    # A coordinator that fell behind would look cheap.
    in_time = sum(at <= began + seconds for each in results for at in each.times) / (count * _UPDATES)
    fed = sum(sum(at <= idle_until for at in each.node_times) >= _KEPT_UP * len(reported) > 0 for each in results)
    has_target = count <= _TARGET_HUBS
    centiles = statistics.quantiles(delays, n=100)
    return [
        Row(f"One coordinator, {count} hubs: those that got every event", str(exact), "all", exact == count),
        Row("  updates a second", f"{rate:.1f}", str(_UPDATES_A_SECOND), rate >= _SLOWEST_RATE),
        Row("  members at the end", str(members), "all", members >= count),
        Row("  hubs that heard of every node's pods", str(informed), "all", informed == count),
        Row("  calls that were made again", str(sum(each.failures for each in results))),
        Row("  delay behind a direct watcher", f"p50 {centiles[49] * 1e3:.0f} ms, p99 {centiles[98] * 1e3:.0f} ms"),
        Row("  deliveries made while its CPU was counted", f"{in_time:.1%}", f"{_KEPT_UP:.0%}", in_time >= _KEPT_UP),
        Row("  its CPU", f"{cpu / seconds:.0%} of a core"),
        Row("  its CPU for a hub's joining and lists", f"{(joined - at_start) / count * 1e3:.0f} ms"),
        Row("  its memory", f"{memory:.0f} MB; {usage.peak_memory(pid):.0f} at the most"),
        Row("  idle: hubs that kept up with the Nodes' reports", str(fed), "all", fed == count),
        Row(
            "  idle: its CPU",
            f"{idle:.1%} of a core",
            f"{_IDLE_CPU:.0%}" * has_target,
            idle <= _IDLE_CPU or not has_target,
        ),
        Row(
            "  idle: its memory",
            f"{idle_memory:.0f} MB",
            f"{_IDLE_MEMORY} MB" * has_target,
            idle_memory <= _IDLE_MEMORY or not has_target,
        ),
    ]


async def measure(folder: Path, log: ProgressLog, sizes: Sequence[int] = _SIZES) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "large") as site:
        log.say("Creating the rollout, and filling the coordinator's history")
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create()
        await site.issue_certificates(*map(str, range(max(sizes))))
        nodes = [site.node_name(str(number)) for number in range(max(sizes))]
        await for_each(nodes, lambda node: many_sites.add_node(cluster.admin, node, site.pool))
        await let_read_nodes(cluster, site.node_name("leader"))
        (leader,) = await site.start_pool(["leader"])
        for path in ("/api/v1/services", SLICES_PATH, many_sites.NODES):
            await list_version(leader.api, path, PROTOBUF)
        await leader.reads_from(SLICES, "cloud")
        await rollout.update(limits.HISTORY // _EVENT_BYTES)
        # A follower that joined before the last of these had arrived would have more events than the others.
        latest = max(
            int(each["metadata"]["resourceVersion"]) for each in (await cluster.admin.read(SLICES_PATH))["items"]
        )
        coordinator = site.coordinator_client()

        async def is_published() -> bool:
            return bool((await coordinator.read("/pool/v1/view"))["heads"][SLICES]["version"] >= latest)

        await eventually(is_published, "the leader to publish the updates", 300)
        rows = [Row("A coordinator's memory with its history full", f"{usage.memory(site.coordinator.pid):.0f} MB")]
        for count in sizes:
            log.say(f"{count} followers join, and are sent {_UPDATES} updates")
            rows += await _with_followers(site, rollout, count)
        return rows


if __name__ == "__main__":
    sys.exit(run_part(partial(measure, sizes=[int(each) for each in sys.argv[1:]] or _SIZES)))
