"""Simulates many follower hubs in one process, to put load on a coordinator.

`python -m lab.followers URL EVENTS FOLDER...` takes a folder of pool certificates for each. It prints a line when
all of them watch. At the end of its input it waits for their events, and prints a `FollowerResult` for each.
"""

from __future__ import annotations

import asyncio
import hashlib
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from kubewire.api.resources import ENDPOINT_SLICES, NODES, SERVICES, Resource
from kubewire.codec.decoding import decode_event, decode_list, item_stamp
from kubewire.codec.framing import Framer
from kubewire.errors import PEER_ERRORS
from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually
from lab.usage import allow_many_sockets
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.pod_reports import PodReport, PodReportUpdate, PodState
from poolapi.protocol import ImagePort, MemberReport, PoolView
from poolapi.stream import News

PODS = 20
_PERIOD = 2.0
_JOINING_AT_ONCE = 4
_PATIENCE = 300
_READ = (ENDPOINT_SLICES, SERVICES, NODES)


class FollowerResult(msgspec.Struct):
    """Sums up what one simulated follower received."""

    digest: bytes
    """A digest of the digests of its EndpointSlice events, which are made as `lab.watchers.Watcher` makes them."""
    times: list[float]
    node_times: list[float]
    """When each event of a Node arrived."""
    neighbours: int
    """How many of the simulated followers it has had a pod report from."""
    failures: int
    """How many calls it had to make again."""


class _UndecodedUpdate(PodReportUpdate, frozen=True):
    """Leaves the pod reports undecoded. Decoding them for every follower would make this process the bottleneck."""

    statements: dict[str, msgspec.Raw]  # type: ignore[assignment]


class _UndecodedNews(News, frozen=True):
    pods: _UndecodedUpdate | None = None


class Follower:
    """Makes the calls that a hub makes to its coordinator, but keeps a digest of the events in place of a mirror."""

    def __init__(self, url: str, folder: Path, pool: frozenset[str]) -> None:
        self._client, self._name, self._pool = PoolClient(url, PoolCredential.load(folder)), folder.name, pool
        self._view: PoolView | None = None
        self._neighbours: set[str] = set()
        self._versions: dict[Resource, int] = {}
        self._last_frame: dict[Resource, bytes] = {}
        self._watching: set[Resource] = set()
        self._digest, self.times, self._failures = hashlib.sha256(), list[float](), 0
        self._node_times: list[float] = []
        self._image_port = ImagePort("192.168.1.10", 10274, hashlib.sha256(folder.name.encode()).hexdigest())

    def result(self) -> FollowerResult:
        neighbours = len(self._neighbours & self._pool)
        return FollowerResult(self._digest.digest(), self.times, self._node_times, neighbours, self._failures)

    async def join(self, tasks: TaskOwner) -> None:
        for step in (self._follow_view, self._report_membership, self._report_pods, self._follow_pod_reports):
            tasks.spawn(self._repeat(step))
        for read in _READ:
            tasks.spawn(self._repeat(partial(self._read, read)))
        await eventually(lambda: len(self._watching) == len(_READ), f"{self._name} to watch", _PATIENCE)

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await step()
            except PEER_ERRORS as error:
                if not self._failures:
                    print(f"{self._name}: {error}", file=sys.stderr)
                self._failures += 1
                await asyncio.sleep(0.5)

    async def _follow_view(self) -> None:
        self._view = await self._client.view()
        async for view in self._client.views(self._view, _PERIOD, _UndecodedNews):
            self._view = view

    async def _report_membership(self) -> None:
        held = {str(each): self._view.heads[str(each)].epoch for each in self._versions if self._view}
        report = MemberReport(3 * _PERIOD, tuple(map(str, _READ)), True, held=held, image_port=self._image_port)
        await self._client.report(report)
        await asyncio.sleep(_PERIOD)

    async def _report_pods(self) -> None:
        """Reports new pods, at a rate that changes one node's pods each second in the whole pool."""
        uids = [random.randbytes(18).hex() for _ in range(PODS)]
        pods = [PodState(uid, "rollout", uid[:24], (f"10.1.0.{number}",), True) for number, uid in enumerate(uids, 1)]
        await self._client.put_pod_report(PodReport(tuple(pods)))
        await asyncio.sleep(random.expovariate(1 / len(self._pool)))

    async def _follow_pod_reports(self) -> None:
        async for update in self._client.pod_report_updates(streams=True):
            self._neighbours.update(update.statements)

    async def _read(self, read: Resource) -> None:
        """Lists once and then watches. It never lists again, so an event that a resumed watch misses stays lost."""
        head = self._view.heads.get(str(read)) if self._view else None
        if not head:
            await asyncio.sleep(0.1)
            return
        encoding = head.shape.encoding
        if read not in self._versions:
            with await self._client.read(read.path, encoding.value, head.epoch) as reply:
                self._versions[read] = decode_list(await reply.read(), encoding).version
        if last := self._last_frame.get(read):
            self._versions[read] = item_stamp(decode_event(last, encoding, head.shape.type)[1], encoding).version
        target = f"{read.path}?watch=true&allowWatchBookmarks=true&resourceVersion={self._versions[read]}"
        with await self._client.read(target, encoding.value, head.epoch) as reply:
            self._watching.add(read)
            framer = Framer(encoding)
            async for chunk in reply.plain_chunks():
                for frame in framer.feed(chunk):
                    self._last_frame[read] = frame
                    if b"BOOKMARK" in frame[:20]:
                        continue
                    if read == NODES:
                        self._node_times.append(time.monotonic())
                    elif read == ENDPOINT_SLICES:
                        self._digest.update(hashlib.sha256(frame).digest())
                        self.times.append(time.monotonic())


async def _follow(url: str, events: int, folders: list[Path]) -> None:
    pool = frozenset(folder.name for folder in folders)
    followers = [Follower(url, folder, pool) for folder in folders]
    tasks, turns = TaskOwner(), asyncio.Semaphore(_JOINING_AT_ONCE)

    async def join(follower: Follower) -> None:
        async with turns:
            await follower.join(tasks)

    await asyncio.gather(*map(join, followers))
    print("watching", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    try:
        await eventually(lambda: all(len(each.times) >= events for each in followers), "the events", _PATIENCE)
    finally:
        print(msgspec.json.encode([each.result() for each in followers]).decode(), flush=True)
        await tasks.close()


if __name__ == "__main__":
    allow_many_sockets()
    uvloop.run(_follow(sys.argv[1], int(sys.argv[2]), [Path(each) for each in sys.argv[3:]]))
