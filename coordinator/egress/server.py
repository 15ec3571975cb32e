"""Answers the apiserver's CONNECT requests on a Unix socket.

The apiserver waits for the answer without any timeout, and shows its status line to kubectl's user. So every request
is answered in bounded time, with the cause in that line.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import re
import socket
import stat
from collections import Counter
from pathlib import Path

from coordinator.egress.cluster import ClusterView
from coordinator.egress.gateways import Gateways
from coordinator.egress.routes import Direct, ToHub, choose_route
from kubewire import limits
from kubewire.api.resources import parse_ip
from kubewire.errors import blaming
from kubewire.runtime import flags, systemd
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import TaskOwner
from kubewire.server.tls_port import BACKLOG
from poolapi.tunnel.connection import RefusedError
from poolapi.tunnel.splice import End, SocketEnd, splice, why_not_connected

MOST_CONNECTIONS = 16_384
MOST_TO_NODES = 12_288
"""The rest are kept for webhooks and aggregated APIs."""
_HEAD_BYTES = 4 * limits.KIB
_HEAD_SECONDS = 10.0
_FIRST_LIST_SECONDS = 3.0
_DIAL_SECONDS, _NODE_DIAL_SECONDS = 30.0, 5.0
_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r\n")


def listen_at(path: Path) -> socket.socket:
    """Returns the socket unit's listener, or else a new one that only this user may use. Raises ConfigError."""
    if inherited := systemd.inherited_unix_listener(str(path)):
        return inherited.dup()
    with blaming(f"--socket: cannot listen on {path}", OSError), contextlib.ExitStack() as unless_listening:
        if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                    path.unlink()
        listener = unless_listening.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen(BACKLOG)
        unless_listening.pop_all()
        return listener


class EgressServer:
    """Connects each caller to what it asks for, directly or through a gateway."""

    def __init__(self, listener: socket.socket, cluster: ClusterView, gateways: Gateways) -> None:
        listener.setblocking(False)
        self._listener, self._cluster, self._gateways = listener, cluster, gateways
        self._tasks = TaskOwner()
        self.open = Counter(direct=0, node=0, tunnel=0)
        """The open connections by route: to a node's address, through its tunnel, or directly to anything else."""
        self.answers: Counter[tuple[str, int]] = Counter()
        """By route and status."""

    async def close(self) -> None:
        self._listener.close()
        await self._tasks.close()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(self._listener)
            except OSError:  # no descriptor is left
                await asyncio.sleep(0.1)
            else:
                self._tasks.spawn(self._serve(SocketEnd(accepted)))

    async def _serve(self, caller: SocketEnd) -> None:
        kind = "none"
        with contextlib.closing(caller), contextlib.suppress(OSError):
            try:
                host, port = await _read_request(caller)
                if not parse_ip(host):
                    await self._cluster.changed.until(lambda: self._cluster.nodes.lists, _FIRST_LIST_SECONDS)
                route = choose_route(host, port, self._cluster.nodes.items, self._cluster.tunnel_is_on)
                kind = "tunnel" if isinstance(route, ToHub) else "node" if route.node else "direct"
                await self._carry(caller, route, port, kind)
            except RefusedError as refusal:
                self.answers[kind, refusal.code] += 1
                log.debug("refused a connection", why=str(refusal))
                await caller.write(f"HTTP/1.1 {refusal.code} {refusal}\r\nContent-Length: 0\r\n\r\n".encode())

    async def _carry(self, caller: SocketEnd, route: Direct | ToHub, port: int, kind: str) -> None:
        most = MOST_CONNECTIONS if kind == "direct" else MOST_TO_NODES
        if self.open.total() >= most:
            raise RefusedError(429, f"the egress proxy already carries its limit of {most} connections")
        self.open[kind] += 1
        try:
            target: End = await (
                self._gateways.open(route.node, port) if isinstance(route, ToHub) else self._dial(route, port)
            )
            with contextlib.closing(target):
                self.answers[kind, 200] += 1
                await caller.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await splice(caller, target)
        finally:
            self.open[kind] -= 1

    async def _dial(self, route: Direct, port: int) -> SocketEnd:
        node, cause = route.node, ""
        for host in route.hosts:
            try:
                return await SocketEnd.connect(host, port, _NODE_DIAL_SECONDS if node else _DIAL_SECONDS)
            except UnicodeError:
                raise RefusedError(400, f"{host} is not a host name") from None
            except socket.gaierror as error:
                if route.refusal:
                    raise RefusedError(403, route.refusal) from None
                unread = "; ".join(self._cluster.problems()) if not self._cluster.nodes.lists else ""
                cause = f"{host} does not resolve ({error.strerror}), and {unread or 'no Node has that name'}"
            except OSError as error:
                cause = f"cannot connect to {flags.authority(host, port)}: {why_not_connected(error)}"
                break
        raise RefusedError(502, f"node {node.name} has no tunnel: {cause}" if node and not node.in_cloud else cause)


async def _read_request(caller: SocketEnd) -> tuple[str, int]:
    """Returns the host and port. Raises RefusedError or OSError."""
    head = b""
    async with asyncio.timeout(_HEAD_SECONDS):
        while b"\r\n\r\n" not in head:
            if not (data := await caller.read()):
                raise ConnectionError
            if len(head := head + data) > _HEAD_BYTES:
                raise RefusedError(431, f"the request is over {_HEAD_BYTES} bytes")
    if not (found := _CONNECT.match(head)):
        raise RefusedError(405, "this socket takes only CONNECT: set proxyProtocol to HTTPConnect")
    if not head.endswith(b"\r\n\r\n"):
        raise RefusedError(400, "bytes were sent before the answer")
    host, _, port = found[1].decode().rpartition(":")
    if not (host and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise RefusedError(400, "the target is not HOST:PORT")
    return host.removeprefix("[").removesuffix("]").lower(), int(port)
