"""`doctor --offline-ready`: checks that pods would get addresses, reach Services and resolve names."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_text
from poolapi.contract import DNS_NAMESPACE, DNS_SERVICE, POOL_LABEL, SITE_DNS
from yurthub.admin.control_socket import ask_site
from yurthub.cli.doctor.findings import CannotTell, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.node import bypass, connections
from yurthub.cli.node.cached import Cached
from yurthub.cli.node.manifests import CNI, DNS, DNS_APPS, KUBE_PROXY, NODE_LOCAL_DNS, Manifest, Object
from yurthub.credentials.inherited import SERVING
from yurthub.overlay.site_dns import dns_addresses

_WRITE_TO_START_A_POD = {
    "calico": "Calico",
    "calico-ipam": "Calico",
    "cilium-cni": "Cilium",
    "kube-ovn": "Kube-OVN",
    "ovn-k8s-cni-overlay": "OVN-Kubernetes",
    "spiderpool": "Spiderpool",
    "whereabouts": "Whereabouts",
}
"""By plugin type, the CNIs that need a write to the API before a pod has its network."""
_LOCAL_CNI = "Use a CNI that takes addresses from the node's own range, such as flannel, or bridge with host-local."
_USE_THE_HUB = "Have it use the address in KUBERNETES_SERVICE_HOST, or set the chart's podsPort.kubernetesServiceNames."
_MOST_NAMED = 10


def bypassing(node: Node) -> Findings:
    if "node" not in node.status:
        yield fault("no hub answers, so which pods go round it is not known", "See `yurthub doctor`.")
        return
    port = node.status["podsPort"]
    with node.with_pods() as (cached, pods):
        add_ons = [each for each in pods if each.role]
        try:
            found = list(bypass.bypasses(pods, node.runtime, cached, node.status))
            running = [each for each, _ in bypass.running(add_ons, node.runtime)]
        except ConfigError as error:
            unknown = fault if add_ons else warning
            yield unknown(f"which pods bypass the hub is not known: {error}", "Start it, or see --runtime-endpoint.")
            return
        # Some CNIs' daemons only copy files.
        readers = [each for each in running if each.tokens() and each.role != CNI and each.app != NODE_LOCAL_DNS]
        unread = [each for each in readers if not cached.has_read(each) and all(each != it.pod for it in found)]
    for pod in (idle := [each for each in add_ons if each not in running]):
        yield fault(f"pod {pod.name}, the node's {pod.role}, is not running", f"See `yurthub logs {pod.name}`.")
    for pod in unread:
        cause = f"pod {pod.name}, the node's {pod.role}, has read nothing through the hub"
        yield fault(cause, f"Run `yurthub restart {pod.name}` while the link is up.")
    if port["serving"] and not any(
        (node.settings.root_dir / "pki" / each).exists() for each in ("serving.pem", SERVING)
    ):
        yield fault("the certificate of the pods' port is not on the disk", "Restart the hub while the link is up.")
    closed = "" if port["serving"] else f"Install the chart. Pods cannot reach the hub: {port['reason']}."
    for each in found:
        restart = "Run `yurthub install`." if each.pod.role else f"Run `yurthub restart {each.pod.name}`."
        fix = closed or (restart if each.is_old else _USE_THE_HUB)
        if each.pod.role:
            yield fault(f"pod {each.pod.name}, the node's {each.pod.role}, bypasses the hub: {each.cause}", fix)
        elif each.is_seen:
            yield warning(f"pod {each.pod.name} bypasses the hub: {each.cause}", fix)
    if quiet := [each.pod.name for each in found if not (each.pod.role or each.is_seen)]:
        names = ", ".join(quiet[:_MOST_NAMED]) + f" and {len(quiet) - _MOST_NAMED} more" * (len(quiet) > _MOST_NAMED)
        fix = closed or "If one of them calls the API, run `yurthub restart POD`."
        yield warning(f"these pods started without the hub's address: {names}", fix)
    if not (found or idle or unread):
        yield ok("no pod goes round the hub")


def _nested(value: Any) -> Iterator[Object]:
    """Yields every JSON object within a value. A meta-plugin holds the configuration of those that it calls."""
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nested(each)


def cni(node: Node) -> Findings:
    folder = Path(node.runtime_settings.get("cni", {}).get("confDir") or "/etc/cni/net.d")
    if not (files := sorted(each for each in folder.glob("*") if each.suffix in (".conf", ".conflist", ".json"))):
        raise CannotTell(f"{folder} has no network configuration")
    try:
        plugins = list(_nested(json.loads(read_text(files[0]))))  # the runtime uses the first
    except (ValueError, RecursionError):
        yield fault(f"{files[0]} is not JSON", "Correct or remove it: no pod can get a network.")
        return
    types = list(dict.fromkeys(each["type"] for each in plugins if isinstance(each.get("type"), str)))
    if writer := next((_WRITE_TO_START_A_POD[each] for each in types if each in _WRITE_TO_START_A_POD), ""):
        yield fault(f"{writer} must write to the API to give a pod its network, so no pod would start", _LOCAL_CNI)
    elif any("kubeconfig" in each for each in plugins):
        yield fault(f"a plugin in {files[0]} calls the API itself, for each pod that starts", _LOCAL_CNI)
    else:
        yield ok(f"no plugin in {files[0]} is known to need the cloud: {', '.join(types)}")


def cluster_dns(node: Node) -> Findings:
    own = node.settings.node_name
    view = ask_site(node.settings.disk_cache_path)
    nodes = view.nodes if view else ()
    is_filtered = "kube-proxy" in node.status.get("filters", {}).get("components", {}).get("sitedns", ())
    with node.with_pods() as (cached, pods):
        # kube-proxy may also run as a unit. A CNI that replaces it is not shown the site's DNS.
        uses_filter = any(each.role == KUBE_PROXY for each in pods) or _runs("kube-proxy")
        if is_filtered and uses_filter and nodes and (addresses := dns_addresses(own, nodes)):
            yield ok(f"the site's own DNS answers, at {', '.join(addresses)}")
        else:
            yield from _dns_by_service(cached, pods, own, {own, *(each.node for each in nodes if not each.silent)})


def _runs(program: str) -> bool:
    for pid in connections.processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_bytes().strip() == program.encode():
                return True
    return False


def _dns_by_service(cached: Cached, pods: list[Manifest], own: str, site: set[str]) -> Findings:
    """Checks the DNS pods that the operator runs, in place of the chart's."""
    slices = cached.everything("discovery.k8s.io/v1/endpointslices", "EndpointSlice") or []
    of_dns = [each for each in slices if (each["metadata"].get("labels") or {}).get("k8s-app") in DNS_APPS]
    hosts = {each.get("nodeName", "") for found in of_dns for each in found.get("endpoints") or ()}
    apps = {pod.app for pod in pods if pod.role == DNS} - {SITE_DNS, NODE_LOCAL_DNS}  # the last only caches
    hosts |= {own} if apps else set()
    service = cached.named("/v1/services", DNS_NAMESPACE, DNS_SERVICE, "Service") or {"metadata": {}, "spec": {}}
    topology = (service["metadata"].get("annotations") or {}).get("openyurt.io/topologyKeys")
    if service["spec"].get("internalTrafficPolicy") == "Local" or topology == "kubernetes.io/hostname":
        hosts &= {own}
    elif topology:
        hosts &= site
    fix = f"Give the Node the label {POOL_LABEL}, and see that its {SITE_DNS} pod in {DNS_NAMESPACE} is ready."
    if not hosts & site:
        yield fault(f"no DNS pod answers in the site ({', '.join(sorted(site))})", fix)
    elif hosts - site:
        yield fault(f"lookups also go to DNS pods outside the site, on {len(hosts - site)} nodes", fix)
    else:
        yield ok(f"DNS pods run on {', '.join(sorted(hosts))}")
