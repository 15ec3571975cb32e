"""Builds `Settings` from the flags and the configuration file, and checks that they are consistent."""

from __future__ import annotations

import argparse
import dataclasses
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from kubewire.runtime.documents import read_mapping
from yurthub.config import openyurt_flags
from yurthub.config.settings import CACHE_DIR, IPV4_PODS_ADDRESS, IPV6_PODS_ADDRESS, KUBELET_MODE, ROOT_DIR, Settings

_REDIRECTING_FILTERS = ("masterservice", "serviceenvupdater", "forwardkubesvctraffic")
_FIELDS = {field.name.replace("_", "-"): field for field in dataclasses.fields(Settings) if field.metadata}
SETTING_NAMES = frozenset(_FIELDS)


def _takes_list(field: dataclasses.Field[Any]) -> bool:
    return "[," in field.metadata["metavar"]


def add_flags(parser: flags.Parser, names: Iterable[str] = _FIELDS) -> None:
    parser.flag("--config", flags.path, "FILE", "the hub's settings as YAML, named like its flags without the --")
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
    """Parses and checks the daemon's settings. Only the daemon also accepts OpenYurt's other flags.

    Raises ConfigError.
    """
    openyurt_flags.add_to(parser)
    parsed = parser.parse(arguments)
    try:
        return _checked(Settings(**some_settings(parsed), arguments=tuple(arguments)))
    except ValueError as error:
        raise ConfigError(f"{error} (in {parsed.config} or the flags)" if parsed.config else str(error)) from None


def some_settings(parsed: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings by field name, without requiring any or checking them against each other.

    A flag overrides the file, and the file overrides the default. Raises ConfigError.
    """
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
    """Returns the file's settings by field name. Raises ConfigError."""
    try:
        values = _parsed(read_mapping(path))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    return {name: path.parent / value if isinstance(value, Path) else value for name, value in values.items()}


def overridden(settings: Settings, written: Mapping[str, Any]) -> Settings:
    """Returns the settings with some replaced, which are given as in the configuration file. Raises ValueError."""
    changed = dataclasses.replace(settings, **_parsed(written))
    filters = _disabled_filters(changed.disabled_resource_filters, changed.access_server_through_hub)
    return _checked(dataclasses.replace(changed, disabled_resource_filters=filters))


def _parsed(mapping: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name, written in mapping.items():
        if why := openyurt_flags.why_no_setting(name):
            raise ValueError(f"{name} is not a setting: {why}")
        if name not in _FIELDS:
            raise ValueError(f"unknown setting {name[:60]!r}{flags.suggestion(name, _FIELDS)}")
        field = _FIELDS[name]
        takes_list = _takes_list(field)
        if written is None and takes_list:
            raise ValueError(f"{name} has no value; write [] for none, or leave it out for the default")
        if written is None and name == "node-name":  # as a template leaves it, and the default could be another node
            raise ValueError(f"{name} has no value; leave it out for the name in the node's certificate")
        if written is None:
            continue
        if takes_list and isinstance(written, list) and all(isinstance(item, str) for item in written):
            written = ",".join(written)
        if not isinstance(written, str):
            raise ValueError(f"{name} must be {'a list of values' if takes_list else 'one value'}")
        try:
            values[field.name] = field.metadata["parse"](written.strip())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return values


def _disabled_filters(named: tuple[str, ...], through_hub: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(named if through_hub else named + _REDIRECTING_FILTERS))


def _completed(values: dict[str, Any]) -> dict[str, Any]:
    """Fills in the defaults that depend on the machine or on other settings."""
    embedded, pki = values["embed_coordinator"], values["coordinator_pki_dir"]
    own_coordinator = embedded and f"https://{flags.authority(flags.reachable(embedded[0]), embedded[1])}"
    dummy_address = IPV6_PODS_ADDRESS if ":" in values["bind_address"] else IPV4_PODS_ADDRESS
    host_name = socket.gethostname().strip().lower()
    derived = {
        "node_name": host_name,
        "node_users": (0, os.geteuid()),
        "root_dir": ROOT_DIR,
        "disk_cache_path": values["root_dir"] / "cache" if values["root_dir"] else CACHE_DIR,
        "cache_exclude_resources": (),
        "disabled_resource_filters": (),
        "discovery_token_ca_cert_hash": (),
        "hub_cert_organizations": (),
        "ignore_pool_settings": (),
        "image_registries": (),
        "dummy_if_ip": dummy_address if values["enable_dummy_if"] else None,
        "enable_coordinator": bool(embedded),
        "coordinator_server_addr": (own_coordinator,) if embedded else (),
        "embed_coordinator_pki_dir": pki and pki.absolute().parent.parent / "coordinator",
    }
    derived = {name: value for name, value in derived.items() if values[name] is None}
    values = values | derived | {"defaulted": frozenset(derived), "host_name": host_name}
    filters = _disabled_filters(values["disabled_resource_filters"], values["access_server_through_hub"])
    return values | {"disabled_resource_filters": filters}


def _checked(settings: Settings) -> Settings:
    joins = settings.join_token or settings.join_token_file or settings.bootstrap_file
    if settings.kubeconfig and settings.bootstrap_mode != KUBELET_MODE and (joins or settings.hub_cert_organizations):
        raise ValueError("with --kubeconfig the hub does not join; to join with that file, give it as --bootstrap-file")
    if (
        settings.embed_coordinator or (settings.enable_coordinator and settings.coordinator_pki_dir)
    ) and not settings.nodepool_name:
        raise ValueError("--nodepool-name is required to use a coordinator that the chart does not run")
    if settings.embed_coordinator and not settings.coordinator_pki_dir:
        raise ValueError("--coordinator-pki-dir is required to embed a coordinator")
    if settings.enable_coordinator and settings.coordinator_pki_dir and not settings.coordinator_server_addr:
        raise ValueError("--coordinator-server-addr is required with --coordinator-pki-dir")
    may_join = "enable_coordinator" in settings.defaulted and not settings.coordinator_pki_dir
    if settings.enable_relay and not (settings.enable_coordinator or may_join):
        raise ValueError("--enable-coordinator is required with --enable-relay, since neighbours meet there")
    if settings.gateway_ca_file and not settings.gateway_addr:
        raise ValueError("--gateway-addr is required with --gateway-ca-file")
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
