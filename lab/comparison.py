"""Watches one rollout through several arrangements at once, and counts the bytes that each puts on its links."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from lab.api import JSON, PROTOBUF, Api
from lab.relay import Relay
from lab.rollout import SLICES_PATH, Rollout
from lab.site import Hub, Site
from lab.watchers import Watcher, list_version, watch_from


@dataclass
class Arrangement:
    """Holds some nodes' clients, the links that their traffic crosses, and what was measured there."""

    name: str
    clients: list[tuple[Api, str]]
    """For each client, its server and the encoding that it asks for."""
    links: list[Relay]
    list_bytes: int = 0
    update_bytes: int = 0
    watchers: list[Watcher] = field(default_factory=list)
    exact: int = 0
    """How many of the watchers saw exactly the apiserver's events."""

    @property
    def bytes(self) -> int:
        return sum(link.bytes for link in self.links)


async def direct(site: Site, name: str, nodes: int, encodings: Sequence[str]) -> Arrangement:
    links = [await site.link() for _ in range(nodes)]
    apis = [site.cluster.client(site.cluster.node_identity("direct"), link.url) for link in links]
    return Arrangement(name, [(api, encoding) for api in apis for encoding in encodings], links)


def through(
    hubs: Sequence[Hub], name: str, more_links: Sequence[Relay] = (), encodings: Sequence[str] = (PROTOBUF, JSON)
) -> Arrangement:
    """Returns an arrangement whose clients use hubs. `more_links` are the hubs' links to a gateway."""
    clients = [(hub.api, encoding) for hub in hubs for encoding in encodings]
    return Arrangement(name, clients, [*(hub.link for hub in hubs), *more_links])


async def measure(
    cloud: Api,
    rollout: Rollout,
    arrangements: Sequence[Arrangement],
    updates: int = 1000,
    progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Has each client list and then watch the updates of a rollout that exists. Fills in the arrangements' figures."""
    async with AsyncExitStack() as stack:

        async def inform(api: Api, encoding: str) -> Watcher:
            target = watch_from(SLICES_PATH, await list_version(api, SLICES_PATH, encoding))
            return await stack.enter_async_context(Watcher(api, target, encoding, keep=False))

        truth = {encoding: await inform(cloud, encoding) for encoding in (PROTOBUF, JSON)}
        for each in arrangements:
            before = each.bytes
            each.watchers = await asyncio.gather(*(inform(*client) for client in each.clients))
            each.list_bytes = each.bytes - before

        starts = [each.bytes for each in arrangements]
        await rollout.update(updates, progress)
        for watcher in (*truth.values(), *(watcher for each in arrangements for watcher in each.watchers)):
            await watcher.wait_for(updates)
        for each, start in zip(arrangements, starts, strict=True):
            each.update_bytes = each.bytes - start
            each.exact = sum(watcher.digests == truth[watcher.accept].digests for watcher in each.watchers)
