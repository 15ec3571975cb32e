"""The daemon's settings: one table for the flags, the configuration file and the help."""

from __future__ import annotations

import argparse
import dataclasses
import ipaddress
import os
import pwd
import re
import socket
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubewire import flags, limits, logs
from kubewire.documents import read_mapping
from kubewire.errors import ConfigError
from kubewire.resources import EVENTS, Resource
from yurthub.filters.names import FILTER_NAMES
from yurthub.openyurt import flags as openyurt_flags

SERVE_PORT = "10267"
PROXY_PORT = "10261"
SECURE_PORT = "10268"
KUBELET_MODE = "kubeletcertificate"
_ROOT_DIR = Path("/var/lib/yurthub")
_CACHE_DIR = Path("/etc/kubernetes/cache")
_REDIRECTING_FILTERS = ("masterservice", "serviceenvupdater", "forwardkubesvctraffic")


def _user(text: str) -> int:
    if text.isascii() and text.isdigit():
        return int(text)
    try:
        return pwd.getpwnam(text).pw_uid
    except (KeyError, ValueError):
        raise ValueError(f"this machine has no user {text!r}") from None


def pool_scope_resource(text: str) -> Resource:
    resource = Resource.parse(text)
    if resource.qualified_name == "secrets":
        raise ValueError("Secrets cannot be pool-scope, because every member of the pool could read them")
    if resource.qualified_name in EVENTS:
        raise ValueError("Events cannot be pool-scope: many expire under one version, so a watch cannot be resumed")
    return resource


def _cache_size(text: str) -> int:
    if (size := flags.size(text)) < limits.MIB:
        raise ValueError(f"{text!r} is less than 1Mi")
    return size


def join_token(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]{6}\.[a-z0-9]{16}", text):
        raise ValueError("a join token is 6 lower-case letters or digits, a dot, and 16 more")
    return text


