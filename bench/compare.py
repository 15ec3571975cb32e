"""Puts the same loads on each contender in turn, against one apiserver."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from bench import load
from bench.contenders import DIRECT, Contender, NodeServer
from bench.figures import Figures, Measure
from lab.api import JSON, PROTOBUF, Api
from lab.cluster import Cluster, start_cluster
from lab.comparison import Arrangement, measure
from lab.processes import eventually
from lab.rollout import Rollout
from lab.script import ProgressLog
from lab.usage import memory, peak_memory

_NODES, _WATCHERS, _ROUNDS = 10, 100, 3
_SAVE_SECONDS = 5
_COLLECT_SECONDS = 150  # Go collects an idle heap every two minutes
_START_SECONDS = 20
_LISTS = {
    Measure.LISTS: (PROTOBUF, "identity"),
    Measure.GZIP_LISTS: (PROTOBUF, "gzip"),
    Measure.JSON_LISTS: (JSON, "identity"),
}

Found = dict[Measure, float]


async def link_bytes(cluster: Cluster, rollout: Rollout, contender: Contender) -> Found:
    async with contender.nodes(cluster, _NODES, linked=True) as nodes:
        seen = Arrangement(contender.name, [(each.api, PROTOBUF) for each in nodes.servers] * 2, nodes.links)
        before, size = seen.bytes, await load.read_list(cluster.admin)
        await asyncio.gather(*(load.fill(each.api, size) for each in nodes.servers))
        first_lists = seen.bytes - before
        await measure(cluster.admin, rollout, [seen])
    return {
        # With no proxy, the first lists are the clients' own, and `measure` has counted those.
        Measure.LIST_BYTES: (seen.list_bytes + (0 if contender is DIRECT else first_lists)) / 1e6,
        Measure.UPDATE_BYTES: seen.update_bytes / 1e6,
        Measure.EXACT: seen.exact,
    }


async def _delays(cloud: Api, api: Api, rollout: Rollout) -> Found:
    delays = await load.event_delays(cloud, api, rollout, 1000, 50)
    return {
        Measure.DELAY_P50: load.percentile(delays, 50) * 1e3,
        Measure.DELAY_P99: load.percentile(delays, 99) * 1e3,
        Measure.GET: (await load.added_to_get(cloud, [api]))[0] * 1e3,
    }


async def speed(cluster: Cluster, rollout: Rollout, contender: Contender) -> Found:
    """Measures lists, events and GETs at the second of two nodes, which in a pool is the follower."""
    found: Found = {}
    async with contender.nodes(cluster, 2, linked=False) as nodes:
        server, cloud = nodes.servers[-1], cluster.client(cluster.node_identity("direct"))
        await load.fill(server.api, await load.read_list(cloud))
        for name, form in _LISTS.items():
            found[name] = statistics.median(
                [await load.lists_a_second(cloud, server.api, *form) for _ in range(_ROUNDS)]
            )
        found[Measure.EVENT_CPU] = (
            await load.cpu_for_events(server, rollout, _WATCHERS, 200, 20) / _WATCHERS / 200 * 1e6
        )
        if contender is not DIRECT:
            rounds = [await _delays(cloud, server.api, rollout) for _ in range(_ROUNDS)]
            found |= {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return found


async def _use(servers: Sequence[NodeServer], size: int) -> None:
    for server in servers:
        await load.fill(server.api, size)
        (await server.api.get(load.PROXIED)).checked()


async def _first_answer(server: NodeServer, size: int) -> float:
    await server.process.kill()
    began = time.monotonic()
    await server.process.start(wait=False)
    try:
        await eventually(lambda: load.lists_all(server.api, size), "an answer", _START_SECONDS, longest_pause=0.01)
    except TimeoutError:
        return float("inf")
    return time.monotonic() - began


async def footprint(cluster: Cluster, rollout: Rollout, contender: Contender) -> Found:
    """Measures memory, as the larger of two nodes', and the time from a start with no cloud to the first list."""
    size = await load.read_list(cluster.admin)
    async with contender.nodes(cluster, 2, linked=True) as nodes:
        await _use(nodes.servers, size)
        await asyncio.sleep(_SAVE_SECONDS)
        found = {Measure.MEMORY: max(memory(each.process.pid) for each in nodes.servers)}
        for link in nodes.links:
            await link.cut()
        await nodes.servers[0].process.kill()  # so that the answer comes from the disk, not a neighbour
        starts = [await _first_answer(nodes.servers[-1], size)]
        while len(starts) < _ROUNDS and starts[0] < _START_SECONDS:
            starts.append(await _first_answer(nodes.servers[-1], size))
        return found | {Measure.START: statistics.median(starts)}


async def large_footprints(cluster: Cluster, contenders: Sequence[Contender]) -> list[Found]:
    """Measures memory with 10,000 slices. All contenders run at once, so that they share the wait."""
    await Rollout(cluster.admin, await cluster.create_namespace("more"), large=90, small=8910).create()
    size, pids = await load.read_list(cluster.admin), []
    async with AsyncExitStack() as stack:
        for contender in contenders:
            nodes = await stack.enter_async_context(contender.nodes(cluster, 2, linked=False))
            await _use(nodes.servers, size)
            pids.append([each.process.pid for each in nodes.servers])
        await asyncio.sleep(_COLLECT_SECONDS)
        return [
            {Measure.LARGE_MEMORY: max(map(memory, each)), Measure.LARGE_PEAK: max(map(peak_memory, each))}
            for each in pids
        ]


async def compare(folder: Path, log: ProgressLog, contenders: Sequence[Contender]) -> Figures:
    figures: Figures = {each.name: {} for each in contenders}
    proxies = [each for each in contenders if each is not DIRECT]
    steps = [
        *((link_bytes, each, f"bytes on the links of {_NODES} nodes") for each in contenders),
        *((speed, each, "lists, events and a proxied GET") for each in contenders),
        *((footprint, each, "memory, and a start with no cloud") for each in proxies),
    ]
    count = len(steps) + 1
    log.say("Starting etcd and kube-apiserver, and creating 1,000 EndpointSlices")
    async with start_cluster(folder) as cluster:
        await load.allow_proxied(cluster)
        rollout = Rollout(cluster.admin, await cluster.create_namespace("rollout"))
        await rollout.create()
        for number, (stage, contender, what) in enumerate(steps, 1):
            log.say(f"{number} of {count}. {contender.name}: {what}")
            figures[contender.name] |= await stage(cluster, rollout, contender)
        log.say(f"{count} of {count}. Memory with 10,000 slices, after {_COLLECT_SECONDS} s at rest")
        for contender, found in zip(proxies, await large_footprints(cluster, proxies), strict=True):
            figures[contender.name] |= found
    return figures
