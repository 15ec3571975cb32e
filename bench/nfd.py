"""Measures `nfd-agent aggregate` with up to 5,000 nodes and 50,000 pods: the delay of a change, its CPU, and memory."""

from __future__ import annotations

import asyncio
import statistics
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kubewire.api.resources import NODES, PODS
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.program import print_table
from lab.api import Api
from lab.cluster import Cluster, start_cluster
from lab.fleet import Member, agents_in, define_kinds, readiness, relabel
from lab.processes import eventually
from lab.script import run_script
from lab.usage import cpu_seconds, peak_memory

_SIZES = (50, 5000)
_PODS_A_NODE, _CARDS_A_NODE, _ROUNDS, _NODES_A_WRITE = 10, 4, 25, 10
_POD = "application-5d9c7b6f8d-"
_PREFIX, _ANY, _FLAGS = "node.clusternet.io/", "any.example.com/", "feature.node.kubernetes.io/"
_CARD, _RARE_CARD = "example.com/card", "example.com/rare-card"
_LIFTING = (
    f"--labels-aggregate-prefix={_PREFIX},{_FLAGS},{_ANY}=any",
    f"--same-node=both:{_ANY}model=m1,{_PREFIX}feature-0",
    f"--count-nodes={_ANY}model",
    "--removal-delay=0s",
)
_IN_DEFAULT = collection_path(PODS, "default")
_MOST_SECONDS, _MOST_MEGABYTES, _MOST_GROWTH = 2.0, 200, 1.5


@dataclass(frozen=True)
class Figures:
    """Holds all that is measured at one number of nodes."""

    delays: list[float]
    cpu_for_a_change: float
    peak_megabytes: float
    lifted: int


def _labels(number: int) -> dict[str, str]:
    """Returns 100 labels: 97 common to all nodes, one with four values, and the worst two: a unique value and key."""
    labels = {f"{_PREFIX}feature-{each}": "true" for each in range(20)}
    labels |= {f"{_FLAGS}cpu-cpuid.FLAG{each}": "true" for each in range(77)}
    unique = {f"{_PREFIX}serial": f"serial-{number}", f"{_PREFIX}only-{number}": "true"}
    return labels | unique | {f"{_ANY}model": f"m{number % 4}"}


def _node(number: int) -> dict[str, Any]:
    allocatable = {"cpu": "8", _CARD: str(_CARDS_A_NODE)} | ({} if number else {_RARE_CARD: "1"})
    images = [{"names": [f"example.com/image-{each}@sha256:{each:064}"], "sizeBytes": 10**8} for each in range(20)]
    status = readiness("True") | {"capacity": allocatable, "allocatable": allocatable, "images": images}
    return {"metadata": {"name": f"node-{number}", "labels": _labels(number)}, "status": status}


def _pod(name: str, node: int, card: str) -> dict[str, object]:
    limits = {"cpu": "100m", "memory": "64Mi"} | ({card: "1"} if card else {})
    container = {"name": "app", "image": "example.com/app:1", "resources": {"limits": limits}}
    metadata = {"name": _POD + name, "labels": {"app": "application"}}
    return {"metadata": metadata, "spec": {"nodeName": f"node-{node}", "containers": [container]}}


