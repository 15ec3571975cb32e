"""Gives a node its addresses. No two nodes of a cluster share any, so that their networks can be joined."""

from __future__ import annotations

import json
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from lab.cluster import SERVICE_RANGE
from lab.node.machine import Machine

CNI_PLUGINS = Path("/usr/lib/cni")
_PLUGINS = ("bridge", "host-local", "loopback")
POD_RANGE = "10.244.0.0/16"

# host-local, but asked for the address that a file names for the pod, if there is one.
_IPAM = """#!/bin/sh
uid=${CNI_ARGS##*K8S_POD_UID=}
kept=/opt/config/address-${uid%%;*}
[ -f "$kept" ] && CNI_ARGS="$CNI_ARGS;IP=$(cat "$kept")"
exec /opt/config/cni/host-local
"""


@dataclass(frozen=True)
class Network:
    """Sets up one node's interface and its pods' CNI network, with addresses derived from the node's number."""

    machine: Machine
    number: int

    @property
    def address(self) -> str:
        return f"10.200.0.{self.number}"

    @property
    def pod_range(self) -> str:
        return f"10.244.{self.number}.0/24"

    async def bring_up(self) -> None:
        # An empty bridge, because some kernels have no dummy interfaces.
        steps = f"""
            link set lo up
            link add eth0 type bridge
            address add {self.address}/24 dev eth0
            link set eth0 up
            route add {SERVICE_RANGE} dev eth0
        """
        (await self.machine.run("ip", "-batch", "-", stdin=steps)).checked()

    def configure_pods(self, new_addresses: bool) -> None:
        """Writes the CNI configuration. Without `new_addresses`, each pod gets the address that it had before.

        host-local goes round its range, so a pod gets an address again only by asking for it.
        """
        for stale in self.machine.config.glob("address-*"):
            stale.unlink()
        held = self.pod_addresses()
        if held:
            # It goes on from the address that it gave last, which after such requests may be any of them.
            last = self.machine.var_lib / "cni" / "networks" / "pods" / "last_reserved_ip.0"
            last.write_text(max(held.values(), key=IPv4Address))
        if not new_addresses:
            for uid, address in held.items():
                self.machine.write_config(f"address-{uid}", address.encode())
        ipam = {"type": "lab-ipam", "ranges": [[{"subnet": self.pod_range}]]}
        bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "ipam": ipam}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        self.machine.write_config("cni/pods.conflist", json.dumps(network).encode())
        self.machine.write_config("cni/lab-ipam", _IPAM.encode(), 0o755)
        for plugin in _PLUGINS:
            if not (link := self.machine.config / "cni" / plugin).is_symlink():
                link.symlink_to(CNI_PLUGINS / plugin)

    def pod_addresses(self) -> dict[str, str]:
        """Returns the pods' addresses by pod UID, from CNI's files on the node's disk."""
        found = {}
        for path in (self.machine.var_lib / "cni" / "results").glob("pods-*"):
            try:
                record = json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):  # being removed or written
                continue
            found[dict(record["cniArgs"])["K8S_POD_UID"]] = record["result"]["ips"][0]["address"].partition("/")[0]
        return found
