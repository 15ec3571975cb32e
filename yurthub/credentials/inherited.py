"""Certificates that OpenYurt's hub or kubeadm has left on the node. They are only read, so the way back stays open."""

from __future__ import annotations

from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem
from yurthub.config import Settings
from yurthub.credentials.files import HeldCertificate

KUBEADM_CA = Path("/etc/kubernetes/pki/ca.crt")
CLIENT, SERVING = "yurthub-current.pem", "yurthub-server-current.pem"


def inherited(settings: Settings, name: str) -> HeldCertificate | None:
    """Also one that has expired, but not another node's."""
    try:
        pem = Pem.read(settings.root_dir / "pki" / name)
        held = HeldCertificate.of(KeyPair(pem, pem))
    except ConfigError:
        return None
    return held if held.node == settings.node_name else None


def kubeadm_authority() -> Pem | None:
    """The CA that the node was given when it joined, and by which kubelet knows the apiserver."""
    try:
        authority = Pem.read(KUBEADM_CA)
        authority.certificates()
    except ConfigError:
        return None
    return authority
