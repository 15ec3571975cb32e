"""Keeps the file that the apiserver's pod has as /etc/hosts: the machine's own, and a line for each Node.

For `nodes/proxy` the apiserver resolves the node's host name itself, and refuses unless the answer is a global unicast
address. It then does not use that address, but asks the egress proxy for the name.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from coordinator.egress.cluster import ClusterView
from coordinator.egress.routes import NodeRecord
from kubewire.api.resources import parse_ip
from kubewire.errors import describe
from kubewire.runtime.tasks import now

MACHINES_FILE = Path("/etc/hosts")
NOWHERE = "192.0.2.1"
"""Reserved for documentation, so it is no machine's."""
_HEADING = "# Nodes, which the egress proxy of yurthub keeps here.\n"
_LOOK_SECONDS = 10.0
_RETRY_SECONDS, _RESOLVE_SECONDS, _PLAIN_SECONDS = 60.0, 300.0, 6 * 3600.0
_AT_ONCE = 8


def _is_usable(text: str) -> bool:
    found = parse_ip(text)
    return bool(found and not (found.is_loopback or found.is_link_local or found.is_unspecified or found.is_multicast))


def render(machines: str, nodes: Mapping[str, Sequence[str]]) -> str:
    """Returns the file's text, given the machine's own and each node's addresses.

    Many machines list their own name at a loopback address, which the apiserver would refuse. That entry is left out.
    """
    kept, listed = [], set[str]()
    for line in machines.splitlines():
        address, *names = line.partition("#")[0].lower().split() or [""]
        if _is_usable(address):
            listed.update(names)
        elif not nodes.keys().isdisjoint(names):
            others = [each for each in names if each not in nodes]
            line = " ".join([address, *others]) if others else ""
        kept.append(f"{line}\n")
    own = [f"{address} {name}\n" for name in sorted(nodes.keys() - listed) for address in nodes[name]]
    return "".join([*kept, _HEADING, *own])


def _listed_in(text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for line in filter(None, text.partition(_HEADING)[2].splitlines()):
        address, _, name = line.partition(" ")
        found.setdefault(name, []).append(address)
    return found


def _resolve(name: str) -> list[str] | None:
    """Returns None if DNS gives no answer at present."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        return None if getattr(error, "errno", 0) == socket.EAI_AGAIN else []
    return sorted({address for *_, (host, *_) in found if _is_usable(address := str(host))})


class HostsFile:
    """Rewrites the file in place, since the pod has mounted that very file.

    A name that the machine can resolve keeps those addresses, so that a Node's name cannot hide etcd or a webhook.
    """

    def __init__(self, path: Path, cluster: ClusterView) -> None:
        self._path, self._cluster = path, cluster
        self._resolved: dict[str, tuple[float, list[str] | None]] = {}
        """By name, when to ask again and the addresses. None while DNS gives no answer."""
        self._threads = ThreadPoolExecutor(_AT_ONCE)  # slow answers must not hold up the loop's own resolver
        self.problem = ""

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def run(self) -> None:
        while True:
            self._write()
            if due := self._due():
                await self._resolve_all(due)
            else:
                await self._cluster.changed.wait(_LOOK_SECONDS)
            await asyncio.sleep(0.2)

    def _addresses(self, node: NodeRecord, earlier: Mapping[str, list[str]]) -> Sequence[str]:
        if node.name not in self._resolved:
            return earlier.get(node.name, ())
        if (resolved := self._resolved[node.name][1]) is None:
            resolved = earlier.get(node.name)
        return resolved or [node.address if node.in_cloud and _is_usable(node.address) else NOWHERE]

    def _write(self) -> None:
        try:
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
                before = file.read()
                earlier = _listed_in(before.decode(errors="replace"))
                nodes: Mapping[str, Sequence[str]] = earlier
                if self._cluster.nodes.lists:
                    nodes = {each.name: found for each in self._named if (found := self._addresses(each, earlier))}
                # One write, which never shortens the file, so the apiserver does not find it empty.
                after = render(MACHINES_FILE.read_text(errors="replace"), nodes).encode().ljust(len(before), b"\n")
                if after != before:
                    os.pwrite(file.fileno(), after, 0)
            self.problem = ""
        except OSError as error:
            self.problem = f"--hosts-file: {error.filename or self._path}: {describe(error)}"

    @property
    def _named(self) -> Collection[NodeRecord]:
        return [each for each in self._cluster.nodes.items.values() if each.name != "localhost"]

    def _due(self) -> list[str]:
        """Returns the names that it is most urgent to ask DNS for."""
        known = self._resolved = {name: it for name, it in self._resolved.items() if name in self._cluster.nodes.items}
        turns = sorted((known.get(each.name, (0, []))[0], each.name) for each in self._named)
        return [name for at, name in turns[: 8 * _AT_ONCE] if at <= now()]

    async def _resolve_all(self, due: list[str]) -> None:
        known, loop = self._resolved, asyncio.get_running_loop()
        answers = await asyncio.gather(*(loop.run_in_executor(self._threads, _resolve, each) for each in due))
        for name, found in zip(due, answers, strict=True):
            # Thousands of tills with plain names are seldom worth asking about.
            node = self._cluster.nodes.items.get(name)
            pause = _PLAIN_SECONDS if node and node.has_tunnel and "." not in name else _RESOLVE_SECONDS
            known[name] = now() + (_RETRY_SECONDS if found is None else pause), found
