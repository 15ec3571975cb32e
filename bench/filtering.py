"""Measures what kube-proxy's filters cost a hub when every Service has a pool topology, at 1,000 and 10,000 slices."""

from __future__ import annotations

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Coroutine
from pathlib import Path
from typing import NamedTuple

from bench.report import Row, run_part
from kubewire.api.negotiation import Encoding
from kubewire.codec import protobuf
from kubewire.codec.decoding import decode_list
from lab.api import PROTOBUF
from lab.cluster import Cluster, start_cluster
from lab.processes import eventually
from lab.rollout import SLICES_PATH, Rollout
from lab.script import ProgressLog
from lab.site import Hub, start_site
from lab.topology import ANNOTATION, add_node, let_read_nodes, move_node
from lab.usage import cpu_seconds, memory
from lab.watchers import Watcher, list_version, watch_from

_KUBE_PROXY = {"User-Agent": "kube-proxy/v1"}
_POOLS = {name: [f"edge-node-{10 * at + each:03d}" for each in range(10)] for at, name in enumerate(("east", "west"))}
_SLICES, _WRITERS, _LISTS, _UPDATES, _MOVES = 1000, 8, 10, 200, 4
_MOST_GROWTH, _LONGEST_WAIT = 12, 0.05
_ROUNDS = 3


class Costs(NamedTuple):
    """Holds the seconds of the hub's CPU that each kind of work takes."""

    first_list: float
    repeated_list: float
    event: float
    move: float


class Figures(NamedTuple):
    """Holds all that is measured at one number of slices."""

    costs: Costs
    longest_wait: float
    megabytes: float


async def _add_rollout(cluster: Cluster, number: int) -> Rollout:
    namespace = await cluster.create_namespace(f"rollout-{number}")
    names = [f"svc-{each:04d}" for each in range(_SLICES)]

    async def writer() -> None:
        while names:
            metadata = {"name": names.pop(), "annotations": {ANNOTATION: "openyurt.io/nodepool"}}
            body = {"metadata": metadata, "spec": {"clusterIP": "None"}}
            await cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/services", body)

    rollout = Rollout(cluster.admin, namespace, seed=number)
    await asyncio.gather(rollout.create(), *(writer() for _ in range(_WRITERS)))
    return rollout


async def _list(hub: Hub, path: str, headers: dict[str, str]) -> bytes:
    reply = await hub.api.get(
        f"{path}?resourceVersion=0", {"Accept": PROTOBUF, "Accept-Encoding": "identity"} | headers
    )
    return reply.body if reply.status == 200 else b""


def _naming_a_pool(listed: bytes) -> int:
    """Returns how many slices kube-proxy must be sent again when its node changes pool."""
    members = {name.encode() for names in _POOLS.values() for name in names}
    slices = (protobuf.parse("EndpointSlice", item) for item in decode_list(listed, Encoding.PROTOBUF).items)
    return sum(any(each.nodeName in members for each in found.endpoints) for found in slices)


async def _cpu(hub: Hub, work: Awaitable[object]) -> float:
    before = cpu_seconds(hub.process.pid)
    await work
    return cpu_seconds(hub.process.pid) - before


async def _longest_wait(hub: Hub, work: Coroutine[None, None, None]) -> float:
    """Returns the longest wait of another client during `work`. It asks again a millisecond after each answer."""
    longest = 0.0
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(work)
        while not running.done():
            began = time.monotonic()
            if not await hub.is_ready():
                raise RuntimeError("the hub is not ready")
            longest = max(longest, time.monotonic() - began)
            await asyncio.sleep(0.001)
    return longest


