"""Measures a dense node: 110 pods with 300 ConfigMaps and Secrets, and then also 10,000 EndpointSlices.

`python -m bench.dense [--peer NAME=COMMAND]`. Each contender has a node of its own, and all get the same load at once.
One more hub has its event loop timed, which costs CPU.
"""

from __future__ import annotations

import asyncio
import base64
import random
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.contenders import ALONE, Contender, NodeServer, parse_peers
from bench.node_clients import DEFAULT, Client, Kubelet, allow_add_ons, named
from bench.report import Row, run_part
from lab.api import JSON, Api
from lab.cluster import start_cluster
from lab.processes import eventually
from lab.rollout import SLICES_PATH, Rollout
from lab.script import ProgressLog
from lab.simulated_fleet import for_each
from lab.site import start_site
from lab.usage import allow_many_sockets, cpu_seconds, memory, peak_memory

_PODS = [f"pod-{number:03}" for number in range(110)]
_MOUNTED = [(kind, f"file-{number:03}") for number in range(150) for kind in ("configmaps", "secrets")]
_FILE_SIZE = 2000
_WORK_SECONDS, _LARGE_SECONDS = 60, 125  # both kinds of hub collect their garbage every two minutes
_LONGEST_TURN = 0.05
_TIMED = (sys.executable, "-P", Path(__file__).with_name("loop_timer.py"))


@dataclass
class _Node:
    """One contender's proxy, its kubelet, and what has been measured of it."""

    name: str
    server: NodeServer
    kubelet: Kubelet
    found: dict[str, float] = field(default_factory=dict)


def _volumes(pod: int) -> list[dict[str, object]]:
    return [
        {"name": f"{kind}-{name}"}
        | ({"secret": {"secretName": name}} if kind == "secrets" else {"configMap": {"name": name}})
        for kind, name in _MOUNTED[pod :: len(_PODS)]
    ]


def _file(name: str) -> dict[str, object]:
    return {"metadata": {"name": name}, "data": {"file": base64.b64encode(random.randbytes(_FILE_SIZE)).decode()}}


async def _boot(kubelet: Kubelet) -> None:
    """Starts all pods at once, as after a reboot."""

    async def start_pod(number: int, pod: str) -> None:
        for kind, name in _MOUNTED[number :: len(_PODS)]:
            await kubelet.follow(named(f"{DEFAULT}/{kind}", name))
        await kubelet.token_for(pod)
        await kubelet.report_pod(pod)

    await kubelet.start()
    await asyncio.gather(*(start_pod(*each) for each in enumerate(_PODS)))


async def _work(admin: Api, kubelets: Sequence[Kubelet], seconds: int) -> None:
    """Each second edits a mounted file and restarts a container. Returns when every kubelet has seen it all."""

    def seen(kubelet: Kubelet) -> int:
        kubelet.check()
        return sum(each.events for each in kubelet.informers.values())

    began, before = time.monotonic(), list(map(seen, kubelets))
    for second in range(seconds):
        kind, name = _MOUNTED[second]
        await admin.write("PUT", f"{DEFAULT}/{kind}/{name}", _file(name))
        await asyncio.gather(*(each.report_pod(_PODS[second % len(_PODS)]) for each in kubelets))
        await asyncio.sleep(began + second + 1 - time.monotonic())
    for kubelet, had in zip(kubelets, before, strict=True):
        await eventually(partial(lambda it, count: seen(it) >= count, kubelet, had + 2 * seconds), "every event")


async def _list_slices(api: Api, stack: AsyncExitStack) -> None:
    """Lists as kube-proxy, which then watches, and in JSON as another client."""
    kube_proxy = Client(api, "kube-proxy")
    stack.push_async_callback(kube_proxy.close)
    await kube_proxy.follow(SLICES_PATH)
    if (count := (await Client(api, "ingress", JSON).list(SLICES_PATH)).body.count(b'"addressType":"')) < 10_000:
        raise RuntimeError(f"a list has only {count} slices")


