"""Starts what stands between a node's clients and the apiserver: nothing, our hubs in three ways, or another proxy."""

from __future__ import annotations

import argparse
import asyncio
import os
import re
import shlex
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from string import ascii_lowercase

from lab.api import Api
from lab.cluster import Cluster
from lab.gateway import start_gateway
from lab.processes import Daemon, free_port
from lab.relay import Relay
from lab.site import Hub, Site, start_site

PLACEHOLDERS = ("kubeconfig", "server", "port", "node", "folder", "cluster")
_sites = count(1)


@dataclass(frozen=True)
class NodeServer:
    """Holds the server that one node's clients talk to: a client of it, its process, and the node's name."""

    api: Api
    process: Daemon
    node: str


@dataclass(frozen=True)
class Nodes:
    """Holds the servers of a contender's nodes, and their links to the cloud."""

    servers: list[NodeServer]
    """One for each node. A pool's leader comes first."""
    links: list[Relay]


@dataclass(frozen=True)
class Contender:
    """Names one column of the comparison, and starts its nodes."""

    name: str
    start: Callable[[Site, str, bool], Awaitable[Nodes]]

    @asynccontextmanager
    async def nodes(self, cluster: Cluster, number: int, *, linked: bool) -> AsyncIterator[Nodes]:
        """Starts that many nodes. Without `linked` they bypass the lab's relays, which count bytes but add delay."""
        async with start_next_site(cluster) as site:
            yield await self.start(site, ascii_lowercase[:number], linked)


def start_next_site(cluster: Cluster) -> AbstractAsyncContextManager[Site]:
    return start_site(cluster, f"site{next(_sites)}")


async def _direct(site: Site, names: str, linked: bool) -> Nodes:
    cluster, links = site.cluster, [await site.link() for _ in names]
    apis = [cluster.client(cluster.node_identity("direct"), link.url if linked else None) for link in links]
    return Nodes([NodeServer(api, cluster.apiserver, "direct") for api in apis], links)


def _of_hubs(hubs: list[Hub], *more_links: Relay) -> Nodes:
    return Nodes(
        [NodeServer(hub.api, hub.process, hub.name) for hub in hubs], [*(hub.link for hub in hubs), *more_links]
    )


def _route(site: Site, linked: bool) -> list[str]:
    return [] if linked else ["--server-addr", site.cluster.url]


async def _alone(site: Site, names: str, linked: bool) -> Nodes:
    return _of_hubs(await asyncio.gather(*(site.add_hub(name, *_route(site, linked)) for name in names)))


async def _pool(site: Site, names: str, linked: bool) -> Nodes:
    return _of_hubs(await site.start_pool(names, *_route(site, linked)))


async def _pool_with_gateway(site: Site, names: str, linked: bool) -> Nodes:
    gateway = await start_gateway(site)
    link = await site.link(gateway.port)
    address = link.url if linked else f"https://127.0.0.1:{gateway.port}"
    return _of_hubs(await site.start_pool(names, "--gateway-addr", address, *_route(site, linked)), link)


async def _other(command: list[str], site: Site, names: str, linked: bool) -> Nodes:
    links = [await site.link() for _ in names]
    servers = [link.url if linked else site.cluster.url for link in links]
    return Nodes([await _start_other(command, site, *each) for each in zip(names, servers, strict=True)], links)


async def _start_other(command: list[str], site: Site, short: str, server: str) -> NodeServer:
    cluster, node, port = site.cluster, site.node_name(short), free_port()
    folder, api = site.folder / node, Api(f"http://127.0.0.1:{port}")
    folder.mkdir()
    kubeconfig = cluster.kubeconfig(folder / "node.kubeconfig", server, cluster.node_identity(node).embedded())
    values = dict(zip(PLACEHOLDERS, (kubeconfig, server, port, node, folder, cluster.folder), strict=True))

    async def answers() -> bool:
        return (await api.get("/api/v1/namespaces/default/services/kubernetes")).status == 200

    words = [re.sub(r"\{(\w+)}", lambda found: str(values.get(found[1], found[0])), word) for word in command]
    process = Daemon(folder / "proxy.log", *words, ready=answers)
    site.on_close(process.kill)
    site.on_close(api.close)
    await process.start()
    return NodeServer(api, process, node)


def other_proxy(given: str) -> Contender:
    """Makes a contender from `NAME=COMMAND`. Raises ValueError."""
    name, _, command = given.partition("=")
    if not name.strip() or "{port}" not in command or "{" in name:
        raise ValueError("write NAME=COMMAND, with {port} where the command takes its port")
    words = shlex.split(command)
    if not (program := shutil.which(words[0])):
        raise ValueError(f"there is no program {words[0]}")
    return Contender(name.strip(), partial(_other, [os.path.abspath(program), *words[1:]]))


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    placeholders = " ".join(f"{{{each}}}" for each in PLACEHOLDERS)
    about = f"another proxy to compare, started once for each node with {placeholders} filled in; may be repeated"
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help=about)


def peers_of(parser: argparse.ArgumentParser, given: list[str]) -> list[Contender]:
    """Returns the contenders that `--peer` has named, or exits with the parser's usage."""
    try:
        peers = list(map(other_proxy, given))
    except ValueError as error:
        parser.error(f"--peer: {error}")
    names = [each.name for each in (DIRECT, ALONE, POOL, GATEWAY, *peers)]
    if len(set(names)) < len(names):
        parser.error("--peer: two contenders have the same name")
    return peers


def parse_peers(description: str) -> list[Contender]:
    """Reads the command line of a benchmark whose only option is `--peer`."""
    add_peer_option(parser := argparse.ArgumentParser(description=description))
    return peers_of(parser, parser.parse_args().peer)


DIRECT = Contender("Direct", _direct)
ALONE = Contender("Hubs alone", _alone)
POOL = Contender("A pool", _pool)
GATEWAY = Contender("Pool and gateway", _pool_with_gateway)
