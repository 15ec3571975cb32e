"""Certificates and keys, checked so that a mistake is named with its file."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import ssl
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes, PublicKeyTypes

from kubewire.documents import read_text
from kubewire.errors import ConfigError, describe
from kubewire.files import file_in_memory

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name
PEM = serialization.Encoding.PEM
# A node's name can be longer than the 64 characters that X.509 allows a common name, and Kubernetes does not mind.
warnings.filterwarnings("ignore", "Attribute's length must be")


@dataclass(frozen=True, slots=True)
class Pem:
    origin: str
    """Where it came from, for messages."""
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
        """Those of its certificates that have one of the pins."""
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
    """As kubeadm writes a CA's hash."""
    info = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return f"sha256:{hashlib.sha256(info).hexdigest()}"


def common_name(subject: x509.Name) -> str:
    """Empty unless there is exactly one."""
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
    certificate: Pem
    key: Pem

    def check(self, *, may_have_expired: bool = False) -> x509.Certificate:
        """The first certificate, if the key is its own and it has not expired.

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


def server_context(clients: Iterable[Pem], own: KeyPair, verify: ssl.VerifyMode = ssl.CERT_REQUIRED) -> ssl.SSLContext:
    """`clients` are the CAs of their certificates."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = verify
    for authority in clients:
        _trust(context, authority)
    own.load_into(context)
    return context


def leave_dates(context: ssl.SSLContext) -> ssl.SSLContext:
    """OpenSSL would judge them by the machine's clock. Whoever uses this context must `check_end` of each peer."""
    context.verify_flags |= _NO_CHECK_TIME
    return context


def peer_end(tls: ssl.SSLObject) -> float:
    """When the first certificate of the peer's chain expires. Infinite if none was checked."""
    if tls.context.verify_mode == ssl.CERT_NONE:
        return math.inf
    # Public only from Python 3.13.
    chain = tls._sslobj.get_verified_chain()  # type: ignore[attr-defined]
    if not chain:
        return 0
    ends = [float(ssl.cert_time_to_seconds(each.get_info()["notAfter"])) for each in chain]
    if len(chain) > 1 and ends[-1] == min(ends):
        ends[-1] = max([ends[-1], *_ends_of_renewals(chain[-1].public_bytes().encode(), tls.context)])
    return min(ends)


def _ends_of_renewals(anchor: bytes, context: ssl.SSLContext) -> Iterator[float]:
    """Blind to dates, OpenSSL may have taken the older of a CA's two certificates."""
    for trusted in context.get_ca_certs(binary_form=True):
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            one, other = x509.load_der_x509_certificate(trusted), x509.load_pem_x509_certificate(anchor)
            if one.subject == other.subject and one.public_key() == other.public_key():
                yield one.not_valid_after_utc.timestamp()


def check_end(end: float, now: float) -> None:
    """One that is not valid yet passes: its CA has signed it, so it is this machine's clock that is behind."""
    if end < now:
        ended, today = (f"{datetime.fromtimestamp(each, UTC):%Y-%m-%d %H:%M} UTC" for each in (end, now))
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"certificate has expired on {ended}, and here it is {today}"
        raise error


class ChangingContext:
    """Lets a listener on `front` change its certificate and CAs without closing."""

    def __init__(self) -> None:
        self.front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.front.num_tickets = 0  # a resumed session would skip the check against a CA that has changed
        self.front.options |= ssl.OP_NO_TICKET
        self.front.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a connection keeps the flags that it began with
        self._made_of: tuple[KeyPair | None, Sequence[Pem]] = (None, ())

    def use(self, own: KeyPair, clients: Sequence[Pem], verify: ssl.VerifyMode = ssl.CERT_REQUIRED) -> bool:
        """Returns whether a CA has been withdrawn: the connections that it vouched for are still open.

        Raises ConfigError.
        """
        if (own, clients) == self._made_of:
            return False
        context, trusted = server_context(clients, own, verify), _all_pins(self._made_of[1])

        def switch(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = context

        # OpenSSL calls this for every handshake, with or without a server name.
        self.front.verify_mode, self.front.sni_callback, self._made_of = verify, switch, (own, clients)
        return not trusted <= _all_pins(clients)


def _all_pins(authorities: Iterable[Pem]) -> set[str]:
    return {pin for each in authorities for pin in each.pins()}
