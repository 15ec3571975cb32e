"""Completes the settings that were left unset, from the node's certificate and from what the cluster last said."""

from __future__ import annotations

import contextlib
import dataclasses

import msgspec

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem, common_name
from poolapi.contract import NODE_PREFIX
from yurthub.config import IPV6_PODS_ADDRESS, KUBELET_MODE, Settings
from yurthub.credentials.files import StateFile
from yurthub.credentials.node import KUBELET_PEM
from yurthub.identity.stored_settings import StoredSettings


class Learnt(msgspec.Struct, frozen=True, rename="camel"):
    """What the cluster last said of this node, for starts without the cloud. It is the stored `identity.json`."""

    format: int = 1
    node: str = ""
    host_name: str = ""
    """The machine's name at the time. A disk that is cloned to another machine does not bring the node's name along."""
    pool: str = ""
    """The pool that the Node's label names."""
    has_coordinator: bool | None = None
    """Whether the chart runs a coordinator for the hub's pool. None if the manager has not said."""
    pool_duration: str = ""
    """How long the manager keeps this node's pods without an annotation. Empty if it does not."""
    ipv6_only: bool = False
    site_leases: tuple[str, ...] | None = None
    """The chart's `pools.siteLeases`. None if the node is in no pool, or an earlier release wrote the file."""
    former_site_leases: tuple[tuple[str, ...], ...] = ()
    """Its values of the last minutes, so that a restart does not hide that a Lease has just moved."""
    image_registries: tuple[str, ...] = ()
    """The chart's `images.registries`."""


def learnt_file(settings: Settings) -> StateFile:
    return StateFile(settings.root_dir / "identity.json", 0o644)


def recall(settings: Settings) -> Learnt:
    """Returns what was learnt for this node. Another node's record counts for nothing."""
    return learnt_file(settings).record_of(settings.node_name, Learnt) or Learnt()


def name_in(pair: KeyPair | None) -> str:
    """Returns the node that a certificate is for, or "" if it is not a node's."""
    name = common_name(pair.certificate.certificates()[0].subject) if pair else ""
    return name.removeprefix(NODE_PREFIX) if name.startswith(NODE_PREFIX) else ""


def with_name(settings: Settings) -> Settings:
    """Without --node-name, takes the name from the certificate that the hub was given."""
    if "node_name" not in settings.defaulted:
        return settings
    name = ""
    with contextlib.suppress(ConfigError):  # `credentials` reports it, if it matters
        if settings.bootstrap_mode == KUBELET_MODE and not settings.kubeconfig:
            name = name_in(KeyPair(pem := Pem.read(KUBELET_PEM), pem))
        elif path := settings.kubeconfig or settings.bootstrap_file:
            name = name_in(load_kubeconfig(path, need_server=False, may_have_expired=True).key_pair)
    # A bootstrap file is often removed after the join.
    if not name and settings.bootstrap_file and (found := learnt_file(settings).decoded(Learnt)):
        name = found.node if found.host_name == settings.host_name else ""
    return dataclasses.replace(settings, node_name=name or settings.node_name)


def with_learnt(settings: Settings, learnt: Learnt) -> Settings:
    """Returns the settings with the pool, the use of a coordinator and the pods' address filled in."""
    pool, joins = settings.nodepool_name or learnt.pool or None, settings.enable_coordinator
    if not settings.coordinator_pki_dir:
        if "enable_coordinator" in settings.defaulted:
            joins = bool(learnt.has_coordinator)
        elif learnt.has_coordinator is False and not settings.coordinator_server_addr:
            joins = False
    address = settings.dummy_if_ip
    if address and learnt.ipv6_only and "dummy_if_ip" in settings.defaulted:
        address = IPV6_PODS_ADDRESS
    return dataclasses.replace(
        settings, nodepool_name=pool, enable_coordinator=bool(joins and pool), dummy_if_ip=address
    )


def completed(settings: Settings) -> Settings:
    """Returns the settings that a hub would run with, if it started now."""
    named = with_name(settings)
    return with_learnt(StoredSettings(named).in_force, recall(named))
