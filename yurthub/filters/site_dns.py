"""The `sitedns` filter, which has the chart's DNS pods in the site answer for the cluster's DNS Service.

Those pods are in no Service themselves, or the cloud's nodes would send lookups to sites that they cannot reach.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from kubewire.api.resources import ENDPOINT_SLICES
from kubewire.codec.editing import Json
from kubewire.codec.objects import CachedObject
from poolapi.contract import DNS_NAMESPACE, DNS_SERVICE
from yurthub.filters.interface import FilterInputs, JsonFilter, ObjectKind

_SERVICE_LABEL = "kubernetes.io/service-name"
_SERVICES = (DNS_SERVICE, "kube-dns-upstream")  # the second is what NodeLocal DNSCache asks
_PORTS = ({"name": "dns", "protocol": "UDP", "port": 53}, {"name": "dns-tcp", "protocol": "TCP", "port": 53})


class _Targets(NamedTuple):
    """The DNS pods' addresses, and the node that is shown them."""

    addresses: tuple[str, ...]
    node: str


class SiteDns(JsonFilter[_Targets]):
    """Replaces the endpoints of `kube-dns` with the site's DNS pods, for as long as one of those is ready."""

    name = "sitedns"
    components = ("kube-proxy",)
    resources = (ENDPOINT_SLICES,)

    def depends_on(self, inputs: FilterInputs) -> _Targets | None:
        return _Targets(inputs.site_dns, inputs.node) if inputs.site_dns else None

    def is_for(self, entry: CachedObject) -> bool:
        return entry.namespace == DNS_NAMESPACE and entry.labels.get(_SERVICE_LABEL) in _SERVICES

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> _Targets | None:
        return self.depends_on(inputs)

    def apply(self, body: Json, setting: _Targets) -> bool:
        family = body.get("addressType")
        if addresses := [each for each in setting.addresses if family == ("IPv6" if ":" in each else "IPv4")]:
            # All count as this node's, or a Service with `internalTrafficPolicy: Local` would have no endpoint.
            about = {"conditions": {"ready": True}, "nodeName": setting.node}
            body["endpoints"] = [{"addresses": [each], **about} for each in addresses]
            body["ports"] = body.get("ports") or [dict(each) for each in _PORTS]  # an empty slice has none
        return True
