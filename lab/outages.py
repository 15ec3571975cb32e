"""Causes outages in which the link works and the cloud does not. Each lasts while its `async with` block runs."""

from __future__ import annotations

import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from kubewire.server import web
from kubewire.server.listener import listen
from lab.cluster import Cluster
from lab.processes import Daemon, free_port
from lab.relay import Relay

Outage = Callable[[Cluster, Sequence[Relay]], AbstractAsyncContextManager[None]]
_HTML = "<html><body><h1>503 Service Unavailable</h1>No server is available.</body></html>"


@asynccontextmanager
async def etcd_dead(cluster: Cluster, _links: Sequence[Relay]) -> AsyncIterator[None]:
    await cluster.etcd.kill()
    try:
        yield
    finally:
        await cluster.etcd.start()


@asynccontextmanager
async def _frozen(process: Daemon) -> AsyncIterator[None]:
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def etcd_frozen(cluster: Cluster, _links: Sequence[Relay]) -> AbstractAsyncContextManager[None]:
    return _frozen(cluster.etcd.members[0])


def apiserver_frozen(cluster: Cluster, _links: Sequence[Relay]) -> AbstractAsyncContextManager[None]:
    return _frozen(cluster.apiserver)


@asynccontextmanager
async def leading_to(port: int, links: Sequence[Relay]) -> AsyncIterator[None]:
    """Resets the links' connections and sends new ones to another port, until the block ends."""

    async def point(targets: Sequence[int]) -> None:
        for link, target in zip(links, targets, strict=True):
            link.target_port = target
            await link.reset()

    usual = [link.target_port for link in links]
    await point([port] * len(links))
    try:
        yield
    finally:
        await point(usual)


@asynccontextmanager
async def failing_balancer(
    cluster: Cluster, links: Sequence[Relay], status: int = 503, body: str = _HTML
) -> AsyncIterator[None]:
    """Puts a server in the apiserver's place that has a trusted certificate and gives every request the same error."""

    async def answer(_request: web.BaseRequest) -> web.Response:
        return web.Response(status=status, text=body, content_type="text/html" if "<" in body else "text/plain")

    port = free_port()
    async with listen(answer, "127.0.0.1", port, flag="--port", tls=cluster.server_tls()), leading_to(port, links):
        yield


OUTAGES: dict[str, Outage] = {
    "etcd dead": etcd_dead,
    "etcd frozen": etcd_frozen,
    "apiserver frozen": apiserver_frozen,
    "failing balancer": failing_balancer,
}
