"""What the chart, the manager and the hubs agree on: names in the cluster, and the settings that the chart publishes.

Readers ignore fields that they do not know, so a field with a default can be added in any release.
"""

from __future__ import annotations

import hashlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, cast

import msgspec

from kubewire.api.durations import parse_duration
from kubewire.errors import WireError
from poolapi.identity import PoolIdentity
from poolapi.site_leases import check_pattern

T = TypeVar("T")

CSRS = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
KUBERNETES_SERVICE = "/api/v1/namespaces/default/services/kubernetes"
NODE_SIGNER = "kubernetes.io/kube-apiserver-client-kubelet"
CLIENT_SIGNER = "kubernetes.io/kube-apiserver-client"
"""The signer for a node's certificate with extra groups, which NODE_SIGNER refuses."""
SERVING_SIGNER = "kubernetes.io/kubelet-serving"
POOL_SIGNER = "yurthub.io/pool"
KEY_SIGNER = "yurthub.io/current-key"
"""A signer that signs nothing.

The manager records the request's key as the node's current one, and answers with the certificate that was shown.
"""
CLIENT_USAGES = ("digital signature", "client auth")
SERVER_USAGES = ("digital signature", "server auth")

NODE_PREFIX, NODES_GROUP = "system:node:", "system:nodes"
POOL_LABEL = "node-restriction.kubernetes.io/nodepool"
OPENYURT_POOL_LABEL = "apps.openyurt.io/nodepool"
POOL_GROUP_PREFIX = "system:bootstrappers:nodepool:"
AUTONOMY_DURATION = "node.openyurt.io/autonomy-duration"
AUTONOMY_FOR_EVER = "node.beta.openyurt.io/autonomy"
"""OpenYurt's earlier annotation."""
CSR_LABEL = "yurthub.io/certificate"
EXPIRED_CERTIFICATE = "yurthub.io/expired-certificate"
"""A CSR annotation that holds the node's expired certificate. The CSR must be signed with that certificate's key."""
CURRENT_CERTIFICATE = "yurthub.io/current-certificate"
"""As EXPIRED_CERTIFICATE, but it holds the current certificate, on a CSR for `KEY_SIGNER`."""

SETTINGS_NAMESPACE, SETTINGS_NAME = "kube-system", "yurthub-settings"
RECOVERY_ACCOUNT = "yurthub-recovery"
"""The service account with which a node replaces an expired certificate, and the Secret that holds its token."""
ROOT_CA = "kube-root-ca.crt"
DNS_NAMESPACE, DNS_SERVICE = "kube-system", "kube-dns"
SITE_DNS = "yurthub-dns"
"""The chart's DaemonSet of DNS pods, and their `k8s-app` label."""

_Label = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]
_Domain = Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]([-a-z0-9.]{0,200}[a-z0-9])?\Z")]


class EtcdContainer(msgspec.Struct, frozen=True):
    """The chart's settings for the etcd that runs beside each coordinator, if sites have Leases of their own."""

    image: str = ""
    port: Annotated[int, msgspec.Meta(ge=1, le=65533)] = 10275
    resources: dict[str, Any] = {}


class CoordinatorPods(msgspec.Struct, frozen=True, rename="camel"):
    """The chart's settings for the pods of each pool's coordinator."""

    replicas: Annotated[int, msgspec.Meta(ge=0, le=5)] = 1
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = 10270
    container: dict[str, Any] = {}
    pod: dict[str, Any] = {}
    """With `container`, the parts of a PodSpec that are the same for every pool."""
    etcd: EtcdContainer = EtcdContainer()


class TunnelSettings(msgspec.Struct, frozen=True):
    """Where hubs reach the gateway for the tunnel, and the CA of its certificate."""

    ca: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    host: Annotated[str, msgspec.Meta(pattern=r"^[-a-zA-Z0-9.:]{0,253}\Z")] = ""
    """Empty for the host at which each hub reaches the apiserver."""


def _check_release(image: str) -> None:
    """Raises ValueError. The chart's CRD has the same rule for a Pool."""
    if not re.fullmatch(r"[-A-Za-z0-9._:/\[\]]{1,300}@sha256:[0-9a-f]{64}", image):
        raise ValueError(f"the release {image[:80]!r} must be pinned by digest, as NAME@sha256:DIGEST")


class RolloutSettings(msgspec.Struct, frozen=True, rename="camel"):
    """The chart's settings for rollouts."""

    daemon_sets: bool = False
    hubs: bool = False
    """With `daemon_sets`, whether the chart has given the manager the rights for each."""
    release: str = ""
    """The image for the hubs of each Pool that names none."""
    soak: str = "5m"
    ready_deadline: str = "10m"

    def __post_init__(self) -> None:
        parse_duration(self.soak)
        parse_duration(self.ready_deadline)
        if self.release:
            _check_release(self.release)


