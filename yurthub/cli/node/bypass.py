"""Finds the pods that reach the apiserver without the hub. Nothing that they read is there during an outage."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from kubewire.runtime import flags
from yurthub.cli.hub_status import Status
from yurthub.cli.node import connections
from yurthub.cli.node.cached import Cached
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.runtime import Process, Runtime

_SERVICE_NAME = re.compile(r"\bkubernetes\.default\b")


class Bypass(NamedTuple):
    """A pod that goes round the hub, and how that shows."""

    pod: Manifest
    cause: str
    is_old: bool
    """Whether it has the apiserver's address from kubelet, which gives the hub's at a restart."""
    is_seen: bool
    """False if nothing shows that the pod calls the API at all."""


@dataclass(frozen=True)
class DirectWays:
    """The ways to the apiserver that leave the hub out."""

    addresses: frozenset[connections.Address]
    by_service: bool
    """Whether the `kubernetes` Service is one of them. The hub can stand in for it."""

    @classmethod
    def of(cls, cached: Cached, status: Status) -> DirectWays:
        by_service = not status["podsPort"]["kubernetesServiceNames"]
        found: list[tuple[str, int]] = []
        if by_service and (service := cached.named("/v1/services", "default", "kubernetes", "Service")):
            found += [(each, 443) for each in service["spec"].get("clusterIPs") or ()]
        if endpoints := cached.named("discovery.k8s.io/v1/endpointslices", "default", "kubernetes", "EndpointSlice"):
            hosts = [address for each in endpoints.get("endpoints") or () for address in each["addresses"]]
            found += [(host, port["port"]) for host in hosts for port in endpoints.get("ports") or ()]
        server = urlsplit(status["cloud"]["server"])
        # Offline, a name could take long to fail.
        only_numbers = 0 if status["cloud"]["healthy"] else socket.AI_NUMERICHOST
        with contextlib.suppress(OSError):
            resolved = socket.getaddrinfo(server.hostname, server.port or 443, flags=only_numbers)
            found += [(str(each[4][0]), int(each[4][1])) for each in resolved]
        return cls(frozenset((ipaddress.ip_address(host), port) for host, port in found), by_service)


def running(pods: Iterable[Manifest], runtime: Runtime) -> Iterator[tuple[Manifest, list[Process]]]:
    """Yields each pod that runs, with its containers' processes. Raises ConfigError."""
    held = runtime.pods()
    for pod in pods:
        containers = held[pod.key].containers.values() if pod.key in held else ()
        if processes := [found for each in containers if each.running and (found := runtime.process(each))]:
            yield pod, processes


def apiserver_of(process: Process) -> str:
    """Returns the address at which the container was told to find the apiserver."""
    return process.environment.get("KUBERNETES_SERVICE_HOST", "")


def bypasses(pods: Iterable[Manifest], runtime: Runtime, cached: Cached, status: Status) -> Iterator[Bypass]:
    """Raises ConfigError."""
    ways, hub = DirectWays.of(cached, status), status["podsPort"]["address"]
    for pod, processes in running((each for each in pods if each.role or not each.is_static), runtime):
        is_old = bool(pod.tokens()) and any(apiserver_of(each) != hub for each in processes)
        if peers := {peer for each in processes for peer in connections.peers_of(each.pid)} & ways.addresses:
            where = min(flags.authority(str(host), port) for host, port in peers)
            yield Bypass(pod, f"it connects to the apiserver at {where}", is_old, is_seen=True)
        elif ways.by_service and pod.tokens() and any(map(_SERVICE_NAME.search, _settings(pod, processes, cached))):
            yield Bypass(pod, "it is set up to call kubernetes.default.svc", is_old, is_seen=True)
        elif is_old:
            yield Bypass(pod, "it started without the hub's address", is_old, is_seen=False)


def _settings(pod: Manifest, processes: Iterable[Process], cached: Cached) -> Iterator[str]:
    for each in processes:
        yield from (*each.arguments, *each.environment.values())
    for resource, name, _ in pod.references():
        if resource == "configmaps" and name != "kube-root-ca.crt":
            data: Mapping[str, str] = (cached.get("/v1/configmaps", pod.key[0], name, "ConfigMap") or {}).get(
                "data"
            ) or {}
            yield from data.values()
