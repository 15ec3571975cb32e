"""Reads kubelet's records of the credentials with which it pulled each image. It keeps them from Kubernetes 1.35.

kubelet lets a pod use a private image that is on the node only if one of the pod's pull secrets is on record.
Otherwise it asks the registry.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import msgspec

from yurthub.cli.install.kubelet import Kubelet, flag_value


class _Secret(msgspec.Struct):
    namespace: str
    name: str


class _Credentials(msgspec.Struct, rename="camel"):
    node_pods_accessible: bool = False
    kubernetes_secrets: list[_Secret] | None = None


class _Record(msgspec.Struct, rename="camel"):
    image_ref: str
    credential_mapping: dict[str, _Credentials] | None = None


def kubelet_root() -> Path:
    kubelet = Kubelet.running()
    return Path((kubelet and flag_value(kubelet.arguments, "--root-dir")) or "/var/lib/kubelet")


def private_images() -> dict[str, set[tuple[str, str]]]:
    """Returns, by image id, the namespace and name of each Secret with which a pod may use that private image."""
    found = {}
    for path in (kubelet_root() / "image_manager" / "pulled").glob("sha256-*"):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            record = msgspec.json.decode(path.read_bytes(), type=_Record)
            ways = (record.credential_mapping or {}).values()
            if not any(each.node_pods_accessible for each in ways):
                found[record.image_ref] = {
                    (it.namespace, it.name) for each in ways for it in each.kubernetes_secrets or ()
                }
    return found