class ClusterSettings(msgspec.Struct, frozen=True, rename="camel"):
    """The cluster-wide settings that the chart publishes in a ConfigMap, for the manager and the hubs."""

    namespace: _Label
    """The namespace that the manager runs in."""
    dummy_addresses: tuple[str, ...] = ("169.254.2.1", "fd00::2:1")
    kubernetes_service_names: bool = False
    cluster_domain: _Domain = "cluster.local"
    organizations: tuple[str, ...] = ()
    trust_open_yurt_label: bool = False
    pool_certificate_lifetime: str = "8760h"
    recovery_window: str = "8760h"
    """How long after its expiry a node's certificate can still be exchanged for a new one; 0 for not at all."""
    autonomy: bool = False
    """Whether the chart has given the manager the rights to keep pods from eviction."""
    pool_duration: str = ""
    """How long the pods of a pool's node are kept, if it has no annotation: 0 for ever, and empty for not at all."""
    site_leases: tuple[str, ...] = ()
    """The Leases that live in each site, as NAMESPACE/NAME or NAMESPACE/*."""
    pool_settings: dict[str, Any] = {}
    """The settings of every pool's hubs, under those of its Pool. Hubs take them only from their pool's ConfigMap."""
    image_registries: tuple[str, ...] = ()
    """The registries whose images a site shares, as HOST[:PORT] or as a URL."""
    coordinator: CoordinatorPods = CoordinatorPods()
    rollouts: RolloutSettings = RolloutSettings()
    tunnel: TunnelSettings | None = None
    """None while the tunnel is off."""

    def __post_init__(self) -> None:
        for pattern in self.site_leases:
            check_pattern(pattern)
        parse_duration(self.pool_duration or "0")
        parse_duration(self.recovery_window)
        if not 60 <= parse_duration(self.pool_certificate_lifetime) <= 5 * 365 * 86400:
            raise ValueError("poolCertificateLifetime must be from 1m to 43800h")
        for address in self.dummy_addresses:
            if str(ipaddress.ip_address(address)) != address:
                raise ValueError(f"write the address {address} as {ipaddress.ip_address(address)}")

    @classmethod
    def of(cls, config_map: dict[str, Any]) -> ClusterSettings:
        """Parses the settings from their ConfigMap. Raises WireError."""
        try:
            return msgspec.json.decode((config_map.get("data") or {}).get("settings.json", ""), type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise WireError(f"ConfigMap {SETTINGS_NAMESPACE}/{SETTINGS_NAME}: settings.json: {error}") from None

    def service_names(self, service: dict[str, Any]) -> frozenset[str]:
        """Returns every name and address by which pods know the apiserver, given the `kubernetes` Service."""
        short = ("kubernetes", "kubernetes.default", "kubernetes.default.svc")
        addresses: Iterable[str] = service.get("spec", {}).get("clusterIPs") or ()
        return frozenset([*short, f"{short[-1]}.{self.cluster_domain}", *addresses])


@dataclass(frozen=True, slots=True)
class CertificateSpec:
    """What a node asks for in a CSR: the signer, the subject, the usages and the alternative names."""

    signer: str
    node: str
    usages: tuple[str, ...] = CLIENT_USAGES
    groups: frozenset[str] = frozenset([NODES_GROUP])
    hosts: frozenset[str] = frozenset()
    member: PoolIdentity | None = None


def config_maps(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps"


def pool_object_name(pool: str) -> str:
    """Returns the name of a pool's Deployment, Secret and ConfigMap.

    It is short enough to stay whole in a pod's name.
    """
    if len(pool) <= 30 and "." not in pool:
        return f"pool-{pool}"
    return f"pool.{pool[:18].replace('.', '-')}-{hashlib.sha256(pool.encode()).hexdigest()[:12]}"


def read_pool_key(config_map: dict[str, Any] | None, key: str, model: type[T], known_format: int) -> T | None:
    """Parses one key of a pool's ConfigMap as `model`, which has a `format`. None if it is absent. Raises WireError."""
    if (text := ((config_map or {}).get("data") or {}).get(key)) is None:
        return None
    try:
        found: Any = msgspec.json.decode(text, type=model)
    except (msgspec.DecodeError, RecursionError) as error:
        raise WireError(f"the key {key} of the pool's ConfigMap: {error}") from None
    if found.format != known_format:
        raise WireError(f"the key {key} of the pool's ConfigMap has format {found.format}; upgrade the hub")
    return cast(T, found)
