"""Reads the certificates that OpenYurt's hub or kubeadm left on the node.

They are never changed, so that the node can be moved back.
"""

from __future__ import annotations

from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem
from yurthub.config import Settings
from yurthub.credentials.files import HeldCertificate

KUBEADM_CA = Path("/etc/kubernetes/pki/ca.crt")
CLIENT, SERVING = "yurthub-current.pem", "yurthub-server-current.pem"


def inherited(settings: Settings, name: str) -> HeldCertificate | None:
    """Returns the certificate in that file of OpenYurt's, even if it has expired. None if it is another node's."""
    try:
        pem = Pem.read(settings.root_dir / "pki" / name)
        held = HeldCertificate.of(KeyPair(pem, pem))
    except ConfigError:
        return None
    return held if held.node == settings.node_name else None


def kubeadm_authority() -> Pem | None:
    """Returns the CA that kubeadm installed when the node joined, with which kubelet verifies the apiserver."""
    try:
        authority = Pem.read(KUBEADM_CA)
        authority.certificates()
    except ConfigError:
        return None
    return authority
