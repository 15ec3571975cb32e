"""Who a pool certificate names, and the folder that holds one."""

from __future__ import annotations

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.x509.oid import NameOID

from kubewire.errors import ConfigError
from kubewire.pki.pem import KeyPair, Pem, alternative_names, common_name, issued_by

NODE = "node"
COORDINATOR = "coordinator"
MANAGED_CA = "yurthub manager's pool CA"
MANAGED_SERVER_NAME = "pool-coordinator.invalid"
"""The DNS name in the certificate of each coordinator that the manager runs, whose address changes with its pod."""
_URI = re.compile(rf"yurthub://pool/([-a-z0-9.]+)/({NODE}|{COORDINATOR})(?:/([-a-z0-9.]+))?")


@dataclass(frozen=True, slots=True)
class PoolIdentity:
    """Who a pool certificate names: a node of a pool, or that pool's coordinator.

    It is a URI among the certificate's alternative names, since a common name is too short for a node's name.
    """

    pool: str
    role: str
    node: str = ""

    @property
    def uri(self) -> str:
        return f"yurthub://pool/{self.pool}/{self.role}" + (f"/{self.node}" if self.node else "")

    @property
    def name(self) -> x509.GeneralName:
        return x509.UniformResourceIdentifier(self.uri)

    def __str__(self) -> str:
        return f"{f'node {self.node}' if self.role == NODE else 'the coordinator'} of pool {self.pool}"

    @classmethod
    def among(cls, uris: Iterable[str]) -> PoolIdentity | None:
        found = [cls(*parts.groups("")) for uri in uris if (parts := _URI.fullmatch(uri))]
        return found[0] if len(found) == 1 and bool(found[0].node) == (found[0].role == NODE) else None

    @classmethod
    def of_peer(cls, peer: Any) -> PoolIdentity | None:
        """Reads the identity from a certificate in the form that `SSLObject.getpeercert` returns."""
        return cls.among(value for kind, value in (peer or {}).get("subjectAltName", ()) if kind == "URI")

    @classmethod
    def of(cls, certificate: x509.Certificate) -> PoolIdentity | None:
        return cls.among(alternative_names(certificate).get_values_for_type(x509.UniformResourceIdentifier))


def pool_subject(identity: PoolIdentity) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, (identity.node or identity.role)[:64])])


@dataclass(frozen=True, slots=True)
class PoolCredential:
    """A pool certificate with its key, the pool's CA, and the identity that it names."""

    authority: Pem
    key_pair: KeyPair
    identity: PoolIdentity
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def load(
        cls, folder: Path, expected: PoolIdentity | None = None, *, may_have_expired: bool = False
    ) -> PoolCredential:
        """Reads and checks a folder's ca.crt, tls.crt and tls.key. Raises ConfigError."""
        return cls.of(*_read(folder), expected, folder, may_have_expired=may_have_expired)

    @classmethod
    def of(
        cls,
        authority: Pem,
        key_pair: KeyPair,
        expected: PoolIdentity | None,
        folder: Path | None = None,
        *,
        may_have_expired: bool = False,
    ) -> PoolCredential:
        """Checks that the CA issued the certificate, and that it names `expected` if given. Raises ConfigError."""
        origin = key_pair.certificate.origin
        identity = PoolIdentity.of(key_pair.check(may_have_expired=may_have_expired))
        if identity is None:
            raise ConfigError(f"{origin}: names no pool; make it with `pool-coordinator certs init`")
        if expected and identity != expected:
            raise ConfigError(f"{origin}: is for {identity}, not for {expected}")
        chain = key_pair.certificate.certificates()
        if not any(issued_by(link, anchor) for link in chain for anchor in authority.certificates()):
            raise ConfigError(f"{origin}: was not issued by {authority.origin}")
        return cls(authority, key_pair, identity, folder)

    def reloaded(self) -> PoolCredential:
        """Reads the files again, and returns this same credential unless they have changed. Raises ConfigError."""
        files = _read(self.folder) if self.folder else (self.authority, self.key_pair)
        if files == (self.authority, self.key_pair):
            return self
        return self.of(*files, self.identity, self.folder, may_have_expired=True)

    @property
    def server_name(self) -> str:
        """The name to expect in the coordinator's certificate, or an empty string to expect its address."""
        managed = any(common_name(each.subject) == MANAGED_CA for each in self.authority.certificates())
        return MANAGED_SERVER_NAME if managed else ""

    def check_coordinator(self, tls: ssl.SSLObject) -> None:
        found = PoolIdentity.of_peer(tls.getpeercert())
        if found != PoolIdentity(self.identity.pool, COORDINATOR):
            raise ValueError(f"it is {found or 'of no pool'}, not the coordinator of pool {self.identity.pool}")


def _read(folder: Path) -> tuple[Pem, KeyPair]:
    return Pem.read(folder / "ca.crt"), KeyPair(Pem.read(folder / "tls.crt"), Pem.read(folder / "tls.key"))
