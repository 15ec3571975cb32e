"""Certificates and keys in PEM form. Each error names the file that is at fault."""

from __future__ import annotations

import hashlib
import os
import ssl
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

from kubewire.errors import ConfigError, blaming
from kubewire.runtime.documents import read_text
from kubewire.runtime.files import file_in_memory

PEM = serialization.Encoding.PEM
# A node's name can be longer than the 64 characters that X.509 allows a common name, and Kubernetes does not mind.
warnings.filterwarnings("ignore", "Attribute's length must be")


@dataclass(frozen=True, slots=True)
class Pem:
    """PEM data, such as a certificate chain, a CA bundle or a key, together with where it came from."""

    origin: str
    """The file or other source, for error messages."""
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Pem:
        return cls(str(path), read_text(path).encode())

    @classmethod
    def of(cls, origin: str, certificates: Iterable[x509.Certificate]) -> Pem:
        return cls(origin, b"".join(each.public_bytes(PEM) for each in certificates))

    def pins(self) -> frozenset[str]:
        return _pins(self)

    def pinned(self, pins: Collection[str]) -> Pem | None:
        """Returns only the certificates whose `key_pin` is among `pins`, or None if there are none."""
        found = [each for each in self.certificates() if _pin(each) in pins]
        return Pem.of(self.origin, found) if found else None

    def certificates(self) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(self.content)
        except (ValueError, x509.InvalidVersion):
            raise ConfigError(f"{self.origin}: holds no valid PEM certificate") from None

    def private_key(self) -> PrivateKeyTypes:
        try:
            return serialization.load_pem_private_key(self.content, None)
        except TypeError:
            raise ConfigError(f"{self.origin}: the private key has a password; it must have none") from None
        except (ValueError, UnsupportedAlgorithm):
            raise ConfigError(f"{self.origin}: holds no valid PEM private key") from None


@lru_cache(maxsize=8)
def _pins(pem: Pem) -> frozenset[str]:
    return frozenset(map(_pin, pem.certificates()))


def _pin(certificate: x509.Certificate) -> str:
    try:
        return key_pin(certificate.public_key())
    except (ValueError, UnsupportedAlgorithm):  # a bundle may hold a kind of key that we cannot read
        return f"unreadable:{certificate.serial_number:x}"


def key_pin(key: PublicKeyTypes) -> str:
    """Returns a public key's hash, in the format of kubeadm's --discovery-token-ca-cert-hash."""
    info = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(info).hexdigest()}"


def common_name(subject: x509.Name) -> str:
    """Returns the subject's common name, or an empty string unless it has exactly one."""
    found = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(found[0].value) if len(found) == 1 else ""


def issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


@dataclass(frozen=True, slots=True)
class KeyPair:
    """A certificate chain and its private key."""

    certificate: Pem
    key: Pem

    def check(self, *, may_have_expired: bool = False) -> x509.Certificate:
        """Returns the leaf certificate. Raises ConfigError if the key is not its own, or if it has expired.

        One that is not valid yet passes: the clock of an edge machine may start in the past.
        """
        leaf = self.certificate.certificates()[0]
        if leaf.public_key() != self.key.private_key().public_key():
            raise ConfigError(f"{self.key.origin}: is not the key of the certificate in {self.certificate.origin}")
        if not may_have_expired and leaf.not_valid_after_utc < datetime.now(UTC):
            when = f"{leaf.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
            raise ConfigError(f"{self.certificate.origin}: the certificate expired on {when}")
        return leaf

    def load_into(self, context: ssl.SSLContext) -> None:
        chain = b"".join(each.public_bytes(PEM) for each in self.certificate.certificates())
        # `ssl` reads only from files, and an embedded key should not reach a disk.
        with os.fdopen(file_in_memory("key-pair"), "wb", buffering=0) as file:
            file.write(chain + key_pem(self.key.private_key()))
            with blaming(self.certificate.origin, ssl.SSLError):
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


def hosts_of(certificate: x509.Certificate | x509.CertificateSigningRequest) -> frozenset[str]:
    names = alternative_names(certificate)
    return frozenset(str(each.value) for each in names if isinstance(each, x509.DNSName | x509.IPAddress))


def alternative_names(certificate: x509.Certificate | x509.CertificateSigningRequest) -> x509.GeneralNames:
    try:
        return x509.GeneralNames(certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    except x509.ExtensionNotFound:
        return x509.GeneralNames([])
