"""Certificates and keys, checked so that a mistake is named with its file."""

from __future__ import annotations

import os
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from kubewire.documents import read_text
from kubewire.errors import ConfigError, describe

PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Pem:
    origin: str
    """Where it came from, for messages."""
    content: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> Pem:
        return cls(str(path), read_text(path).encode())

    def certificates(self) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(self.content)
        except ValueError:
            raise ConfigError(f"{self.origin}: holds no valid PEM certificate") from None

    def private_key(self) -> PrivateKeyTypes:
        try:
            return serialization.load_pem_private_key(self.content, None)
        except TypeError:
            raise ConfigError(f"{self.origin}: the private key has a password; it must have none") from None
        except (ValueError, UnsupportedAlgorithm):
            raise ConfigError(f"{self.origin}: holds no valid PEM private key") from None


def key_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


@dataclass(frozen=True, slots=True)
class KeyPair:
    certificate: Pem
    key: Pem

    def check(self) -> x509.Certificate:
        """The first certificate, if the key is its own and it has not expired.

        One that is not valid yet passes: the clock of an edge machine may start in the past.
        """
        leaf = self.certificate.certificates()[0]
        if leaf.public_key() != self.key.private_key().public_key():
            raise ConfigError(f"{self.key.origin}: is not the key of the certificate in {self.certificate.origin}")
        if leaf.not_valid_after_utc < datetime.now(UTC):
            when = f"{leaf.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
            raise ConfigError(f"{self.certificate.origin}: the certificate expired on {when}")
        return leaf

    def load_into(self, context: ssl.SSLContext) -> None:
        chain = b"".join(each.public_bytes(PEM) for each in self.certificate.certificates())
        # `ssl` reads only from files, and an embedded key should not reach a disk.
        with os.fdopen(os.memfd_create("key-pair"), "wb", buffering=0) as file:
            file.write(chain + key_pem(self.key.private_key()))
            try:
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
            except ssl.SSLError as error:
                raise ConfigError(f"{self.certificate.origin}: {describe(error)}") from None


def _trust(context: ssl.SSLContext, authority: Pem) -> None:
    context.load_verify_locations(cadata="".join(each.public_bytes(PEM).decode() for each in authority.certificates()))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, an intermediate CA can be the anchor


def client_context(authority: Pem | None, own: KeyPair | None, *, verify: bool = True) -> ssl.SSLContext:
    """With no authority, the machine's own are trusted."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        _trust(context, authority)
    else:
        context.load_default_certs()
    if own:
        own.load_into(context)
    return context


def mutual_server_context(authority: Pem, own: KeyPair) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    _trust(context, authority)
    own.load_into(context)
    return context
