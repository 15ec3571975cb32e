"""Stores certificates and other small state in files.

The copy in memory is authoritative and the file follows it, so that a full disk does not lose a certificate.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from kubewire.errors import ConfigError, describe
from kubewire.pki.pem import KeyPair, Pem, common_name, key_pem
from kubewire.runtime.files import replace_file
from kubewire.runtime.logs import log
from poolapi.contract import NODE_PREFIX

T = TypeVar("T")

FORMAT = 1
_HEADING = re.compile(rb"# yurthub certificate, format \d+, issued (\d{1,12}), purpose (\w+)")


@dataclass(frozen=True, slots=True)
class HeldCertificate:
    """A certificate with its private key, and when and why it was issued."""

    pair: KeyPair
    leaf: x509.Certificate
    issued: float
    """The time of issue, by the cloud's clock. Signers backdate notBefore, which would distort a short lifetime."""
    purpose: str = ""
    """A digest of the requested spec and the CA, as `certificates.csr.purpose_of` computes it."""

    @classmethod
    def of(cls, pair: KeyPair) -> HeldCertificate:
        """Raises ConfigError."""
        leaf, heading = pair.check(may_have_expired=True), _HEADING.match(pair.certificate.content)
        if heading:
            return cls(pair, leaf, float(heading[1]), heading[2].decode())
        return cls(pair, leaf, leaf.not_valid_before_utc.timestamp())

    @property
    def node(self) -> str:
        return common_name(self.leaf.subject).removeprefix(NODE_PREFIX)

    @property
    def expires(self) -> float:
        return self.leaf.not_valid_after_utc.timestamp()

    def after(self, share: float) -> float:
        """Returns the time at which that fraction of the certificate's lifetime has passed."""
        return self.issued + share * (self.expires - self.issued)

    @property
    def due(self) -> float:
        """The time to renew: at 40 to 50% of the lifetime.

        That is early, because what remains is the longest outage that the certificate survives. The jitter spreads the
        renewals of nodes that joined together.
        """
        return self.after(0.4 + self.leaf.serial_number % 1000 / 10_000)


class StateFile:
    """A small file whose content is also held in memory. A failed write sets `problem` and can be retried."""

    def __init__(self, path: Path, mode: int = 0o600) -> None:
        self.path, self._mode = path, mode
        self.problem = ""
        self.content = b""
        with contextlib.suppress(ConfigError):
            self.content = Pem.read(path).content

    @property
    def pem(self) -> Pem:
        return Pem(str(self.path), self.content)

    def decoded(self, model: type[T]) -> T | None:
        """Returns the content as a JSON record. Returns None if the file is absent or damaged."""
        try:
            return msgspec.json.decode(self.content, type=model)
        except (msgspec.DecodeError, ValueError):  # in msgspec 0.19 the first is no ValueError
            return None

    def record_of(self, node: str, model: type[T]) -> T | None:
        """As `decoded`, for a record with a `format` and a `node`. Another node's or format's counts as absent."""
        found: Any = self.decoded(model)
        return cast(T, found) if found and (found.format, found.node) == (1, node) else None

    def keep(self, content: bytes) -> None:
        """Sets the content and writes it to the file. Empty content removes the file."""
        if content == self.content and not self.problem:
            return
        self.content = content
        try:
            if content:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                replace_file(self.path, content, self._mode)
            else:
                self.path.unlink(missing_ok=True)
            self.problem = ""
        except OSError as error:
            self.problem = f"{self.path} cannot be saved: {describe(error)}"

    def retry(self) -> None:
        self.keep(self.content)


class CertificateFile:
    """Stores a certificate and its key in one file, so that they are replaced together."""

    def __init__(self, path: Path) -> None:
        self.file, self._next_key = StateFile(path), StateFile(path.with_suffix(".next-key"))
        self.held: HeldCertificate | None = None
        if self.file.content:
            try:
                self.held = HeldCertificate.of(KeyPair(self.file.pem, self.file.pem))
            except ConfigError as error:
                log.warning("a damaged certificate will be replaced", error=str(error))

    def next_key(self) -> ec.EllipticCurvePrivateKey:
        """Returns the private key for the next CSR.

        It stays the same until it is used or dropped, so that a restarted hub finds its CSR again and does not create a
        second one.
        """
        with contextlib.suppress(ConfigError):
            if isinstance(key := self._next_key.pem.private_key(), ec.EllipticCurvePrivateKey):
                return key
        key = ec.generate_private_key(ec.SECP256R1())
        self._next_key.keep(key_pem(key))
        return key

    def drop_next_key(self) -> None:
        self._next_key.keep(b"")

    def put(self, chain: bytes, key: bytes, issued: float, purpose: str) -> HeldCertificate:
        """Stores a newly issued certificate. Raises ConfigError, and keeps the old one, if it does not match `key`."""
        heading = f"# yurthub certificate, format {FORMAT}, issued {issued:.0f}, purpose {purpose}\n"
        pem = Pem(str(self.file.path), heading.encode() + chain.rstrip() + b"\n" + key)
        self.held = HeldCertificate.of(KeyPair(pem, pem))
        self.file.keep(pem.content)
        self.drop_next_key()
        return self.held
