"""Renders nfd-agent's chart with helm and applies it to a lab cluster. No pod runs there, but its RBAC applies."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lab.cluster import Cluster
from lab.processes import Outcome, run
from lab.programs import HELM_PACKAGES, program

CHART = Path(__file__).parent.parent / "charts" / "nfd-agent"
RELEASE = "nfd"


async def helm(*arguments: object, stdin: str = "") -> Outcome:
    return await run(await program("helm", HELM_PACKAGES), *arguments, stdin=stdin)


async def render(namespace: str, values: Mapping[str, Any], *more: object) -> str:
    arguments = ("template", RELEASE, CHART, "--namespace", namespace, *more, "--values", "-")
    return (await helm(*arguments, stdin=json.dumps(values))).checked()


async def install(cluster: Cluster, namespace: str, values: Mapping[str, Any], *more: object) -> None:
    rendered = await render(namespace, values, *more)
    (await cluster.kubectl("apply", "--server-side", "--validate=strict", "-f", "-", stdin=rendered)).checked()


async def install_in_parent(parent: Cluster, *children: str) -> None:
    """Installs the parent's accounts for these children. Each needs a namespace named like its ManagedCluster."""
    listed = [{"namespace": name, "managedCluster": name, "syncRules": True} for name in children]
    await install(parent, "default", {"children": listed}, "--values", CHART / "parent-values.yaml")


async def account_token(cluster: Cluster, namespace: str, component: str, **spec: Any) -> str:
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{RELEASE}-{component}/token"
    return str((await cluster.admin.write("POST", path, {"spec": spec}))["status"]["token"])


async def account_kubeconfig(cluster: Cluster, namespace: str, component: str, server: str = "") -> Path:
    """Writes a kubeconfig for one of the chart's service accounts, and returns its path."""
    token, url = await account_token(cluster, namespace, component), server or cluster.url
    name = f"{namespace}-{component}-{url.rpartition(':')[2]}.kubeconfig"
    return cluster.kubeconfig(cluster.folder / name, url, {"token": token})
