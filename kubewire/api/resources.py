"""Names of API resources."""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv6Address, ip_address

import msgspec

_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_DNS_LABEL = re.compile(_LABEL)
_DNS_SUBDOMAIN = re.compile(r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*")


def is_dns_label(text: str) -> bool:
    return bool(_DNS_LABEL.fullmatch(text))


def is_dns_subdomain(text: str) -> bool:
    return len(text) <= 253 and bool(_DNS_SUBDOMAIN.fullmatch(text))


def parse_ip(text: str) -> IPv4Address | IPv6Address | None:
    """Returns the IP address, or None if the text is not one, like Go's `net.ParseIP`."""
    try:
        return ip_address(text)
    except ValueError:
        return None


class Resource(msgspec.Struct, frozen=True, order=True):
    """A group, version and plural name, like `schema.GroupVersionResource`. The core group is the empty string."""

    group: str
    version: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Resource:
        parts = text.split("/")
        if len(parts) == 3:
            group, version, name = parts
            if (not group or is_dns_subdomain(group)) and is_dns_label(version) and is_dns_label(name):
                return cls(group, version, name)
        raise ValueError(
            f"{text!r} is not GROUP/VERSION/RESOURCE, as in /v1/services or discovery.k8s.io/v1/endpointslices"
        )

    def __str__(self) -> str:
        return f"{self.group}/{self.version}/{self.name}"

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def qualified_name(self) -> str:
        """The name that all versions of the resource share."""
        return f"{self.name}.{self.group}" if self.group else self.name

    @property
    def discovery_path(self) -> str:
        return f"/apis/{self.api_version}" if self.group else f"/api/{self.version}"

    @property
    def path(self) -> str:
        return f"{self.discovery_path}/{self.name}"


class ResourceType(msgspec.Struct, frozen=True):
    """What discovery says of a resource, like `metav1.APIResource`."""

    resource: Resource
    kind: str
    namespaced: bool
    short_names: tuple[str, ...] = ()
    narrowing: str = ""
    """Not from discovery. If set, it names a rule by which parts of the objects may be left out.

    A write to such a part is left out too, so an object can have an older resourceVersion than the apiserver's.
    """


SERVICES = Resource("", "v1", "services")
CONFIG_MAPS = Resource("", "v1", "configmaps")
NODES = Resource("", "v1", "nodes")
PODS = Resource("", "v1", "pods")
ENDPOINTS = Resource("", "v1", "endpoints")
ENDPOINT_SLICES = Resource("discovery.k8s.io", "v1", "endpointslices")

BUILT_IN_GROUPS = (
    "",
    "apps",
    *(f"{each}.k8s.io" for each in ("coordination", "discovery", "networking", "node", "storage")),
)
"""The groups that a node commonly reads, and that no aggregated API can serve."""

EVENTS = ("events", "events.events.k8s.io")
"""The qualified names of Events, which cannot be mirrored.

Many Events expire under one resourceVersion, so a version does not mark a place among them.
"""

PROTOBUF_TYPES = {
    SERVICES: ResourceType(SERVICES, "Service", True, ("svc",)),
    ENDPOINTS: ResourceType(ENDPOINTS, "Endpoints", True, ("ep",)),
    ENDPOINT_SLICES: ResourceType(ENDPOINT_SLICES, "EndpointSlice", True),
}
"""The resources that `kubewire.codec.schema` describes in full, and that therefore cross the link as protobuf."""

_INDEXED_FIELDS = {SERVICES: ("spec.clusterIP", "spec.type"), PODS: ("spec.nodeName", "status.phase")}


def indexed_fields(resource: Resource) -> tuple[str, ...]:
    """The fields, besides name and namespace, by which a mirror can select."""
    return _INDEXED_FIELDS.get(resource, ())
