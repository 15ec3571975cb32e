"""The objects that make up a pool's coordinator. It has no I/O."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kubewire.runtime import flags
from poolapi import contract, etcd_roster

Object = dict[str, Any]

ACCOUNT = "yurthub-coordinator"
POOL = "yurthub.io/pool"
DIGEST = "yurthub.io/digest"
_MANAGED_BY = {"app.kubernetes.io/managed-by": "yurthub-manager"}
MANAGED = "app.kubernetes.io/managed-by=yurthub-manager"
_PKI, _DATA, _ROSTER = "/etc/pool-coordinator", "/var/lib/pool-coordinator", "/run/pool-coordinator"
_ETCD = "etcd"


@dataclass(frozen=True, slots=True, order=True)
class Placement:
    """One coordinator pod, and the URL at which hubs reach it. Instances sort in the order that hubs should prefer.

    Readiness is left out: the cloud does not know it for a node that is cut off.
    """

    leaving: bool
    created: str
    name: str
    pool: str
    url: str
    uid: str = ""
    roster: str | None = field(default=None, compare=False)
    """The roster that the pod has been given, or "" for none. None if it runs no etcd."""
    node: str = ""


def placement(pod: Object) -> Placement:
    metadata, status, annotations = pod["metadata"], pod.get("status") or {}, pod["metadata"].get("annotations") or {}
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    ports = [port["containerPort"] for each in containers for port in each.get("ports") or ()]
    runs = ports and status.get("hostIP") and status.get("phase") not in ("Failed", "Succeeded")
    # Mirror pods are ignored: any node may create one, in any namespace and with any labels.
    static = "kubernetes.io/config.mirror" in annotations
    url = f"https://{flags.authority(status['hostIP'], ports[0])}" if runs and not static else ""
    roster = annotations.get(etcd_roster.ANNOTATION, "") if containers[-1].get("name") == _ETCD else None
    about = metadata["creationTimestamp"], metadata["name"], metadata["labels"].get(POOL, "")
    node = pod["spec"].get("nodeName", "")
    return Placement("deletionTimestamp" in metadata, *about, url, metadata.get("uid", ""), roster, node)


def own_metadata(name: str) -> Object:
    return {"name": name, "labels": dict(_MANAGED_BY)}


def pool_metadata(pool: str, account: Object) -> Object:
    """Returns the metadata of a pool's objects.

    The chart's ServiceAccount owns them, so they go when the chart does.
    """
    metadata = {"name": contract.pool_object_name(pool), "labels": _MANAGED_BY | {POOL: pool}}
    owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": ACCOUNT, "uid": account["metadata"]["uid"]}
    return metadata | {"ownerReferences": [owner]}


def encoded(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(content).decode() for name, content in files.items()}


def decoded(secret: Object | None) -> dict[str, bytes]:
    return {name: base64.b64decode(text) for name, text in ((secret or {}).get("data") or {}).items()}


def replicas(members: int, settings: contract.ClusterSettings) -> int:
    """Returns how many coordinators a pool runs.

    A node that is alone has nobody to share with. But the site's Leases need one, and three to outlast a loss.
    """
    if settings.site_leases and settings.coordinator.replicas:
        return min(max(settings.coordinator.replicas, 3), members)
    return min(settings.coordinator.replicas, members) if members > 1 else 0


def record(authority: bytes, placements: Iterable[Placement], count: int) -> dict[str, str]:
    """Returns the data of the ConfigMap from which a pool's hubs learn its CA and its coordinators' URLs."""
    urls = dict.fromkeys(each.url for each in sorted(placements) if each.url)
    return {"ca.crt": authority.decode(), "servers": ",".join(urls), "replicas": str(count)}


def deployment(pool: str, count: int, metadata: Object, settings: contract.ClusterSettings) -> Object:
    """Builds a pool's Deployment. It uses the host's network, so that hubs reach it with no CNI, kube-proxy or DNS."""
    given, selector = settings.coordinator, {"app.kubernetes.io/name": "pool-coordinator", POOL: pool}
    arguments = {
        "pool": pool,
        "port": given.port,
        "pki-dir": _PKI,
        "members-file": f"{_PKI}/members",
        "data-dir": _DATA,
    }
    container = given.container | {
        "name": "coordinator",
        "command": ["pool-coordinator", "serve", "--bind-address=$(HOST_IP)"],
        "args": [*(f"--{name}={value}" for name, value in arguments.items()), *given.container.get("args", ())],
        "env": [
            {"name": "HOST_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
            *given.container.get("env", ()),
        ],
        "ports": [{"name": "pool", "containerPort": given.port, "hostPort": given.port}],
        "readinessProbe": {"tcpSocket": {"port": given.port}, "periodSeconds": 5},
        "volumeMounts": [
            {"name": "pki", "mountPath": _PKI, "readOnly": True},
            {"name": "data", "mountPath": _DATA},
            *given.container.get("volumeMounts", ()),
        ],
    }
    affinity = given.pod.get("affinity") or {}
    in_pool = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": _in_pool(pool, settings)}}
    pod = given.pod | {
        "hostNetwork": True,
        "dnsPolicy": "Default",
        "enableServiceLinks": False,
        "serviceAccountName": ACCOUNT,
        "automountServiceAccountToken": False,
        "affinity": affinity | {"nodeAffinity": (affinity.get("nodeAffinity") or {}) | in_pool},
        "containers": [container],
        "volumes": [
            {"name": "pki", "secret": {"secretName": metadata["name"]}},
            {"name": "data", "emptyDir": {}},
            *given.pod.get("volumes", ()),
        ],
    }
    # One coordinator runs on while another's image arrives. A lone one is replaced on another node, since the port is
    # the node's. Not Recreate, which would also wait for ever for a pod on a dead node.
    rolling = {"maxSurge": 1, "maxUnavailable": 0} if count == 1 else {"maxSurge": 0, "maxUnavailable": 1}
    if settings.site_leases:  # etcd keeps its quorum only if its members go one at a time
        pod, rolling = _with_etcd(pod, given.etcd), {"maxSurge": 0, "maxUnavailable": 1}
    spec = {
        "replicas": count,
        "revisionHistoryLimit": 2,
        "minReadySeconds": 10,  # for the hubs to hear of a new one
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
        "template": {"metadata": {"labels": selector | _MANAGED_BY}, "spec": pod},
    }
    digest = hashlib.sha256(msgspec.json.encode([metadata, spec], order="sorted")).hexdigest()[:16]
    return {"metadata": metadata | {"annotations": {DIGEST: digest}}, "spec": spec}


def _with_etcd(pod: Object, etcd: contract.EtcdContainer) -> Object:
    """Adds an etcd to the pod. The coordinator becomes its sidecar, which lets it start once it is a member.

    The roster comes as an annotation, since kubelet passes that on at once, and a ConfigMap only after a minute.
    """
    (coordinator,), probes = pod["containers"], etcd.port + 2

    def ports(**numbers: int) -> list[Object]:
        return [{"name": name, "containerPort": each, "hostPort": each} for name, each in numbers.items()]

    def ask(path: str) -> Object:
        """Names the host, since kubelet finds no address for a hook of a pod on the host's network."""
        return {"host": "127.0.0.1", "port": probes, "path": path}

    sidecar = coordinator | {
        "restartPolicy": "Always",
        "args": [f"--etcd-roster={_ROSTER}/roster", f"--etcd-port={etcd.port}", *coordinator["args"]],
        "ports": [*coordinator["ports"], *ports(probes=probes)],
        "startupProbe": {"httpGet": ask("/startupz"), "periodSeconds": 2, "failureThreshold": 2**30},
        "readinessProbe": {"httpGet": ask("/readyz"), "periodSeconds": 5},
        "volumeMounts": [*coordinator["volumeMounts"], {"name": "roster", "mountPath": _ROSTER, "readOnly": True}],
    }
    container = {key: coordinator[key] for key in ("imagePullPolicy", "securityContext") if key in coordinator} | {
        "name": _ETCD,
        "image": etcd.image,
        "command": ["etcd", "--config-file", f"{_DATA}/etcd/config.json"],
        "ports": ports(etcd=etcd.port, peers=etcd.port + 1),
        "resources": etcd.resources,
        "lifecycle": {"preStop": {"httpGet": ask("/prestop")}},
        "volumeMounts": [{"name": "data", "mountPath": _DATA}],
    }
    roster = {"path": "roster", "fieldRef": {"fieldPath": f"metadata.annotations['{etcd_roster.ANNOTATION}']"}}
    return pod | {
        "shareProcessNamespace": True,  # so that the coordinator can end an etcd whose member it discards
        "initContainers": [sidecar],
        "containers": [container],
        "volumes": [*pod["volumes"], {"name": "roster", "downwardAPI": {"items": [roster]}}],
    }


def _in_pool(pool: str, settings: contract.ClusterSettings) -> list[Object]:
    terms: list[list[Object]] = [[{"key": contract.POOL_LABEL, "operator": "In", "values": [pool]}]]
    if settings.trust_open_yurt_label:
        unlabelled = {"key": contract.POOL_LABEL, "operator": "DoesNotExist"}
        terms.append([unlabelled, {"key": contract.OPENYURT_POOL_LABEL, "operator": "In", "values": [pool]}])
    return [{"matchExpressions": each} for each in terms]
