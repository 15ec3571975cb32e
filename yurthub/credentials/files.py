"""Where a certificate is kept. Memory rules and the disk follows, so that a full disk costs no certificate."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

import structlog
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from kubewire.errors import ConfigError, describe
from kubewire.pki.pem import KeyPair, Pem, common_name, key_pem
from kubewire.runtime.files import replace_file
from poolapi.contract import NODE_PREFIX

log = structlog.get_logger()

FORMAT = 1
_HEADING = re.compile(rb"# yurthub certificate, format \d+, issued (\d{1,12}), purpose (\w+)")


@dataclass(frozen=True, slots=True)
class HeldCertificate:
    pair: KeyPair
    leaf: x509.Certificate
    issued: float
    """By the cloud's clock. Signers date a certificate back, so its own start would shorten a short life."""
    purpose: str = ""
    """A digest of what was asked for, and of whom."""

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
        """When that much of its life has passed."""
        return self.issued + share * (self.expires - self.issued)

    @property
    def due(self) -> float:
        """Early, because what is left is the longest outage that it survives. Spread, for a site that joined as one."""
        return self.after(0.4 + self.leaf.serial_number % 1000 / 10_000)


class StateFile:
    """A small file of the hub's own."""

    def __init__(self, path: Path, mode: int = 0o600) -> None:
        self.path, self._mode = path, mode
        self.problem = ""
        self.content = b""
        with contextlib.suppress(ConfigError):
            self.content = Pem.read(path).content

    @property
    def pem(self) -> Pem:
        return Pem(str(self.path), self.content)

    def keep(self, content: bytes) -> None:
        """Nothing removes the file."""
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
    """Certificate and key share one file, so that they are replaced together."""

    def __init__(self, path: Path) -> None:
        self.file, self._next_key = StateFile(path), StateFile(path.with_suffix(".next-key"))
        self.held: HeldCertificate | None = None
        if self.file.content:
            try:
                self.held = HeldCertificate.of(KeyPair(self.file.pem, self.file.pem))
            except ConfigError as error:
                log.warning("a damaged certificate will be replaced", error=str(error))

    def next_key(self) -> ec.EllipticCurvePrivateKey:
        """The same until it is used or dropped, so that a restart finds its request again and makes no second one."""
        with contextlib.suppress(ConfigError):
            if isinstance(key := self._next_key.pem.private_key(), ec.EllipticCurvePrivateKey):
                return key
        key = ec.generate_private_key(ec.SECP256R1())
        self._next_key.keep(key_pem(key))
        return key

    def drop_next_key(self) -> None:
        self._next_key.keep(b"")

    def put(self, chain: bytes, key: bytes, issued: float, purpose: str) -> HeldCertificate:
        """Raises ConfigError, and keeps what it had, unless the certificate is that key's."""
        heading = f"# yurthub certificate, format {FORMAT}, issued {issued:.0f}, purpose {purpose}\n"
        pem = Pem(str(self.file.path), heading.encode() + chain.rstrip() + b"\n" + key)
        self.held = HeldCertificate.of(KeyPair(pem, pem))
        self.file.keep(pem.content)
        self.drop_next_key()
        return self.held
