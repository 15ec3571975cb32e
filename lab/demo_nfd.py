"""`make demo-nfd`: a rule goes from the parent to two children, and comes back as a label on the one that fits."""

from __future__ import annotations

import asyncio
import json
import sys
import textwrap
from contextlib import AsyncExitStack
from pathlib import Path

import yaml

from kubewire.reflector.metadata import collection_path
from lab import charts
from lab.cluster import Cluster, start_cluster
from lab.fleet import (
    Agents,
    Member,
    add_node,
    agents_in,
    custom_object,
    define_kinds,
    nfd_agent,
    node_kubeconfig,
    subscription,
)
from lab.machines import load_modules, make_machine
from lab.processes import eventually
from lab.programs import program
from lab.script import ProgressLog, run_script
from nfd_agent.api.resources import RULES, SUBSCRIPTIONS

_LABEL = {"node.clusternet.io/my-HA-feature": "true"}
_RULE = """\
name: dummy on x86
labels:
  node.clusternet.io/my-HA-feature: "true"
matchFeatures:
  - feature: kernel.loadedmodule
    matchExpressions: {dummy: {op: Exists}}
  - feature: kernel.config
    matchExpressions: {X86: {op: In, value: ["y"]}}
"""
_SITES = {"factory": "X86", "shop": "ARM64"}
_NODES = ("a", "b")
_REMOVAL_DELAY = "2s"


class _Demo(ProgressLog):
    def __init__(self, folder: Path, agents: Agents) -> None:
        super().__init__()
        self._folder, self._agents = folder, agents

    async def run(self, parent: Cluster, children: dict[str, Cluster]) -> bool:
        self.say("Installing the chart's RBAC, and starting discover on each node, sync-rules and aggregate")
        members = {name: Member(parent, await parent.create_namespace(name)) for name in children}
        await charts.install_in_parent(parent, *children)
        await asyncio.gather(*(self._start_site(members[name], child) for name, child in children.items()))
        self.say("Both sites have two nodes with the module `dummy`; the factory's are x86, the shop's arm64")

        self.say("Subscribing all clusters to this rule:")
        _show(_RULE)
        await parent.admin.write("POST", RULES.path, custom_object(RULES, "ha", {"rules": [yaml.safe_load(_RULE)]}))
        await parent.admin.write("POST", collection_path(SUBSCRIPTIONS, "default"), subscription("rules", {}, "ha"))
        await members["factory"].wait_for(_LABEL)
        await eventually(self._all_nodes_ran_the_rule, "every node to run the rule")
        self.say("Every node has run it. `nfd-agent clusters`:")
        _show((await nfd_agent("clusters", "--parent-kubeconfig", parent.admin_kubeconfig)).checked())
        self.say("`nfd-agent match`, for an application that needs the label:")
        before = await self._match(parent)

        self.say(f"Unloading `dummy` on the factory's node b. The removal waits {_REMOVAL_DELAY} (by default 30s)")
        load_modules(self._folder / "factory-b", [])
        await members["factory"].wait_for({})
        self.say("The label has gone. `nfd-agent match`:")
        return (before, await self._match(parent)) == (["factory/factory"], [])

    async def _start_site(self, member: Member, child: Cluster) -> None:
        await member.create()
        await child.create_namespace("clusternet-system")
        await charts.install(child, "default", {"syncRules": {"enabled": True}})
        for node in _NODES:
            await add_node(child, node, {})
            root = make_machine(self._folder / f"{member.name}-{node}", _SITES[member.name], ["dummy"])
            as_node = ("--kubeconfig", node_kubeconfig(child, node), "--node-name", node)
            await self._agents.start("discover", *as_node, "--host-root", root, "--interval=500ms")
        for command, *more in (("sync-rules",), ("aggregate", "--removal-delay", _REMOVAL_DELAY)):
            in_child = await charts.account_kubeconfig(child, "default", command)
            in_parent = await charts.account_kubeconfig(member.parent, member.name, command)
            await self._agents.start(command, *member.flags(in_child, in_parent), *more)

    async def _all_nodes_ran_the_rule(self) -> bool:
        return all(
            [(await each.status())["rules"] for each in self._agents.started if "discover" in each.process.command]
        )

    async def _match(self, parent: Cluster) -> list[str]:
        file = self._folder / "application.yaml"
        file.write_text(yaml.safe_dump(subscription("application", _LABEL)))
        command = ("match", "--parent-kubeconfig", parent.admin_kubeconfig, "-f", file)
        table, result = await asyncio.gather(nfd_agent(*command), nfd_agent(*command, "-o", "json"))
        _show(table.checked())
        return list(json.loads(result.checked())["selected"])


def _show(text: str) -> None:
    print("\n" + textwrap.indent(text, "        "), flush=True)


async def _start(stack: AsyncExitStack, folder: Path) -> Cluster:
    cluster = await stack.enter_async_context(start_cluster(folder))
    await define_kinds(cluster)
    return cluster


async def _demo(folder: Path) -> bool:
    await program("kube-apiserver")
    async with AsyncExitStack() as stack:
        demo = _Demo(folder, await stack.enter_async_context(agents_in(folder)))
        demo.say("Starting a parent and two children, each a real etcd and kube-apiserver")
        async with asyncio.TaskGroup() as tasks:
            starting = {name: tasks.create_task(_start(stack, folder / name)) for name in ("parent", *_SITES)}
        clusters = {name: task.result() for name, task in starting.items()}
        return await demo.run(clusters.pop("parent"), clusters)


if __name__ == "__main__":
    sys.exit(run_script(_demo))
