"""Creates kubelet's credential for the hub's TLS port, signed by a CA that is local to this node.

It must work at first boot, offline and whatever the clock says, so it is valid from 1970 and has no end. The CA's
key is never stored: nothing more can be issued. To replace it, remove the folder and restart hub and kubelet.
"""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from kubewire.errors import ConfigError, MachineError, blaming
from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import KeyPair, Pem, issued_by
from kubewire.runtime.files import replace_file

SERVER_NAME = "localhost"
"""The value for `tls-server-name` in kubelet's kubeconfig, if the hub is not at 127.0.0.1 or ::1."""


@dataclass(frozen=True, slots=True)
class KubeletCredential:
    """The node-local CA, with the two certificates by which kubelet and the hub authenticate each other."""

    folder: Path
    """Holds ca.crt, tls.crt and tls.key for kubelet's kubeconfig."""
    authority: Pem
    client: x509.Certificate
    server: KeyPair


def kubelet_folder(root_dir: Path) -> Path:
    return root_dir / "pki" / "kubelet"


def ensure_kubelet_credential(root_dir: Path) -> KubeletCredential:
    """Loads the credential, and first creates it if it is missing or damaged. Raises MachineError."""
    folder = kubelet_folder(root_dir)
    try:
        return _load(folder)
    except ConfigError:
        pass
    with blaming(folder, OSError, raises=MachineError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="kubelet.", dir=folder.parent) as scratch:
            _make(Path(scratch, "new"))
            shutil.rmtree(folder, ignore_errors=True)
            Path(scratch, "new").rename(folder)
    return _load(folder)


def _load(folder: Path) -> KubeletCredential:
    authority, serving = Pem.read(folder / "ca.crt"), Pem.read(folder / "hub.pem")
    client, server = KeyPair(Pem.read(folder / "tls.crt"), Pem.read(folder / "tls.key")), KeyPair(serving, serving)
    if not all(issued_by(each.check(), authority.certificates()[0]) for each in (client, server)):
        raise ConfigError(f"{folder}: its certificates are not from its CA")
    return KubeletCredential(folder, authority, client.check(), server)


def _make(folder: Path) -> None:
    authority = Authority.create("yurthub node-local CA", life=None)
    hosts = [host_name(host) for host in (SERVER_NAME, "127.0.0.1", "::1")]
    certificate, key = authority.issue(x509.Name.from_rfc4514_string("CN=kubelet"), [], None, serves=False)
    serving = authority.issue(x509.Name.from_rfc4514_string("CN=yurthub"), hosts, None, serves=True)
    folder.mkdir(mode=0o700)
    files = {"ca.crt": authority.pem, "tls.crt": certificate, "tls.key": key, "hub.pem": b"".join(serving)}
    for name, content in files.items():
        replace_file(folder / name, content)