async def _figures(hub: Hub, rollout: Rollout) -> Figures:
    cluster, pools = hub.cluster, list(_POOLS)
    await add_node(cluster, hub.name, pools[0])
    await let_read_nodes(cluster, hub.name)
    await hub.start()
    await eventually(lambda: _list(hub, "/api/v1/services", {}), "the Services' mirror", 300)
    whole = await eventually(lambda: _list(hub, SLICES_PATH, {}), "the slices' mirror", 300)
    await hub.cache_saved()
    unfiltered = memory(hub.process.pid)

    async def lists(count: int) -> None:
        for _ in range(count):
            if not len(whole) / 20 < len(await _list(hub, SLICES_PATH, _KUBE_PROXY)) < len(whole) / 2:
                raise RuntimeError("a list was refused, or not filtered")

    first = await _cpu(hub, lists(1))
    await hub.cache_saved()
    repeated, megabytes = await _cpu(hub, lists(_LISTS)) / _LISTS, memory(hub.process.pid) - unfiltered

    made_at = await list_version(hub.api, rollout.path, PROTOBUF)

    async def later_version() -> str:
        version = await list_version(hub.api, rollout.path, PROTOBUF)
        return "" if version == made_at else version

    await rollout.update(1)  # a watch from the version at which the view was made is sent all of it again
    target = watch_from(SLICES_PATH, await eventually(later_version, "the hub to have the update"))
    async with Watcher(hub.api, target, PROTOBUF, _KUBE_PROXY, keep=False) as watcher:

        async def then_events(count: int, cause: Awaitable[object]) -> None:
            had = len(watcher.digests)
            await cause
            await watcher.wait_for(had + count, 300)

        event = await _cpu(hub, then_events(_UPDATES, rollout.update(_UPDATES))) / _UPDATES
        moved = _naming_a_pool(await _list(hub, SLICES_PATH, {}))
        await hub.cache_saved()

        async def moves() -> None:
            for _ in range(_MOVES):
                pools.reverse()
                await then_events(moved, move_node(cluster, hub.name, pools[0]))

        move, wait = await _cpu(hub, moves()) / _MOVES, await _longest_wait(hub, moves())
    await hub.process.stop()
    await cluster.admin.write("DELETE", f"/api/v1/nodes/{hub.name}")
    return Figures(Costs(first, repeated, event, move), wait, megabytes)


def _median(rounds: list[Figures]) -> Figures:
    """Returns the medians of several hubs. Each makes its first list only once, and one sample can be out by half."""
    costs, waits, megabytes = zip(*rounds, strict=True)
    typical = Costs(*map(statistics.median, zip(*costs, strict=True)))
    return Figures(typical, statistics.median(waits), statistics.median(megabytes))


def _rows(few: Figures, many: Figures) -> list[Row]:
    names = ("the first filtered list", "a repeated filtered list", "a filtered event", "a move to another pool")
    rows = [
        Row(
            f"CPU for {name}, 1,000 and 10,000 slices",
            f"{small * 1000:.1f} and {large * 1000:.1f} ms ({large / small:.1f} times)",
            f"at most {_MOST_GROWTH} times",
            large <= _MOST_GROWTH * small,
        )
        for name, small, large in zip(names, few.costs, many.costs, strict=True)
    ]
    waits, met = (
        f"{few.longest_wait * 1000:.0f} and {many.longest_wait * 1000:.0f} ms",
        many.longest_wait < _LONGEST_WAIT,
    )
    return [
        *rows,
        Row("Another client's longest wait during a move", waits, f"under {_LONGEST_WAIT * 1000:.0f} ms", met),
        Row("Memory that the filtered view adds", f"{few.megabytes:.1f} and {many.megabytes:.1f} MB"),
    ]


async def measure(folder: Path, log: ProgressLog) -> list[Row]:
    figures: list[Figures] = []
    rollouts: list[Rollout] = []
    async with start_cluster(folder / "filtering") as cluster, start_site(cluster, "edge") as site:
        for pool, names in _POOLS.items():
            await asyncio.gather(*(add_node(cluster, name, pool) for name in names))
        for size in (1, 10):
            while len(rollouts) < size:
                log.say(f"Filtering: creating Services and slices, up to {(len(rollouts) + 1) * _SLICES:,}")
                rollouts.append(await _add_rollout(cluster, len(rollouts)))
            log.say(f"Filtering {size * _SLICES:,} slices")
            hubs = [await site.make_hub(f"hub-{size}-{number}") for number in range(_ROUNDS)]
            figures.append(_median([await _figures(hub, rollouts[0]) for hub in hubs]))
    return _rows(*figures)


if __name__ == "__main__":
    sys.exit(run_part(measure))
