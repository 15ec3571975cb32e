"""Checks that the site's real clients have what the cloud has, so that no contender saves bytes by losing data.

Nothing here crosses the link, except `lists_nodes`.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from bench.shop.other_sites import NODES
from bench.shop.site import APPLICATION, FLANNEL, PRICES, Site, until
from lab.kubeadm import KubeadmNode

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def destinations(rules: str, service: str) -> set[str]:
    """Follows the chains from a Service's cluster IP. With over 1,000 endpoints, their rules have no comments."""

    def after(start: str, pattern: str) -> list[str]:
        return re.findall(rf"^-A {start} .*{pattern}", rules, re.MULTILINE)

    chains = after("KUBE-SERVICES", rf'"default/{service}:http cluster IP".* -j (\S+)')
    endpoints = [each for chain in chains for each in after(chain, r"-j (KUBE-SEP-\S+)")]
    return {each for chain in endpoints for each in after(chain, r"--to-destination ([\d.]+)")}


async def have_endpoints(site: Site, service: str, filtered: bool) -> None:
    """Waits until each kube-proxy has exactly the site's ready endpoints, and each CoreDNS knows them by name.

    With no hub to filter them, kube-proxy has only that of its own node.
    """
    ready = {each.name: at for each in site.nodes if (at := site.endpoints.ready_address(service, each.name))}
    pods = [each for each in await site.pods() if each["spec"]["containers"][0]["name"] == "coredns"]
    servers = {each["spec"]["nodeName"]: each["status"]["podIP"] for each in pods}

    async def on(node: KubeadmNode) -> None:
        wanted = {at for name, at in ready.items() if filtered or name == node.name}

        async def has_rules() -> bool:
            return destinations(await node.sh("iptables-save -t nat"), service) == wanted

        async def resolves() -> bool:
            names = (f"{at.replace('.', '-')}.{service}.default.svc.cluster.local" for at in ready.values())
            said = await node.run("\n".join(f"busybox nslookup -type=a {it} {servers[node.name]}" for it in names))
            return all(f"Address: {at}\n" in said.out for at in ready.values())

        await until(has_rules, f"kube-proxy on {node.name} to send {service} to {sorted(wanted)}")
        await until(resolves, f"CoreDNS on {node.name} to know the endpoints of {service}")

    await site.on_each(on)


async def have_neighbour(site: Site, mac: str) -> None:
    async def on(node: KubeadmNode) -> None:
        async def knows() -> bool:
            return mac in await node.sh("ip neighbour show dev flannel.1")

        await until(knows, f"flannel on {node.name} to learn another site's new address")

    await site.on_each(on)


async def lists_nodes(site: Site) -> None:
    """Raises RuntimeError unless flannel, on the last node, is given the other sites' Nodes as the cloud has them."""
    node = site.nodes[-1]
    asked = await node.exec(FLANNEL, f"echo $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT; cat {_ACCOUNT}/token")
    server, token = asked.checked().split()
    curl = ("curl", "-fsS", "--compressed", "--cacert", "/etc/kubernetes/pki/ca.crt", "-A", "flanneld/1", "-H", "@-")
    url = f"https://{server}{NODES}?resourceVersion=0"
    shown = json.loads((await node.machine.run(*curl, url, stdin=f"Authorization: Bearer {token}")).checked())

    def statuses(listed: Any) -> dict[str, Any]:
        return {each["metadata"]["name"]: each["status"] for each in listed["items"]}

    got, wanted = statuses(shown), statuses(await site.admin.read(NODES))
    if stale := [each for each in site.others.names if got.get(each) != wanted[each]]:
        raise RuntimeError(f"flannel on {node.name} is not shown the last report of {len(stale)} Nodes")


async def have_file(site: Site, path: str, content: bytes) -> None:
    digest = hashlib.sha256(content).hexdigest()

    async def on(node: KubeadmNode) -> None:
        async def has_it() -> bool:
            return (await node.exec(APPLICATION, f"sha256sum {path}")).out.startswith(digest)

        await until(has_it, f"the application on {node.name} to have the new {path}")

    await site.on_each(on)


async def have_prices(site: Site, lines: list[str]) -> None:
    await have_file(site, PRICES, "".join(lines).encode())


async def use_hubs(site: Site) -> None:
    """Raises RuntimeError if anything on a node but its hub is connected to the apiserver."""
    script = "for each in $(lsns -nt net -o PID); do nsenter -n -t $each ss -Htnp 'dport = 6443 or dport = 443'; done"
    for node in site.nodes:
        hub = f"pid={await node.machine.show('yurthub', 'MainPID')},"
        if others := [each for each in (await node.sh(script)).splitlines() if "ESTAB" in each and hub not in each]:
            raise RuntimeError(f"on {node.name}, these bypass the hub: {others}")
