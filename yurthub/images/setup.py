"""What `yurthub install` leaves for the hub, once it has sent containerd's pulls through it."""

from __future__ import annotations

import ssl
from pathlib import Path

import msgspec
from cryptography import x509

from kubewire.pki.authority import Authority, host_name
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.tls import client_context, server_context
from yurthub.config.settings import CONTAINERD_FILE
from yurthub.credentials.files import StateFile
from yurthub.images.hosts import LOOPBACK


class MirrorCertificate(msgspec.Struct, frozen=True):
    """By this, containerd tells the hub from another process on its port. It is valid at any date. All are PEM."""

    authority: str
    certificate: str
    key: str

    @classmethod
    def create(cls) -> MirrorCertificate:
        """The CA's key is not kept, so it vouches for nothing else."""
        authority = Authority.create("yurthub image mirror", life=None)
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, LOOPBACK)])
        certificate, key = authority.issue(subject, [host_name(LOOPBACK)], life=None, serves=True)
        return cls(authority.pem.decode(), certificate.decode(), key.decode())

    def server_context(self) -> ssl.SSLContext:
        """Raises ConfigError."""
        own = KeyPair(Pem(CONTAINERD_FILE, self.certificate.encode()), Pem(CONTAINERD_FILE, self.key.encode()))
        return server_context((), own, ssl.CERT_NONE)

    def client_context(self) -> ssl.SSLContext:
        """Raises ConfigError."""
        return client_context(Pem(CONTAINERD_FILE, self.authority.encode()), None)


class ContainerdSetup(msgspec.Struct, frozen=True, rename="camel"):
    """What `yurthub install` has found out about containerd. It is the stored `containerd.json`."""

    tls: MirrorCertificate
    format: int = 1
    config: str = ""
    """Its config.toml."""
    config_path: tuple[str, ...] = ()
    """The folders in which containerd looks for each registry's hosts."""
    content: str = ""
    """The folder of its blobs."""
    environment: dict[str, str] = {}
    """Its proxy settings."""
    sandbox_image: str = ""
    mirror_port: int = 0
    """The one with TLS."""

    @classmethod
    def read(cls, root_dir: Path) -> ContainerdSetup | None:
        found = StateFile(root_dir / CONTAINERD_FILE).decoded(cls)
        return found if found and found.format == 1 else None
