"""This machine's apiserver: its manifest, the administrator's client of it, and waiting for it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import yaml

from coordinator.egress.install import kubeadm, layout
from coordinator.egress.routes import NodeRecord
from kubewire.api.resources import NODES
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import Kubeconfig, load_kubeconfig
from kubewire.client.proxies import proxy_from_environment
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ConfigError, blaming, describe
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime import flags
from kubewire.runtime.files import sync_folder
from kubewire.runtime.program import release
from kubewire.runtime.tasks import now

_CONFIGURATION = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config"
_CONFIGURATION_KEY = "ClusterConfiguration"


class NotBackError(Exception):
    """What was waited for did not happen in time."""


async def wait_until(why_not: Callable[[], Awaitable[str]], seconds: float) -> None:
    """Asks until there is no reason left. Raises NotBackError with the last one."""
    deadline = now() + seconds
    while True:
        try:
            async with asyncio.timeout(10):
                reason = await why_not()
        except (*PEER_ERRORS, OSError) as error:
            reason = describe(error)
        if not reason:
            return
        if now() >= deadline:
            raise NotBackError(reason)
        await asyncio.sleep(1)


def _selectors_in_use() -> set[bool]:
    """Returns, for each kube-apiserver process of this machine, whether it uses the egress proxy."""
    found = set()
    for each in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program, *arguments = (each / "cmdline").read_text(errors="replace").split("\0")
            if Path(program).name == "kube-apiserver":
                found.add(f"--{kubeadm.SELECTOR_FLAG}={layout.SELECTOR}" in arguments)
    return found


class LocalApiserver:
    """Talks to this very apiserver, since behind a load balancer another one would answer for it."""

    def __init__(self) -> None:
        """Raises ConfigError."""
        if not layout.MANIFEST.exists():
            raise ConfigError(f"{layout.MANIFEST} is missing: run this on a control-plane node of kubeadm")
        with blaming(layout.MANIFEST, OSError, yaml.YAMLError, AttributeError):
            self.original = layout.MANIFEST.read_bytes()
            self.manifest: Object = yaml.safe_load(self.original)
            given = kubeadm.flags_of(self.manifest)
        with blaming(f"{layout.MANIFEST}: lacks a flag that kubeadm sets", KeyError, ValueError):
            self.address, self.authority_file = given["advertise-address"], Path(given["client-ca-file"])
            self.url = f"https://{flags.authority(self.address, flags.port(given['secure-port']))}"
        self.client = ApiClient.from_files(self._admin, f"yurthub-egress-install/{release()}")

    async def aclose(self) -> None:
        await self.client.close()

    def _admin(self) -> Kubeconfig:
        return dataclasses.replace(load_kubeconfig(layout.ADMIN_KUBECONFIG), server=self.url, proxy=None)

    @staticmethod
    def write_manifest(content: bytes) -> None:
        """kubelet ignores only those files of the folder whose names begin with a dot. Raises OSError."""
        partial = layout.MANIFEST.with_name(f".{layout.MANIFEST.name}")
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(layout.MANIFEST)
        sync_folder(layout.MANIFEST.parent)

    async def why_not_ready(self, *, with_proxy: bool) -> str:
        if _selectors_in_use() != {with_proxy}:
            return "no apiserver is running with the new manifest"
        (await self.client.get("/readyz")).close()
        return ""

    async def why_no_kubelet(self, node: str) -> str:
        try:
            (await self.client.get(f"{NODES.path}/{node}/proxy/healthz")).close()
        except PEER_ERRORS as error:
            return f"the apiserver does not reach the kubelet of {node}: {describe(error)}"
        return ""

    async def nodes(self) -> list[NodeRecord]:
        informer = Informer("Nodes", self.client, lambda: Collection(NODES.path), NodeRecord.of)
        await informer.load()
        return list(informer.items.values())

    def refuse_http_proxy(self, nodes: list[NodeRecord]) -> None:
        """A NO_PROXY of address ranges no longer covers nodes once they are dialled by name. Raises ConfigError."""
        variables = kubeadm.container_of(self.manifest).get("env") or ()
        environment = {each["name"]: each.get("value", "") for each in variables}
        for each in nodes:
            if proxy_from_environment(each.name, each.kubelet_port, environment):
                raise ConfigError(
                    f"the apiserver would ask its HTTPS_PROXY for the node {each.name}. "
                    f"In {layout.MANIFEST}, remove that variable or add the nodes' names to NO_PROXY"
                )

    async def configure_kubeadm(self, *, on: bool, dry_run: bool = False) -> None:
        """Changes the ClusterConfiguration. Raises ConfigError or one of PEER_ERRORS."""
        found = await self.client.call("GET", _CONFIGURATION)
        with blaming("the ConfigMap kube-system/kubeadm-config", yaml.YAMLError, KeyError, TypeError, AttributeError):
            present = yaml.safe_load(found["data"][_CONFIGURATION_KEY])
            edited = kubeadm.edit_configuration(present, on=on)
        if edited != present and not dry_run:
            found["data"][_CONFIGURATION_KEY] = kubeadm.as_yaml(edited)
            await self.client.call("PUT", _CONFIGURATION, found)
