"""`doctor --offline-ready`: checks what would not survive if the node rebooted without the cloud."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from kubewire.errors import ConfigError
from poolapi.contract import AUTONOMY_DURATION, AUTONOMY_FOR_EVER
from yurthub.admin.control_socket import ask_site
from yurthub.cli.doctor.findings import CannotTell, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import finding
from yurthub.cli.node import obstacles
from yurthub.cli.node.cached import Cached, open_cached
from yurthub.cli.node.manifests import Manifest
from yurthub.diskcache import tables
from yurthub.diskcache.encryption import Keyring

_DNS_LABEL, _DNS_APPS = "k8s-app", ("kube-dns", "coredns", "node-local-dns")
_TIME_SOURCES = ("/sys/class/rtc/rtc0", "/var/lib/systemd/timesync/clock", "/etc/fake-hwclock.data")
_ONLINE = "Run kubelet through the hub once while the link is up."


@contextlib.contextmanager
def _with_pods(node: Node) -> Iterator[tuple[Cached, list[Manifest]]]:
    """Opens the cache, and yields it with the pods that should be running."""
    with contextlib.ExitStack() as stack:
        try:
            cached = stack.enter_context(open_cached(node.settings.disk_cache_path))
        except ConfigError:
            raise CannotTell("the cache cannot be read") from None
        if cached.pods is None:
            raise CannotTell("the node's pods are not known")
        yield cached, [each for _, each in sorted(cached.pods.items()) if not each.is_over]


def _named(pod: Manifest) -> str:
    return f"pod {'/'.join(pod.key)}"


def _or_else(found: list[tuple[Manifest, obstacles.Obstacle]], well: str) -> Findings:
    yield from (fault(f"{_named(pod)}: {each.cause}", each.remedy) for pod, each in found)
    if not found:
        yield ok(well)


def cache(node: Node) -> Findings:
    try:
        settings = node.load_settings()
    except ConfigError as error:
        yield fault(str(error), "Correct the configuration, or give doctor the flags that the hub has.")
        return
    with open_cached(settings.disk_cache_path) as cached:
        key = finding.cache_key(settings.cache_key_file, settings.root_dir)
        keyring = Keyring(key, settings.root_dir, may_change=False)
        damaged = [said for _, said in tables.faults(cached.sql, keyring)]
        needed = {
            "list of pods": cached.pods is not None,
            "Node": cached.knows("/v1/nodes", "", settings.node_name),
            "list of Services": cached.everything("/v1/services", "AnyObject") is not None,
        }
    if damaged:
        yield fault(f"{len(damaged)} entries cannot be used: {damaged[0]}", "See `yurthub cache verify`.")
    yield from (fault(f"kubelet's {what} is not in the cache", _ONLINE) for what, there in needed.items() if not there)
    if all(needed.values()) and not damaged:
        yield ok("it is sound, and has kubelet's Node, pods and Services")


def images(node: Node) -> Findings:
    with _with_pods(node) as (_, pods):
        has_image: Callable[[str], bool] = node.runtime.has_image
        try:
            node.runtime.pods()
        except ConfigError as error:
            yield warning(f"which images are on the node is not known: {error}", "Start it, or see --runtime-endpoint.")
            has_image = bool
        found = [(pod, each) for pod in pods for each in obstacles.with_images(pod.containers, has_image)]
    yield from _or_else(found, "no pod always pulls its image" if has_image is bool else "every pod's are on the node")


def volumes(node: Node) -> Findings:
    with _with_pods(node) as (cached, pods):
        found = [(pod, each) for pod in pods for each in obstacles.with_volumes(pod, cached)]
    yield from _or_else(found, "every pod's ConfigMaps, Secrets, claims and tokens are in the cache")


def restarts(node: Node) -> Findings:
    with _with_pods(node) as (_, pods):
        once = [each for each in pods if each.spec.get("restartPolicy") == "Never"]
    for pod in once:
        yield warning(f"{_named(pod)} has the restartPolicy Never", "Only the cloud can replace it. Use OnFailure.")
    if not once:
        yield ok("kubelet would start every pod again")


def cluster_dns(node: Node) -> Findings:
    with _with_pods(node) as (cached, pods):
        slices = cached.everything("discovery.k8s.io/v1/endpointslices", "EndpointSlice") or []
    view = ask_site(node.settings.disk_cache_path)
    site = {node.settings.node_name, *(each.node for each in (view.nodes if view else ()) if not each.silent)}

    def is_dns(metadata: dict[str, dict[str, str]]) -> bool:
        return (metadata.get("labels") or {}).get(_DNS_LABEL) in _DNS_APPS

    serving = [each for found in slices if is_dns(found["metadata"]) for each in found.get("endpoints") or ()]
    hosts = {each.get("nodeName", "") for each in serving}
    hosts |= {node.settings.node_name for pod in pods if is_dns(pod.metadata)}
    if not hosts & site:
        fix = "Run CoreDNS on the site, as a DaemonSet for one, and keep its Service's traffic there."
        yield fault(f"no DNS pod runs in the site ({', '.join(sorted(site))})", fix)
    elif hosts - site:
        fix = "Unless the Service keeps its traffic in the pool or on the node, some lookups will time out offline."
        yield warning(f"DNS pods also run outside the site, on {len(hosts - site)} nodes", fix)
    else:
        yield ok(f"DNS pods run on {', '.join(sorted(hosts))}")


def autonomy(node: Node) -> Findings:
    with _with_pods(node) as (cached, _):
        found = cached.get("/v1/nodes", "", node.settings.node_name, "AnyObject") or {}
    annotations = found.get("metadata", {}).get("annotations") or {}
    if AUTONOMY_DURATION in annotations or annotations.get(AUTONOMY_FOR_EVER) == "true":
        yield ok(f"the node is annotated for an outage of {annotations.get(AUTONOMY_DURATION, 'any length')[:40]}")
    else:
        fix = f"kubectl annotate node {node.settings.node_name} {AUTONOMY_DURATION}=72h"
        yield warning("the cloud would evict this node's pods, and they would end when the link returns", fix)


def boot_time(node: Node) -> Findings:
    if found := next((each for each in _TIME_SOURCES if Path(each).exists()), None):
        yield ok(f"the machine has its time from {found}")
    else:
        fix = "The hub copes, but pods refuse certificates as not yet valid. Install systemd-timesyncd or fake-hwclock."
        yield warning("the machine has no clock that outlasts a reboot, and would start in 1970", fix)
