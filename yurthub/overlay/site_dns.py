"""Chooses the DNS pods that this node's lookups go to. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from poolapi.contract import DNS_NAMESPACE, SITE_DNS
from yurthub.overlay.pod_reports import NodePods

_MOST_NEIGHBOURS = 3


def dns_addresses(own_name: str, nodes: Iterable[NodePods]) -> tuple[str, ...]:
    """Returns the addresses of this node's own DNS pod if it is ready, and otherwise of a few neighbours'."""
    by_name = {each.node: each for each in nodes}
    if own := _ready_on(by_name.pop(own_name)):
        return own
    found = filter(None, (_ready_on(each) for each in by_name.values() if not each.silent))
    return tuple(address for each in islice(found, _MOST_NEIGHBOURS) for address in each)


def _ready_on(node: NodePods) -> tuple[str, ...]:
    pods = [
        each for each in node.pods or () if each.namespace == DNS_NAMESPACE and each.name.startswith(f"{SITE_DNS}-")
    ]
    return tuple(sorted(address for each in pods if each.ready for address in each.addresses))