def _optional(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """OpenYurt's manifests pass some flags empty."""
    return lambda text: parse(text) if text else None


def _pin(text: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", text.lower()):
        raise ValueError("a CA's hash is sha256: and 64 hexadecimal digits")
    return text.lower()


def _group(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,64}", text):
        raise ValueError(f"{text[:80]!r} is not a group's name of at most 64 ASCII characters with no space")
    if not re.fullmatch(r"(?!openyurt:tenant:).*|openyurt:tenant:[a-z0-9]([-a-z0-9]*[a-z0-9])?", text):
        raise ValueError(f"{text!r} does not end in a namespace's name")
    return text


def _lifetime(text: str) -> float:
    if not 600 <= (seconds := flags.positive_duration(text)) < 2**31:
        raise ValueError("Kubernetes takes a lifetime from 10m to 68 years")
    return seconds


def _own_address(text: str) -> str:
    address = ipaddress.ip_address(text)
    if address.is_unspecified or address.is_multicast or "%" in text:
        raise ValueError(f"{text!r} is not an address that an interface can have")
    return str(address)


def _interface(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][-A-Za-z0-9_.]{0,14}", text):
        raise ValueError(f"{text!r} is not an interface's name of at most 15 letters, digits, '-', '_' and '.'")
    return text


def _setting(parse: Callable[[str], Any], metavar: str, text: str, default: str | None = None) -> Any:
    """A default is given as it would be typed. Without one, the setting is None or is filled in later."""
    return dataclasses.field(
        repr=metavar != "TOKEN", metadata={"parse": parse, "metavar": metavar, "text": text, "default": default}
    )


_URLS = flags.several(flags.https_url)
_COUNT = flags.integer(1, 1_000_000)
_SECONDS = flags.integer(1, 3600)
_DURATION = flags.positive_duration


@dataclass(frozen=True, kw_only=True)
class Settings:
    kubeconfig: Path | None = _setting(
        flags.path, "FILE", "the node's credential and the cluster's CA, in place of joining"
    )
    join_token: str | None = _setting(_optional(join_token), "TOKEN", "a bootstrap token to join with")
    join_token_file: Path | None = _setting(
        flags.path, "FILE", "holds one, and is read again when it is needed (default: a systemd credential)"
    )
    bootstrap_file: Path | None = _setting(
        _optional(flags.path), "FILE", "a kubeconfig to join with, which has a token or kubelet's certificate"
    )
    bootstrap_mode: str = _setting(
        flags.one_of("token", KUBELET_MODE), "MODE", f"token, or {KUBELET_MODE} to use kubelet's own", "token"
    )
    discovery_token_ca_cert_hash: tuple[str, ...] = _setting(
        flags.several(_pin), "HASH[,HASH]", "sha256:... of the cluster's CA, as kubeadm prints it"
    )
    discovery_token_unsafe_skip_ca_verification: bool = _setting(
        flags.boolean, "BOOL", "with no hash, trust a CA that is signed with the join token", "false"
    )
    hub_cert_organizations: tuple[str, ...] = _setting(
        flags.several(_group), "GROUP[,GROUP]", "more groups for the node's certificate, which the chart must list"
    )
    certificate_lifetime: float | None = _setting(
        _lifetime, "DURATION", "how long the certificates that the hub asks for last (default: as the signer likes)"
    )
    server_addr: tuple[str, ...] | None = _setting(_URLS, "URL[,URL]", "the apiservers (default: the kubeconfig's)")
    lb_mode: str = _setting(
        flags.one_of("sticky", "rr", "priority"),
        "MODE",
        "which of them: sticky (the last that answered), rr (each in turn) or priority (the first that is ready)",
        "sticky",
    )
    node_name: str = _setting(flags.dns_name, "NAME", "this node's name (default: the host name)")
    nodepool_name: str | None = _setting(
        _optional(flags.dns_name), "NAME", "the pool to join, and the NodePool to take pool-scope resources from"
    )
    node_users: tuple[int, ...] = _setting(
        flags.several(_user),
        "USER[,USER]",
        "local users whose requests without credentials are the node's (default: root and the hub's own)",
    )
    root_dir: Path = _setting(flags.path, "DIR", f"the hub's state (default: {_ROOT_DIR})")
    disk_cache_path: Path = _setting(
        flags.path, "DIR", f"what is kept for use offline (default: cache/ under a given --root-dir, else {_CACHE_DIR})"
    )
    cache_max_size: int = _setting(_cache_size, "SIZE", "the most that the offline cache holds", "256Mi")
    cache_max_idle: float = _setting(
        _DURATION, "DURATION", "how long, with the link up, it keeps what nobody asks for", "720h"
    )
    cache_exclude_resources: tuple[Resource, ...] = _setting(
        flags.several(Resource.parse), "G/V/R[,G/V/R]", "resources that it leaves out, in all of their versions"
    )
    cache_key_file: Path | None = _setting(
        flags.path,
        "FILE",
        "its key for Secrets and tokens (default: a systemd credential, else cache.key in --root-dir)",
    )
    bind_address: str = _setting(flags.host, "ADDRESS", "where health, status and metrics are served", "127.0.0.1")
    serve_port: int = _setting(flags.port, "PORT", "their port", SERVE_PORT)
    bind_proxy_address: str = _setting(flags.host, "ADDRESS", "where the plain-HTTP proxy listens", "127.0.0.1")
    proxy_port: int = _setting(flags.port, "PORT", "its port", PROXY_PORT)
    proxy_secure_port: int = _setting(
        flags.integer(0, 65535), "PORT", "the TLS port, for pods and kubelet; 0 turns it off", SECURE_PORT
    )
    enable_dummy_if: bool = _setting(flags.boolean, "BOOL", "make an interface with the pods' address", "true")
    dummy_if_ip: str | None = _setting(
        _optional(_own_address),
        "ADDRESS",
        "the pods' address (default: 169.254.2.1, or fd00::2:1 if --bind-address is IPv6; none with no interface)",
    )
    dummy_if_name: str = _setting(_interface, "NAME", "that interface's name", "hub-dummy0")
    pool_scope_resources: tuple[Resource, ...] = _setting(
        flags.several(pool_scope_resource),
        "G/V/R[,G/V/R]",
        "the resources that are read once and shared",
        "/v1/services,/v1/endpoints,discovery.k8s.io/v1/endpointslices",
    )
    consistent_reads: str = _setting(
        flags.one_of("mirror", "cloud"), "mirror|cloud", "what answers a read with no resourceVersion", "mirror"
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
        _COUNT, "N", "the node may have this many, and other callers as many again", "5000"
    )
    enable_coordinator: bool = _setting(
        flags.boolean, "BOOL", "share reads with the pool (default: false, unless embedded)"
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
        flags.path, "DIR", "its certificate (default: ../../coordinator from --coordinator-pki-dir)"
    )
    coordinator_grace_period: float = _setting(
        _DURATION, "DURATION", "how long a follower waits for a new leader before it reads from the cloud", "30s"
    )
    leader_elect: bool = _setting(flags.boolean, "BOOL", "false: this hub never leads", "true")
    leader_elect_lease_duration: float = _setting(
        _DURATION, "DURATION", "how long a silent leader keeps the lease", "15s"
    )
    leader_elect_renew_deadline: float = _setting(
        _DURATION, "DURATION", "how long a leader goes on without a renewal", "10s"
    )
    leader_elect_retry_period: float = _setting(
        _DURATION, "DURATION", "the time between renewals and between reports", "2s"
    )
    heartbeat_interval_seconds: int = _setting(_SECONDS, "N", "the silence after which the cloud is pinged", "10")
    heartbeat_timeout_seconds: int = _setting(_SECONDS, "N", "how long a ping is waited for", "2")
    heartbeat_failed_retry: int = _setting(_COUNT, "N", "failures in a row after which the link is down", "3")
    heartbeat_healthy_threshold: int = _setting(_COUNT, "N", "successes in a row after which it is up again", "2")
    log_level: str = _setting(flags.one_of(*logs.LEVELS), "LEVEL", ", ".join(logs.LEVELS), "info")
    log_format: str = _setting(flags.one_of(*logs.FORMATS), "FORMAT", " or ".join(logs.FORMATS), "text")
    unneeded_flags: tuple[str, ...] = ()
    """Those of OpenYurt's that were given, and have no effect."""

    @property
    def pods_address(self) -> str | None:
        """None if there is to be no port for pods."""
        return self.dummy_if_ip if self.proxy_secure_port else None


_FIELDS = {field.name.replace("_", "-"): field for field in dataclasses.fields(Settings) if field.metadata}


def _takes_list(field: dataclasses.Field[Any]) -> bool:
    return "[," in field.metadata["metavar"]


def add_flags(parser: flags.Parser, names: Iterable[str] = _FIELDS) -> None:
    parser.flag("--config", flags.path, "FILE", "these settings as YAML, by their names without the dashes in front")
    for name in names:
        field = _FIELDS[name]
        about = field.metadata
        text = about["text"] + (f" (default: {about['default']})" if about["default"] else "")
        parser.flag(
            f"--{name}",
            about["parse"],
            about["metavar"],
            text,
            default=argparse.SUPPRESS,
            action="extend" if _takes_list(field) else "store",
        )


def load_settings(parser: flags.Parser, arguments: Sequence[str]) -> Settings:
    """For the daemon, which alone also takes OpenYurt's other flags. Raises ConfigError."""
    openyurt_flags.add_to(parser)
    parsed = parser.parse(arguments)
    try:
        return _checked(Settings(**some_settings(parsed)))
    except ValueError as error:
        raise ConfigError(f"{error} (in {parsed.config} or the flags)" if parsed.config else str(error)) from None


def some_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """By field name, with none required. A flag beats the file, and the file the default. Raises ConfigError."""
    values = {
        field.name: field.metadata["default"] and field.metadata["parse"](field.metadata["default"])
        for field in _FIELDS.values()
    }
    given = {
        name: tuple(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in vars(parsed).items()
        if name in values
    }
    configured = read_config(parsed.config) if parsed.config else {}
    return _completed(values | configured | openyurt_flags.settings_of(parsed) | given)


def read_config(path: Path) -> dict[str, Any]:
    values = {}
    for name, written in read_mapping(path).items():
        if why := openyurt_flags.why_no_setting(name):
            raise ConfigError(f"{path}: {name} is not a setting: {why}")
        if name not in _FIELDS:
            raise ConfigError(f"{path}: unknown setting {name[:60]!r}{flags.suggestion(name, _FIELDS)}")
        field = _FIELDS[name]
        takes_list = _takes_list(field)
        if written is None and takes_list:
            raise ConfigError(f"{path}: {name} has no value; write [] for none, or leave it out for the default")
        if written is None:
            continue
        if takes_list and isinstance(written, list) and all(isinstance(item, str) for item in written):
            written = ",".join(written)
        if not isinstance(written, str):
            raise ConfigError(f"{path}: {name} must be {'a list of values' if takes_list else 'one value'}")
        try:
            value = field.metadata["parse"](written.strip())
        except ValueError as error:
            raise ConfigError(f"{path}: {name}: {error}") from None
        values[field.name] = path.parent / value if isinstance(value, Path) else value
    return values


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """Fills in the defaults that depend on the machine or on other settings."""
    embedded, pki = values["embed_coordinator"], values["coordinator_pki_dir"]
    own_coordinator = embedded and f"https://{flags.authority(flags.reachable(embedded[0]), embedded[1])}"
    dummy_address = "fd00::2:1" if ":" in values["bind_address"] else "169.254.2.1"
    derived = {
        "node_name": socket.gethostname().strip().lower(),
        "node_users": (0, os.geteuid()),
        "root_dir": _ROOT_DIR,
        "disk_cache_path": values["root_dir"] / "cache" if values["root_dir"] else _CACHE_DIR,
        "cache_exclude_resources": (),
        "disabled_resource_filters": (),
        "discovery_token_ca_cert_hash": (),
        "hub_cert_organizations": (),
        "dummy_if_ip": dummy_address if values["enable_dummy_if"] else None,
        "enable_coordinator": bool(embedded),
        "coordinator_server_addr": (own_coordinator,) if embedded else (),
        "embed_coordinator_pki_dir": pki and pki.absolute().parent.parent / "coordinator",
    }
    values = values | {name: value for name, value in derived.items() if values[name] is None}
    if not values["access_server_through_hub"]:
        values["disabled_resource_filters"] += _REDIRECTING_FILTERS
    return values


def _checked(settings: Settings) -> Settings:
    joins = settings.join_token or settings.join_token_file or settings.bootstrap_file
    if settings.kubeconfig and settings.bootstrap_mode != KUBELET_MODE and (joins or settings.hub_cert_organizations):
        raise ValueError("with --kubeconfig the hub does not join; to join with that file, give it as --bootstrap-file")
    if (settings.enable_coordinator or settings.embed_coordinator) and not settings.nodepool_name:
        raise ValueError("--nodepool-name is required to use a coordinator")
    if settings.embed_coordinator and not settings.coordinator_pki_dir:
        raise ValueError("--coordinator-pki-dir is required to embed a coordinator")
    if settings.enable_coordinator and settings.coordinator_pki_dir and not settings.coordinator_server_addr:
        raise ValueError("--coordinator-server-addr is required with --coordinator-pki-dir")
    lease, deadline = settings.leader_elect_lease_duration, settings.leader_elect_renew_deadline
    if not deadline < lease <= 86400:
        raise ValueError(
            "--leader-elect-lease-duration must be longer than --leader-elect-renew-deadline, and at most 24h"
        )
    if not 1.2 * settings.leader_elect_retry_period < deadline or settings.leader_elect_retry_period > 3600:
        raise ValueError(
            "--leader-elect-renew-deadline must be over 1.2 times --leader-elect-retry-period, which is at most 1h"
        )
    return settings
