"""Runs the real Clusternet on lab clusters, from a folder that holds its four programs and its `deploy` folder."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from cryptography import x509

from kubewire.pki.authority import Authority
from kubewire.reflector.metadata import collection_path
from lab.cluster import Cluster, start_cluster
from lab.fleet import Member
from lab.processes import Daemon, as_flags, eventually, free_port
from nfd_agent.api.resources import MANAGED_CLUSTERS, SUBSCRIPTIONS

NAMESPACE = "clusternet-system"
_SHADOW = "/apis/shadow/v1alpha1"
_BOOTSTRAPPERS = "system:bootstrappers:clusternet:register-cluster-token"


@dataclass(frozen=True)
class Clusternet:
    """Stands for Clusternet in one parent cluster."""

    folder: Path
    parent: Cluster

    async def define_kinds(self) -> None:
        files = sorted((self.folder / "deploy" / "hub").glob("*.io_*.yaml"))
        await apply(self.parent, *files)
        (await self.parent.kubectl("wait", "crd", "--all", "--for=condition=Established")).checked()

    async def start_scheduler(self) -> Daemon:
        return await self._start("scheduler", self.parent, {"feature-gates": "FailOver=true"})

    async def start(self) -> None:
        """Starts the hub, the controller-manager and the scheduler. The parent must come from `start_parent`."""
        await self.define_kinds()
        await self.parent.start_controllers("serviceaccount-token")
        await apply(self.parent, *self._manifests("hub"))
        await self._start_hub()
        gates = "Deployer=true,FeedInUseProtection=true,FeedInventory=true"
        await self._start("controller-manager", self.parent, {"feature-gates": gates, "controllers": "*"})
        await self.start_scheduler()

    def _manifests(self, part: str) -> list[Path]:
        """They hold the namespaces, accounts and rights too. The lab makes no pod of their Deployments."""
        folder = self.folder / "deploy" / part
        return [*folder.glob("*_deployment.yaml"), *folder.glob("*_rbac.yaml")]

    async def _start_hub(self) -> None:
        port, kubeconfig = free_port(), self.parent.admin_kubeconfig
        settings = {"secure-port": port, "peer-port": free_port(), "peer-advertise-address": "127.0.0.1"}
        settings |= {"authentication-kubeconfig": kubeconfig, "authorization-kubeconfig": kubeconfig}
        await self._start("hub", self.parent, settings | {"feature-gates": "ShadowAPI=true"})
        service = {"metadata": {"name": "hub"}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
        await self.parent.admin.write("POST", f"/api/v1/namespaces/{NAMESPACE}/services", service)
        spec = {"group": "shadow", "version": "v1alpha1", "groupPriorityMinimum": 1, "versionPriority": 1}
        spec |= {"insecureSkipTLSVerify": True, "service": {"namespace": NAMESPACE, "name": "hub", "port": port}}
        registration = {"metadata": {"name": "v1alpha1.shadow"}, "spec": spec}
        await self.parent.admin.write("POST", "/apis/apiregistration.k8s.io/v1/apiservices", registration)

        async def served() -> bool:
            return (await self.parent.admin.get(f"{_SHADOW}/namespaces/default/deployments")).status == 200

        await eventually(served, "the shadow API", timeout=120)

    async def join(self, name: str, child: Cluster, *more: str) -> Member:
        """Starts Clusternet's agent in the child, and waits until its ManagedCluster is ready."""
        await child.start_controllers("serviceaccount-token")
        await apply(child, *self._manifests("agent"))
        settings = {"cluster-reg-parent-url": self.parent.url, "cluster-reg-token": await self._token()}
        settings |= {"cluster-reg-name": name, "cluster-reg-namespace": name, "cluster-sync-mode": "Pull"}
        settings |= {"cluster-status-collect-frequency": "2s", "cluster-status-update-frequency": "5s"}
        settings["leader-elect"] = "true"  # the cluster's id is that of its Lease
        await self._start("agent", child, settings, *more)

        async def ready() -> bool:
            listed = (await self.parent.admin.read(collection_path(MANAGED_CLUSTERS, name)))["items"]
            return any((each.get("status") or {}).get("readyz") and not each["spec"].get("taints") for each in listed)

        await eventually(ready, f"{name} to register", timeout=180)
        return Member(self.parent, name)

    async def _token(self) -> str:
        name, secret = secrets.token_hex(3), secrets.token_hex(8)
        data = {"token-id": name, "token-secret": secret, "auth-extra-groups": _BOOTSTRAPPERS}
        body = {"metadata": {"name": f"bootstrap-token-{name}"}, "type": "bootstrap.kubernetes.io/token"}
        body["stringData"] = data | {"usage-bootstrap-authentication": "true"}
        await self.parent.admin.write("POST", "/api/v1/namespaces/kube-system/secrets", body)
        return f"{name}.{secret}"

    async def _start(self, part: str, cluster: Cluster, settings: Mapping[str, object], *more: str) -> Daemon:
        common = {"kubeconfig": cluster.admin_kubeconfig, "bind-address": "127.0.0.1", "secure-port": free_port()}
        flags = as_flags({**common, "leader-elect": "false", "leader-elect-resource-namespace": NAMESPACE, **settings})
        daemon = Daemon(cluster.folder / f"clusternet-{part}.log", self.folder / f"clusternet-{part}", *flags, *more)
        cluster.on_close(daemon.kill)
        await daemon.start()
        return daemon

    async def add_feed(self, resource: str, found: dict[str, Any]) -> None:
        """Stores an object for Subscriptions to feed, as `kubectl clusternet apply` does."""
        namespace = found["metadata"].get("namespace")
        path = f"{_SHADOW}{f'/namespaces/{namespace}' if namespace else ''}/{resource}"
        await self.parent.admin.write("POST", path, found)

    async def patch_feed(self, resource: str, namespace: str, name: str, patch: dict[str, Any]) -> None:
        await self.parent.admin.write("PATCH", f"{_SHADOW}/namespaces/{namespace}/{resource}/{name}", patch)

    async def bound(self, subscription: str) -> list[str] | None:
        """Returns the clusters that the scheduler chose for a Subscription in `default`. None until it has chosen."""
        found = await self.parent.admin.read(f"{collection_path(SUBSCRIPTIONS, 'default')}/{subscription}")
        status = found.get("status") or {}
        return sorted(status.get("bindingClusters") or ()) if status.get("specHash") else None


async def apply(cluster: Cluster, *files: Path) -> None:
    (await cluster.kubectl("apply", "--server-side", *(f"--filename={each}" for each in files))).checked()


@asynccontextmanager
async def start_parent(folder: Path) -> AsyncIterator[Cluster]:
    """Starts a cluster whose apiserver can pass requests on to Clusternet's hub."""
    folder.mkdir(parents=True)
    authority, name = Authority.create("front proxy"), x509.Name.from_rfc4514_string("CN=front-proxy")
    certificate, key = authority.issue(name, [], timedelta(days=7), serves=False)
    files = {"requestheader-client-ca-file": authority.pem, "proxy-client-cert-file": certificate}
    settings: dict[str, object] = {}
    for flag, content in (files | {"proxy-client-key-file": key}).items():
        (folder / flag).write_bytes(content)
        settings[flag] = folder / flag
    headers = {"username-headers": "X-Remote-User", "group-headers": "X-Remote-Group", "allowed-names": "front-proxy"}
    settings |= {f"requestheader-{each}": value for each, value in headers.items()}
    async with start_cluster(folder, *as_flags(settings)) as cluster:
        yield cluster