async def _grow(child: Cluster, numbers: range) -> None:
    """Adds the nodes and their pods, of which three on each hold a card.

    The apiserver fills in one object of each shape. Copies of those go straight into etcd, which saves many minutes.
    """
    write, etcd = child.admin.write, Api(child.etcd.urls[0])
    pods = [await write("POST", f"{_IN_DEFAULT}?dryRun=All", _pod("any", 0, card)) for card in ("", _CARD)]
    node = await write("POST", f"{NODES.path}?dryRun=All", _node(numbers[-1]))

    def put(folder: str, model: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        found = model | {part: model[part] | fields for part, fields in own.items()}
        found["metadata"]["uid"] = str(uuid.uuid4())
        key = f"/registry/{folder}/{found['metadata']['name']}".encode()
        return {"requestPut": {"key": key, "value": msgspec.json.encode(found)}}

    for first in numbers[::_NODES_A_WRITE]:
        puts = []
        for number in range(first, first + _NODES_A_WRITE):
            puts.append(put("minions", node, _node(number)))
            for each in range(_PODS_A_NODE):
                own = {"metadata": {"name": f"{_POD}{number}-{each}"}, "spec": {"nodeName": f"node-{number}"}}
                puts.append(put("pods/default", pods[each < 3], own))
        await etcd.write("POST", "/v3/kv/txn", msgspec.json.encode({"success": puts}))
    await etcd.close()


async def _timed(change: Awaitable[object], member: Member, key: str, *, present: bool) -> float:
    """Returns the seconds from before the change is sent until the parent serves its result."""
    began = time.monotonic()
    await change
    while (key in await member.labels()) != present:
        if time.monotonic() > began + 60:
            raise TimeoutError(f"{key} did not follow")
        await asyncio.sleep(0.005)
    return time.monotonic() - began


async def _round(child: Cluster, member: Member, number: int, *, with_pods: bool) -> list[float]:
    """Labels a node, cordons it and uncordons it, and takes the label off. A pod then takes a card and frees it."""
    path, key, write = f"{NODES.path}/node-{number}", f"{_ANY}fpga", child.admin.write
    changes: list[tuple[Callable[[], Awaitable[object]], str, bool]] = [
        (lambda: relabel(child, path, {key: "true", f"{_PREFIX}serial": f"{member.name}-{number}"}), key, True),
        (lambda: write("PATCH", path, {"spec": {"unschedulable": True}}), key, False),
        (lambda: write("PATCH", path, {"spec": {"unschedulable": False}}), key, True),
        (lambda: relabel(child, path, {key: None}), key, False),
    ]
    if with_pods:
        gone = f"{_IN_DEFAULT}/{_POD}rare?gracePeriodSeconds=0"
        changes.append((lambda: write("POST", _IN_DEFAULT, _pod("rare", 0, _RARE_CARD)), f"free-1.{_RARE_CARD}", False))
        changes.append((lambda: write("DELETE", gone), f"free-1.{_RARE_CARD}", True))
    return [await _timed(change(), member, label, present=present) for change, label, present in changes]


async def _measure(child: Cluster, parent: Cluster, name: str, *, with_pods: bool) -> Figures:
    member = Member(parent, await parent.create_namespace(name))
    await member.create()
    async with agents_in(child.folder) as agents:
        flags = [*member.flags(child.admin_kubeconfig, parent.admin_kubeconfig), *_LIFTING]
        agent = await agents.start("aggregate", *flags, *[f"--count-free={_CARD},{_RARE_CARD}"] * with_pods)

        async def has_listed(times: int) -> bool:
            views = ("nodes", "pods") if with_pods else ("nodes",)
            lists = [await agent.api.metric("nfd_agent_lists_total", view=each) for each in views]
            return min(lists) >= times and bool((await agent.status())["live"])

        await eventually(lambda: has_listed(1), "the first lists", timeout=900, longest_pause=1)
        await eventually(member.labels, "the first labels")
        before, delays = cpu_seconds(agent.process.pid), []
        for number in range(_ROUNDS):
            delays += await _round(child, member, number, with_pods=with_pods)
        spent = cpu_seconds(agent.process.pid) - before
        # A second list, while the first is still held, is when it needs the most memory.
        await child.apiserver.kill()
        await child.apiserver.start(wait=False)
        await eventually(lambda: has_listed(2), "the second lists", timeout=900, longest_pause=1)
        return Figures(delays, spent / len(delays), peak_memory(agent.process.pid), len(await member.labels()))


async def _bench(folder: Path) -> bool:
    figures = {}
    async with start_cluster(folder / "parent") as parent, start_cluster(folder / "child") as child:
        await define_kinds(parent)
        await child.admin.write("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}})
        for had, nodes in zip((0, *_SIZES), _SIZES, strict=False):
            print(f"Measuring with {nodes} nodes ...", file=sys.stderr)
            await _grow(child, range(had, nodes))
            for pods in (0, nodes * _PODS_A_NODE):
                figures[nodes, pods] = await _measure(child, parent, f"of-{nodes}-{pods}", with_pods=bool(pods))
                print(f"... done, with {pods} pods watched", file=sys.stderr)
    rows = [
        (
            *size,
            each.lifted,
            f"{statistics.median(each.delays):.3f} s",
            f"{max(each.delays):.3f} s",
            f"{each.cpu_for_a_change * 1000:.2f} ms",
            f"{each.peak_megabytes:.0f} MB",
        )
        for size, each in figures.items()
    ]
    heading = ("NODES", "PODS WATCHED", "LABELS", "MEDIAN DELAY", "LONGEST DELAY", "CPU FOR A CHANGE", "PEAK MEMORY")
    print_table([heading, *rows])
    small, large = (figures[each, each * _PODS_A_NODE] for each in _SIZES)
    growth = large.cpu_for_a_change / small.cpu_for_a_change
    print(f"\n{_SIZES[1] // _SIZES[0]} times the nodes take {growth:.2f} times the CPU for a change.")
    prompt = max(delay for each in figures.values() for delay in each.delays) < _MOST_SECONDS
    return prompt and growth < _MOST_GROWTH and max(each.peak_megabytes for each in figures.values()) < _MOST_MEGABYTES


if __name__ == "__main__":
    sys.exit(run_script(_bench))
