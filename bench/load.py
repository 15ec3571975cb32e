"""Provides the loads that the benchmarks put on a server, and measures what each costs it."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from bench.contenders import NodeServer
from lab.api import PROTOBUF, Api
from lab.cluster import Cluster
from lab.processes import eventually
from lab.rollout import SLICES_PATH, Rollout
from lab.usage import cpu_seconds
from lab.watchers import Watcher, list_version, watch_from

FIRST_LIST = f"{SLICES_PATH}?limit=500&resourceVersion=0"
"""The list with which an informer starts. A watch cache ignores the limit."""
PROXIED = "/api/v1/namespaces/default/configmaps/proxied"
_READERS, _WHOLE = 2, 0.8


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


async def read_list(api: Api, accept: str = PROTOBUF, coding: str = "identity") -> int:
    """Lists, and returns the size of the body, which is neither kept nor inflated. Returns 0 for a refusal."""
    headers, size = {"Accept": accept, "Accept-Encoding": coding}, 0
    async with await api.open("GET", FIRST_LIST, headers=headers, auto_decompress=False) as response:
        async for piece in response.content.iter_any():
            size += len(piece)
        return size if response.status == 200 else 0


async def lists_all(api: Api, size: int) -> bool:
    """Returns whether a list is nearly the `size` of the apiserver's own. A proxy may leave out managed fields."""
    return await read_list(api) >= size * _WHOLE


async def fill(api: Api, size: int) -> None:
    """Waits for the first whole list. A proxy may refuse lists while its cache fills."""
    await eventually(lambda: lists_all(api, size), "the first whole list", 300)


async def lists_a_second(cloud: Api, api: Api, accept: str, coding: str, seconds: float = 2) -> float:
    inflated = (await api.get(FIRST_LIST, {"Accept": accept, "Accept-Encoding": coding})).checked().body
    if len(inflated) < await read_list(cloud, accept) * _WHOLE:
        raise RuntimeError("a list is shorter than the apiserver's")
    whole, done = await read_list(api, accept, coding), 0
    began = time.monotonic()

    async def reader() -> None:
        nonlocal done
        while time.monotonic() < began + seconds:
            if await read_list(api, accept, coding) < whole * _WHOLE or not whole:
                raise RuntimeError("a list was refused or cut short")
            done += 1

    await asyncio.gather(*(reader() for _ in range(_READERS)))
    return done / (time.monotonic() - began)


@asynccontextmanager
async def watching(apis: Sequence[Api]) -> AsyncIterator[list[Watcher]]:
    """Opens a protobuf watch of all slices through each client."""
    targets = {api: watch_from(SLICES_PATH, await list_version(api, SLICES_PATH, PROTOBUF)) for api in set(apis)}
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Watcher(api, targets[api], PROTOBUF, keep=False)) for api in apis]


async def roll(rollout: Rollout, updates: int, a_second: float, watchers: Sequence[Watcher] = ()) -> None:
    """Makes updates at a steady rate, and waits until the watchers have all of them."""
    began, had = time.monotonic(), [len(each.digests) for each in watchers]
    for number in range(updates):
        await asyncio.sleep(began + number / a_second - time.monotonic())
        await rollout.update(1)
    for each, before in zip(watchers, had, strict=True):
        await each.wait_for(before + updates, 300)


async def cpu_for_events(server: NodeServer, rollout: Rollout, watchers: int, updates: int, a_second: float) -> float:
    """Returns the server's CPU seconds for sending the updates to the watchers, including receiving each one."""
    async with watching([server.api] * watchers) as audience:
        await roll(rollout, 5, a_second, audience)
        before = cpu_seconds(server.process.pid)
        await roll(rollout, updates, a_second, audience)
        return cpu_seconds(server.process.pid) - before


async def event_delays(cloud: Api, api: Api, rollout: Rollout, updates: int, a_second: float) -> list[float]:
    """Returns how much later each event reached this client than a watcher of the apiserver."""
    async with watching([cloud, api]) as (truth, ours):
        await roll(rollout, updates, a_second, [truth, ours])
    return [late - due for due, late in zip(truth.times, ours.times, strict=True)]


async def allow_proxied(cluster: Cluster) -> None:
    for command in (
        "create configmap proxied --from-literal=key=value",
        "create role proxied --verb=get --resource=configmaps --resource-name=proxied",
        "create rolebinding proxied --role=proxied --group=system:nodes",
    ):
        (await cluster.kubectl(*command.split())).checked()


async def added_to_get(cloud: Api, proxies: Sequence[Api], times: int = 500) -> list[float]:
    """Returns the median time that each proxy adds to a GET. The servers take turns, so all meet the same noise."""
    taken: dict[Api, list[float]] = {each: [] for each in (cloud, *proxies)}
    for _ in range(times):
        for each, seconds in taken.items():
            began = time.perf_counter()
            (await each.get(PROXIED, {"Accept": PROTOBUF})).checked()
            seconds.append(time.perf_counter() - began)
    return [statistics.median(taken[each]) - statistics.median(taken[cloud]) for each in proxies]
