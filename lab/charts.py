"""nfd-agent's chart, rendered by helm and applied to a cluster of the lab. No pod runs there, but its RBAC holds."""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.cluster import Cluster
from lab.processes import Outcome, run

CHART = Path(__file__).parent.parent / "charts" / "nfd-agent"
RELEASE = "nfd"

_installed: dict[str, Path] = {}


async def helm(*arguments: object, stdin: str = "") -> Outcome:
    if not _installed:
        # Not through `run`: installing may need the machine's proxy, which the lab keeps from what it runs.
        installer = await asyncio.create_subprocess_exec(
            sys.executable,
            "-um",
            "lab.programs",
            "kubernetes-helm",
            cwd=CHART.parent.parent,
            stdout=asyncio.subprocess.PIPE,
        )
        # It prints the folder only once all is installed. Its exit code can be py-rattler's crash on the way out.
        folder = (await installer.communicate())[0].decode().strip()
        if not folder:
            raise RuntimeError("could not install kubernetes-helm from conda-forge")
        _installed["helm"] = Path(folder) / "helm"
    return await run(_installed["helm"], *arguments, stdin=stdin)


async def render(namespace: str, values: Mapping[str, Any], *more: object) -> str:
    arguments = ("template", RELEASE, CHART, "--namespace", namespace, *more, "--values", "-")
    return (await helm(*arguments, stdin=json.dumps(values))).checked()


async def install(cluster: Cluster, namespace: str, values: Mapping[str, Any], *more: object) -> None:
    rendered = await render(namespace, values, *more)
    (await cluster.kubectl("apply", "--server-side", "--validate=strict", "-f", "-", stdin=rendered)).checked()


async def install_in_parent(parent: Cluster, *children: str) -> None:
    """Accounts for children whose namespaces are there, and are named like their ManagedClusters."""
    listed = [{"namespace": name, "managedCluster": name, "syncRules": True} for name in children]
    await install(parent, "default", {"children": listed}, "--values", CHART / "parent-values.yaml")


async def account_token(cluster: Cluster, namespace: str, component: str, **spec: Any) -> str:
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{RELEASE}-{component}/token"
    return str((await cluster.admin.write("POST", path, {"spec": spec}))["status"]["token"])


async def account_kubeconfig(cluster: Cluster, namespace: str, component: str, server: str = "") -> Path:
    """For one of the chart's service accounts."""
    token, url = await account_token(cluster, namespace, component), server or cluster.url
    name = f"{namespace}-{component}-{url.rpartition(':')[2]}.kubeconfig"
    return cluster.kubeconfig(cluster.folder / name, url, {"token": token})
