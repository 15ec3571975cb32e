"""Declares every setting once. The flags, the configuration file's keys and the help all come from this table."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kubewire.api.resources import Resource
from kubewire.runtime import flags, logs
from yurthub.config import openyurt_flags, values
from yurthub.config.values import FILTER_NAMES

SERVE_PORT = "10267"
PROXY_PORT = "10261"
SECURE_PORT = "10268"
KUBELET_MODE = "kubeletcertificate"
IPV4_PODS_ADDRESS, IPV6_PODS_ADDRESS = "169.254.2.1", "fd00::2:1"
ROOT_DIR = Path("/var/lib/yurthub")
CACHE_DIR = Path("/etc/kubernetes/cache")
CONTAINERD_FILE = "containerd.json"
"""In the root folder, once `yurthub install` has sent containerd's pulls through the hub."""


def _setting(parse: Callable[[str], Any], metavar: str, text: str, default: str | None = None) -> Any:
    """Declares one setting.

    `default` is text, as it would be typed. Without one, the setting is None or is filled in by `loading`.
    """
    return dataclasses.field(
        repr=metavar != "TOKEN", metadata={"parse": parse, "metavar": metavar, "text": text, "default": default}
    )


_URLS = flags.several(flags.https_url)
_COUNT = flags.integer(1, 1_000_000)
_SECONDS = flags.integer(1, 3600)
_DURATION = flags.positive_duration


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The daemon's configuration. Each field made by `_setting` is a flag and a key of the configuration file."""

    kubeconfig: Path | None = _setting(
        flags.path, "FILE", "the node's credential and the cluster's CA, in place of joining"
    )
    join_token: str | None = _setting(values.optional(values.join_token), "TOKEN", "a bootstrap token to join with")
    join_token_file: Path | None = _setting(
        flags.path, "FILE", "a file with that token, read again when it is needed (default: a systemd credential)"
    )
    bootstrap_file: Path | None = _setting(
        values.optional(flags.path), "FILE", "a kubeconfig to join with, which has a token or kubelet's certificate"
    )
    bootstrap_mode: str = _setting(
        flags.one_of("token", KUBELET_MODE), "MODE", f"token, or {KUBELET_MODE} to use kubelet's own", "token"
    )
    discovery_token_ca_cert_hash: tuple[str, ...] = _setting(
        flags.several(values.pin), "HASH[,HASH]", "sha256:... of the cluster's CA, as kubeadm prints it"
    )
    discovery_token_unsafe_skip_ca_verification: bool = _setting(
        flags.boolean, "BOOL", "with no hash, trust a CA that is signed with the join token", "false"
    )
    hub_cert_organizations: tuple[str, ...] = _setting(
        flags.several(values.group),
        "GROUP[,GROUP]",
        "more groups for the node's certificate, which the chart must list",
    )
    certificate_lifetime: float | None = _setting(
        values.lifetime,
        "DURATION",
        "how long the certificates that the hub asks for last (default: as the signer likes)",
    )
    server_addr: tuple[str, ...] | None = _setting(_URLS, "URL[,URL]", "the apiservers (default: the kubeconfig's)")
    lb_mode: str = _setting(
        flags.one_of("sticky", "rr", "priority"),
        "MODE",
        "which apiserver to use: sticky (the last that answered), rr (each in turn) or priority (the first ready one)",
        "sticky",
    )
    node_name: str = _setting(
        flags.dns_name, "NAME", "this node's name (default: the one in the node's certificate, else the host name)"
    )
    nodepool_name: str | None = _setting(
        values.optional(flags.dns_name),
        "NAME",
        "the pool to join, and the NodePool to take pool-scope resources from (default: the Node's pool label)",
    )
    ignore_pool_settings: tuple[str, ...] = _setting(
        flags.several(values.pool_setting), "NAME[,NAME]", "the settings that the Pool cannot override, or * for all"
    )
    node_users: tuple[int, ...] = _setting(
        flags.several(values.user),
        "USER[,USER]",
        "local users whose requests without a credential count as the node's, unless they come from a container "
        "(default: root and the hub's own)",
    )
    root_dir: Path = _setting(flags.path, "DIR", f"the folder of the hub's keys and state (default: {ROOT_DIR})")
    disk_cache_path: Path = _setting(
        flags.path, "DIR", f"the offline cache's folder (default: cache/ under a given --root-dir, else {CACHE_DIR})"
    )
    cache_max_size: int = _setting(values.cache_size, "SIZE", "the most that the offline cache holds", "256Mi")
    cache_max_idle: float = _setting(
        _DURATION, "DURATION", "how long, with the link up, the cache keeps what nobody asks for", "720h"
    )
    cache_exclude_resources: tuple[Resource, ...] = _setting(
        flags.several(Resource.parse), "G/V/R[,G/V/R]", "resources that are never cached, in any of their versions"
    )
    cache_key_file: Path | None = _setting(
        flags.path,
        "FILE",
        "the key for cached Secrets and tokens (default: a systemd credential, else cache.key in --root-dir)",
    )
    event_journal_size: int = _setting(
        values.journal_size, "SIZE", "the largest that the file of Events written offline gets; 0 keeps none", "32Mi"
    )
    bind_address: str = _setting(flags.host, "ADDRESS", "where health, status and metrics are served", "127.0.0.1")
    serve_port: int = _setting(flags.port, "PORT", "the management port, for health, status and metrics", SERVE_PORT)
    bind_proxy_address: str = _setting(flags.host, "ADDRESS", "where the plain-HTTP proxy listens", "127.0.0.1")
    proxy_port: int = _setting(flags.port, "PORT", "the plain-HTTP proxy's port", PROXY_PORT)
    proxy_secure_port: int = _setting(
        flags.integer(0, 65535), "PORT", "the TLS port, for pods and kubelet; 0 turns it off", SECURE_PORT
    )
    enable_dummy_if: bool = _setting(
        flags.boolean, "BOOL", "make an interface with the address at which pods reach the hub", "true"
    )
    dummy_if_ip: str | None = _setting(
        values.optional(values.own_address),
        "ADDRESS",
        "that address (default: 169.254.2.1; fd00::2:1 if the node or --bind-address is IPv6; none if no interface)",
    )
    dummy_if_name: str = _setting(values.interface, "NAME", "that interface's name", "hub-dummy0")
    pool_scope_resources: tuple[Resource, ...] = _setting(
        flags.several(values.pool_scope_resource),
        "G/V/R[,G/V/R]",
        "the resources, as group/version/plural, that are read once and shared",
        "/v1/services,/v1/endpoints,discovery.k8s.io/v1/endpointslices",
    )
    consistent_reads: str = _setting(
        flags.one_of("mirror", "cloud"),
        "mirror|cloud",
        "what answers a read with no resourceVersion: a mirror that has been proved current, or the cloud",
        "mirror",
    )
    enable_resource_filter: bool = _setting(flags.boolean, "BOOL", "false: no filter is applied", "true")
    disabled_resource_filters: tuple[str, ...] = _setting(
        flags.several(flags.one_of(*FILTER_NAMES, "*")), "NAME[,NAME]", "the filters that are not applied, or * for all"
    )
    access_server_through_hub: bool = _setting(
        flags.boolean, "BOOL", "false: without the filters that point pods at the hub", "true"
    )
    namespace: str = _setting(flags.dns_name, "NAME", "the namespace of the ConfigMap yurt-hub-cfg", "kube-system")
    working_mode: str = _setting(
        openyurt_flags.working_mode, "edge|cloud", "cloud: no offline cache, and no filters for edge nodes", "edge"
    )
    static_pod_dir: Path = _setting(
        flags.path, "DIR", "kubelet's static pods, for upgrades on request", "/etc/kubernetes/manifests"
    )
    mirror_idle_timeout: float = _setting(_DURATION, "DURATION", "how long a mirror outlasts its last reader", "30m")
    max_open_watches: int = _setting(
        _COUNT, "N", "the most watches that the node may have open, and as many again for all other callers", "5000"
    )
    enable_coordinator: bool = _setting(
        flags.boolean,
        "BOOL",
        "share reads with the pool (default: if the chart runs a coordinator for it, or one is embedded)",
    )
    coordinator_server_addr: tuple[str, ...] = _setting(
        _URLS, "URL[,URL]", "the coordinators, best first (default: the embedded one, else the manager's)"
    )
    coordinator_pki_dir: Path | None = _setting(
        flags.path, "DIR", "this node's pool certificate: ca.crt, tls.crt, tls.key (default: from the manager)"
    )
    embed_coordinator: tuple[str, int] | None = _setting(
        flags.host_and_port, "HOST:PORT", "also run the pool's coordinator in this process"
    )
    embed_coordinator_pki_dir: Path | None = _setting(
        flags.path, "DIR", "that coordinator's certificate (default: ../../coordinator from --coordinator-pki-dir)"
    )
    coordinator_grace_period: float = _setting(
        _DURATION, "DURATION", "how long a follower waits for a new leader before it reads from the cloud", "30s"
    )
    gateway_addr: str | None = _setting(
        values.optional(values.gateway_url),
        "URL",
        "a gateway, through which pool-scope resources cross the link as deltas",
    )
    gateway_ca_file: Path | None = _setting(
        values.optional(flags.path), "FILE", "the CA of the gateway's certificate (default: the cluster's)"
    )
    enable_relay: bool = _setting(
        flags.boolean, "BOOL", "use a neighbour's link while this hub's is down, and lend this one", "false"
    )
    relay_address: str | None = _setting(
        values.optional(values.own_address),
        "ADDRESS",
        "where neighbours reach this hub, also for images (default: the one that faces the coordinator)",
    )
    relay_port: int = _setting(
        flags.integer(0, 65535), "PORT", "the port for neighbours; 0: this hub's link is never lent", "10269"
    )
    image_registries: tuple[str, ...] = _setting(
        flags.several(values.registry),
        "URL[,URL]",
        "the only registries whose images the hub fetches (default: the chart's on an installed node, else none)",
    )
    image_mirror_port: int = _setting(flags.port, "PORT", "the image mirror's port on loopback", "10273")
    image_mirror_secure_port: int = _setting(
        flags.port, "PORT", "the same with TLS, for the containerd that `install` has set up", "10280"
    )
    image_peer_port: int = _setting(
        flags.integer(0, 65535), "PORT", "the port for the pool's other hubs; 0: no images are shared", "10274"
    )
    image_store_size: int | None = _setting(
        values.cache_size, "SIZE", "the most that the store of layers holds (default: a quarter of the free disk)"
    )
    image_store_min_free: int = _setting(
        flags.integer(0, 100), "PERCENT", "the share of the disk that the store of layers leaves free", "17"
    )
    enable_tunnel: bool | None = _setting(
        flags.boolean,
        "BOOL",
        "let the apiserver reach kubelet through the gateway (default: if the hub follows a chart that turns it on)",
    )
    kubelet_address: tuple[str, int] = _setting(
        flags.host_and_port, "HOST:PORT", "where kubelet listens, and all that the tunnel leads to", "127.0.0.1:10250"
    )
    leader_elect: bool = _setting(flags.boolean, "BOOL", "false: this hub never leads", "true")
    leader_elect_lease_duration: float = _setting(
        _DURATION, "DURATION", "how long a silent leader keeps the lease", "15s"
    )
    leader_elect_renew_deadline: float = _setting(
        _DURATION, "DURATION", "how long a leader goes on without a renewal", "10s"
    )
    leader_elect_retry_period: float = _setting(
        _DURATION, "DURATION", "the time between renewals of the lease, and between reports to the coordinator", "2s"
    )
    heartbeat_interval_seconds: int = _setting(_SECONDS, "N", "the silence after which the cloud is pinged", "10")
    heartbeat_timeout_seconds: int = _setting(_SECONDS, "N", "how long a ping is waited for", "2")
    heartbeat_failed_retry: int = _setting(_COUNT, "N", "failures in a row after which the link is down", "3")
    heartbeat_healthy_threshold: int = _setting(_COUNT, "N", "successes in a row after which the link is up again", "2")
    log_level: str = _setting(flags.one_of(*logs.LEVELS), "LEVEL", ", ".join(logs.LEVELS), "info")
    log_format: str = _setting(flags.one_of(*logs.FORMATS), "FORMAT", " or ".join(logs.FORMATS), "text")
    unneeded_flags: tuple[str, ...] = ()
    """The OpenYurt flags that were given but have no effect."""
    defaulted: frozenset[str] = frozenset()
    """The fields whose default `loading` has derived. `yurthub.identity` may know better for some of them."""
    host_name: str = ""
    arguments: tuple[str, ...] = dataclasses.field(default=(), repr=False, compare=False)
    """The daemon's command line, which may hold a token."""

    @property
    def pods_address(self) -> str | None:
        """The address at which pods reach the hub. None if the pods' port is turned off."""
        return self.dummy_if_ip if self.proxy_secure_port else None

    @property
    def longest_silence(self) -> int:
        """How many seconds the cloud may be silent before the link counts as down."""
        return self.heartbeat_interval_seconds + self.heartbeat_timeout_seconds * (self.heartbeat_failed_retry + 1)
