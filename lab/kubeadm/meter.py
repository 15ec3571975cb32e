"""Counts the IP bytes that a site's router carries, both ways, in packets of at most 1,500 bytes."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from lab.kubeadm.cluster import KubeadmCluster
from lab.kubeadm.network import Router
from lab.kubeadm.node import KubeadmNode

OTHER = "other"
_MTU = 1500
_OVERSIZE = "oversize"


class LinkMeter:
    """Keeps one counter for each node and each named TCP port of the cloud. The rest of the link is `OTHER`."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def start(self, cluster: KubeadmCluster, nodes: Sequence[KubeadmNode], ports: Mapping[str, int]) -> None:
        # A veth would pass 64 KB as one packet, with one header and one acknowledgement.
        await cluster.internet.ip("link set switch gso_max_segs 1")
        for each in (cluster.cloud, *nodes):
            await each.sh("ip link set eth0 gso_max_segs 1")
        rules = [f'meta length > {_MTU} counter comment "{_OVERSIZE}"']
        for node in nodes:
            for name, port in ports.items():
                count = f'counter accept comment "{name} {node.name}"'
                rules.append(f"ip saddr {node.addresses[0]} tcp dport {port} {count}")
                rules.append(f"ip daddr {node.addresses[0]} tcp sport {port} {count}")
        rules.append(f'counter accept comment "{OTHER} {OTHER}"')
        table = f"""
            table inet billed {{
                chain counts {{ {"; ".join(rules)}; }}
                chain link {{
                    type filter hook forward priority filter + 1
                    iifname eth0 goto counts
                    oifname eth0 goto counts
                }}
            }}
        """
        await self._router.run("nft", "-f", "-", stdin=table)

    async def read(self) -> Counter[tuple[str, str]]:
        """Returns the bytes so far, by the port's name and the node's. Raises RuntimeError after too large a packet."""
        listed = json.loads(await self._router.run("nft", "--json", "list chain inet billed counts"))["nftables"]
        counts: Counter[tuple[str, str]] = Counter()
        for rule in (each["rule"] for each in listed if "rule" in each):
            counted = next(each["counter"] for each in rule["expr"] if "counter" in each)
            if rule["comment"] != _OVERSIZE:
                port, node = rule["comment"].split()
                counts[port, node] += counted["bytes"]
            elif counted["packets"]:
                raise RuntimeError(f"{counted['packets']} packets on the link had more than {_MTU} bytes")
        return counts
