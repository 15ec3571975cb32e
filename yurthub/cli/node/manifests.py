"""Reads what a pod's manifest requires, whether it was stored as JSON or as protobuf."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from poolapi.contract import SITE_DNS
from poolapi.releases import PULL_FOR

Object = dict[str, Any]
_INLINED = ("volumeSource", "localObjectReference")
KUBE_PROXY, CNI, DNS = ROLES = ("kube-proxy", "CNI daemon", "DNS")
"""The add-ons without which no Service works."""
NODE_LOCAL_DNS = "node-local-dns"
DNS_APPS = ("kube-dns", "coredns", NODE_LOCAL_DNS, SITE_DNS)
_MIRROR = "kubernetes.io/config.mirror"


class Reference(NamedTuple):
    """A ConfigMap, Secret or PersistentVolumeClaim that a pod refers to."""

    resource: str
    name: str
    optional: bool = False


class ImageUse(NamedTuple):
    """An image, with the container or volume that uses it."""

    user: str
    image: str
    pull_policy: str | None


def inlined(value: Any) -> Any:
    """Flattens the embedded structs that protobuf nests but JSON inlines, so that both look like JSON."""
    if isinstance(value, list):
        return [inlined(each) for each in value]
    if not isinstance(value, dict):
        return value
    own = {name: inlined(each) for name, each in value.items()}
    for name in _INLINED:
        if isinstance(own.get(name), dict):
            own |= own.pop(name)
    return own


@dataclass(frozen=True)
class Manifest:
    """A cached pod, with the queries that the node commands and doctor need."""

    metadata: Object
    spec: Object
    status: Object

    @classmethod
    def of(cls, pod: Object) -> Manifest:
        return cls(pod["metadata"], inlined(pod.get("spec") or {}), pod.get("status") or {})

    @property
    def key(self) -> tuple[str, str]:
        return self.metadata["namespace"], self.metadata["name"]

    @property
    def name(self) -> str:
        return "/".join(self.key)

    @property
    def phase(self) -> str:
        return str(self.status.get("phase", ""))

    @property
    def app(self) -> str:
        labels = self.metadata.get("labels") or {}
        return str(labels.get("k8s-app") or labels.get("component") or "")

    @property
    def role(self) -> str:
        """Which of `ROLES` the pod has, or "". A CNI's daemon is known by the folders that it mounts."""
        paths = [each.get("hostPath", {}).get("path", "") for each in self.spec.get("volumes", ())]
        if self.spec.get("hostNetwork") and any("/cni/" in f"{each}/" for each in paths):
            return CNI
        return KUBE_PROXY if self.app == "kube-proxy" else DNS if self.app in DNS_APPS else ""

    @property
    def is_static(self) -> bool:
        """Whether this is the mirror pod of a static pod, which kubelet runs from a file."""
        return _MIRROR in (self.metadata.get("annotations") or {})

    @property
    def is_over(self) -> bool:
        return self.phase in ("Succeeded", "Failed") or "deletionTimestamp" in self.metadata

    @property
    def only_pulls(self) -> bool:
        """Whether it is the manager's, and brings a rollout's images. The node does not need it in an outage."""
        return PULL_FOR in self.metadata.get("labels", ())

    @property
    def containers(self) -> list[Object]:
        return [*self.spec.get("initContainers", ()), *self.spec.get("containers", ())]

    @property
    def lasting(self) -> list[str]:
        """The names of the containers that run for as long as the pod does, including sidecars."""
        sidecars = [each for each in self.spec.get("initContainers", ()) if each.get("restartPolicy") == "Always"]
        return [each["name"] for each in (*sidecars, *self.spec.get("containers", ()))]

    @property
    def ready_containers(self) -> set[str]:
        """The runtime's ids of the containers that kubelet has reported as ready."""
        statuses = self.status.get("containerStatuses", ())
        return {each.get("containerID", "").rpartition("/")[2] for each in statuses if each.get("ready")}

    def restart_policy(self, name: str) -> str:
        own = next((each.get("restartPolicy") for each in self.containers if each["name"] == name), None)
        return str(own or self.spec.get("restartPolicy", "Always"))

    def tokens(self) -> set[tuple[str, int]]:
        """Returns the audience and expirationSeconds of each projected service account token."""
        asked = [each["serviceAccountToken"] for each in self._projections() if "serviceAccountToken" in each]
        return {(each.get("audience", ""), each.get("expirationSeconds", 3600)) for each in asked}

    def images(self) -> list[ImageUse]:
        used = [
            ImageUse(f"container {each['name']}", each.get("image", ""), each.get("imagePullPolicy"))
            for each in self.containers
        ]
        volumes = [(each["name"], each["image"]) for each in self.spec.get("volumes", ()) if each.get("image")]
        return used + [
            ImageUse(f"volume {name}", it.get("reference", ""), it.get("pullPolicy")) for name, it in volumes
        ]

    def certificate_signers(self) -> list[str]:
        return [
            each["podCertificate"].get("signerName", "") for each in self._projections() if "podCertificate" in each
        ]

    def resource_claims(self) -> set[str]:
        """Returns the names of the pod's ResourceClaims, also of those that were made from a template."""
        status = self.status
        made = [*status.get("resourceClaimStatuses", ()), status.get("extendedResourceClaimStatus", {})]
        return {
            each["resourceClaimName"]
            for each in (*self.spec.get("resourceClaims", ()), *made)
            if each.get("resourceClaimName")
        }

    def references(self) -> list[Reference]:
        """Returns the ConfigMaps, Secrets and claims that kubelet must have to start the pod."""
        return sorted(set(self._references()))

    def _projections(self) -> list[Object]:
        return [
            each for volume in self.spec.get("volumes", ()) for each in volume.get("projected", {}).get("sources", ())
        ]

    def _references(self) -> Iterator[Reference]:
        volumes = self.spec.get("volumes", ())
        variables = [each.get("valueFrom", {}) for one in self.containers for each in one.get("env", ())]
        whole = [each for one in self.containers for each in one.get("envFrom", ())]
        for source in (*volumes, *self._projections(), *variables, *whole):
            for resource, stem in (("configmaps", "configMap"), ("secrets", "secret")):
                for found in filter(None, (source.get(stem + ending) for ending in ("", "Ref", "KeyRef"))):
                    yield Reference(
                        resource, found.get("name") or found.get("secretName", ""), found.get("optional", False)
                    )
        for volume in volumes:
            if claim := volume.get("persistentVolumeClaim"):
                yield Reference("persistentvolumeclaims", claim["claimName"])
            elif "ephemeral" in volume:
                yield Reference("persistentvolumeclaims", f"{self.metadata['name']}-{volume['name']}")