class _Phases:
    """Measures each node's CPU and memory, and the timed hub's longest turn, for one phase after another."""

    def __init__(self, nodes: Sequence[_Node], timed: NodeServer) -> None:
        self._nodes, self._timed = nodes, timed
        self.turns: list[Row] = []

    @contextmanager
    def measuring(self, phase: str) -> Iterator[None]:
        began, before = time.monotonic(), [cpu_seconds(each.server.process.pid) for each in self._nodes]
        yield
        for node, spent in zip(self._nodes, before, strict=True):
            node.found[f"CPU, {phase} (s)"] = cpu_seconds(node.server.process.pid) - spent
        lines = (line.split()[1:] for line in self._timed.process.log().splitlines() if line.startswith("turn "))
        turns = [(float(seconds), float(cpu)) for at, seconds, cpu in lines if float(at) >= began]
        seconds, cpu = max(turns, default=(0, 0))
        figure = f"{seconds * 1e3:.0f}, of which CPU {cpu * 1e3:.0f}" if turns else "under 5"
        target = f"{_LONGEST_TURN * 1e3:.0f}"
        self.turns.append(Row(f"The loop's longest turn, {phase} (ms)", figure, target, seconds <= _LONGEST_TURN))

    def note_memory(self, when: str) -> None:
        for node in self._nodes:
            pid = node.server.process.pid
            node.found |= {f"Memory, {when} (MB)": memory(pid), f"Peak memory, {when} (MB)": peak_memory(pid)}


def _rows(ours: _Node, peers: Sequence[_Node]) -> Iterator[Row]:
    for measure, value in ours.found.items():
        bounds = ", ".join(f"under {each.found[measure]:.3g} ({each.name})" for each in peers)
        yield Row(measure, f"{value:.3g}", bounds, all(value < each.found[measure] for each in peers))


async def _measure(peers: Sequence[Contender], folder: Path, log: ProgressLog) -> list[Row]:
    allow_many_sockets()
    async with start_cluster(folder) as cluster, AsyncExitStack() as stack:
        log.say("Creating the nodes, their pods, and the files that those mount")
        admin, nodes = cluster.admin, list[_Node]()
        await allow_add_ons(cluster)
        await for_each(_MOUNTED, lambda it: admin.write("POST", f"{DEFAULT}/{it[0]}", _file(it[1])))
        for contender in (ALONE, *peers):
            server = (await stack.enter_async_context(contender.nodes(cluster, 1, linked=False))).servers[0]
            nodes.append(_Node(contender.name, server, Kubelet(server.api, server.node)))
        site = await stack.enter_async_context(start_site(cluster, "timed"))
        hub = await site.add_hub("a", "--server-addr", cluster.url, program=_TIMED)
        phases = _Phases(nodes, NodeServer(hub.api, hub.process, hub.name))
        kubelets = [*(each.kubelet for each in nodes), Kubelet(hub.api, hub.name)]
        for kubelet in kubelets:
            stack.push_async_callback(kubelet.close)
            await kubelet.register(admin, {pod: _volumes(number) for number, pod in enumerate(_PODS)})

        log.say(f"Starting all pods, and working for {_WORK_SECONDS} s")
        with phases.measuring("starting all pods"):
            for kubelet in kubelets:
                await _boot(kubelet)
            await asyncio.sleep(5)  # for the caches to be saved
        with phases.measuring(f"{_WORK_SECONDS} s at work"):
            await _work(admin, kubelets, _WORK_SECONDS)
        phases.note_memory("at work")

        log.say(f"Creating and listing 10,000 slices, and working for {_LARGE_SECONDS} s")
        await Rollout(admin, await cluster.create_namespace("rollout"), large=100, small=9900).create()
        with phases.measuring("listing 10,000 slices"):
            for api in (*(each.server.api for each in nodes), hub.api):
                await _list_slices(api, stack)
            await asyncio.sleep(5)
        with phases.measuring(f"{_LARGE_SECONDS} s at work with them"):
            await _work(admin, kubelets, _LARGE_SECONDS)
        phases.note_memory("with 10,000 slices")
    return [*_rows(nodes[0], nodes[1:]), *phases.turns]


if __name__ == "__main__":
    sys.exit(run_part(partial(_measure, parse_peers(__doc__))))
