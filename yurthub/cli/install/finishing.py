"""What `install` does once the hub and kubelet work: it restarts the add-ons, and says if the node is offline-ready."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from urllib.parse import urlencode

from kubewire.client.kubeconfig import load_kubeconfig
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from yurthub.cli import hub_status
from yurthub.cli.doctor import command
from yurthub.cli.doctor.findings import Severity
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import add_ons, suitability
from yurthub.cli.install.calls import Server
from yurthub.cli.install.transaction import NotBackError, say
from yurthub.cli.install.waiting import wait_until
from yurthub.cli.node import obstacles, pods
from yurthub.cli.node.arguments import manifests_in
from yurthub.cli.node.cached import open_cached
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.pull_records import private_images
from yurthub.cli.node.runtime import Runtime
from yurthub.cli.node.site_images import SiteImages
from yurthub.config import Settings
from yurthub.identity.defaults import completed

_MANAGER_SECONDS = 60.0


def _patiently(lacking: Callable[[], str], seconds: float) -> None:
    """Waits for something that the node can do without. The verdict names it if it does not come."""
    with contextlib.suppress(NotBackError):
        wait_until("", lacking, seconds)


def wait_for_pods_port(settings: Settings, seconds: float) -> None:
    """Waits until the hub knows its pool and can serve pods, so that kubelet's first lists show the hub's address."""

    def lacking() -> str:
        status = hub_status.status(settings.bind_address, settings.serve_port)
        identity, port = status.get("identity", {}), status.get("podsPort", {})
        if not identity.get("settled"):
            return "its pool"
        return "its certificate" if identity["chart"] and port["address"] and not port["serving"] else ""

    _patiently(lacking, min(seconds, _MANAGER_SECONDS))


def outdated_add_ons(settings: Settings, runtime: Runtime) -> list[Manifest]:
    """Returns the add-ons that a restart would send through the hub. Raises ConfigError."""
    port = hub_status.status(settings.bind_address, settings.serve_port).get("podsPort", {})
    if not port.get("serving") or {"*", "masterservice"} & set(completed(settings).disabled_resource_filters):
        return []
    manifests = [each for each in manifests_in(settings.disk_cache_path)[0].values() if not each.is_over]
    return add_ons.with_address(add_ons.in_order(manifests), runtime, lambda address: address != port["address"])


def preview(settings: Settings, *, restarts: bool) -> None:
    """Says which pods would be restarted. Before the first install no pod is cached, so the cloud is asked."""
    if not (restarts and settings.pods_address):
        return
    try:
        manifests = list(manifests_in(settings.disk_cache_path)[0].values()) or _pods_by_kubelets_way(
            settings.node_name
        )
        hub = completed(settings).pods_address
        for pod in add_ons.with_address(add_ons.in_order(manifests), Runtime(None), lambda address: address != hub):
            say(f"Would restart {pod.name}, the node's {pod.role}.")
    except (ConfigError, *PEER_ERRORS) as error:
        say(f"Would restart kube-proxy, the CNI's daemon and the DNS, whose pods are not known: {describe(error)}")


def _pods_by_kubelets_way(node: str) -> list[Manifest]:
    kubelet = suitability.running_kubelet()
    assert kubelet.kubeconfig
    server = Server.of(load_kubeconfig(kubelet.kubeconfig), kubelet.environment)
    listed = server.call(f"/api/v1/pods?{urlencode({'fieldSelector': f'spec.nodeName={node}'})}")
    return [Manifest.of(each) for each in listed["items"]]


def _sure_to_start(outdated: list[Manifest], settings: Settings, runtime: Runtime) -> list[Manifest]:
    """Leaves out, and names, the pods that would need a registry. Raises ConfigError."""
    if not outdated:
        return []
    with open_cached(settings.disk_cache_path) as cached:
        site = SiteImages(settings.root_dir, settings.cache_key_file, cached, runtime.image_id)
        risks = [
            next(obstacles.with_images(each, cached, runtime.image_id, private_images(), site), None)
            for each in outdated
        ]
    for pod, risk in zip(outdated, risks, strict=True):
        if risk:
            say(f"Note: {pod.name} is not restarted, since it may not start again: {risk[1].cause}.")
    return [pod for pod, risk in zip(outdated, risks, strict=True) if not risk]


def restart_add_ons(settings: Settings, seconds: float) -> None:
    runtime = Runtime(None)
    try:
        add_ons.restart_all(_sure_to_start(outdated_add_ons(settings, runtime), settings, runtime), runtime, seconds)
    except ConfigError as error:
        say(f"Note: no pod was restarted: {error}")


def wait_for_pods(settings: Settings, seconds: float) -> None:
    """Waits until the add-ons are ready, and so have read what they need."""

    def lacking() -> str:
        manifests, runtime = manifests_in(settings.disk_cache_path)[0], Runtime(None)
        held = runtime.pods()
        seen_ready = {
            (row["namespace"], row["name"])
            for row in pods.of_node(settings.disk_cache_path, runtime)[0]
            if row["ready"]
        }
        for pod in add_ons.in_order(each for each in manifests.values() if not each.is_over):
            # Just after a restart, the status is still that of the earlier container.
            running = (
                {each.id for each in held[pod.key].containers.values() if each.running} if pod.key in held else set()
            )
            if not (pod.key in seen_ready and pod.ready_containers and pod.ready_containers <= running):
                return pod.name
        cache = hub_status.status(settings.bind_address, settings.serve_port).get("cache")
        return "the cache" if not cache or cache["unsaved"] else ""

    _patiently(lacking, seconds)


def say_verdict(settings: Settings) -> None:
    node = Node(lambda: completed(settings), Runtime(None))
    found = [(name, each) for name, each in command.examine(node, command.OFFLINE_CHECKS) if each.fix]
    for name, each in found:
        for line in command.lines(name, each):
            say(line)
    if faults := sum(each.verdict is Severity.FAULT for _, each in found):
        say(f"This node is NOT offline-ready: mend the {'fault' if faults == 1 else f'{faults} faults'} above.")
    else:
        say("This node is offline-ready.")
