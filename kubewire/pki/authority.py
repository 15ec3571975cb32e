"""A certificate authority whose key this program holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kubewire.api.resources import parse_ip
from kubewire.errors import ConfigError
from kubewire.pki.pem import PEM, KeyPair, key_pem

_AUTHORITY_LIFE = timedelta(days=3650)
BACKDATE = timedelta(days=1)  # a site's clocks differ
_ALWAYS = (datetime(1969, 12, 31, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC))
_USAGES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


@dataclass(frozen=True, slots=True)
class Authority:
    """A CA's certificate and private key, with which it signs other certificates."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(
        cls, name: str, life: timedelta | None = _AUTHORITY_LIFE, key: ec.EllipticCurvePrivateKey | None = None
    ) -> Authority:
        """Makes a self-signed CA. Given an earlier CA's name and `key`, it also verifies all that that CA issued."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[:64])])
        builder = _builder(subject, subject, key.public_key(), life, signs=True)
        return cls(builder.sign(key, hashes.SHA256()), key)

    @classmethod
    def load(cls, pair: KeyPair, *, may_have_expired: bool = False) -> Authority:
        """Makes an Authority from an existing certificate and key. Raises ConfigError."""
        private = pair.key.private_key()
        if not isinstance(private, ec.EllipticCurvePrivateKey):
            raise ConfigError(f"{pair.key.origin}: is not an elliptic-curve key")
        return cls(pair.check(may_have_expired=may_have_expired), private)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(PEM)

    def issue(
        self, subject: x509.Name, names: Sequence[x509.GeneralName], life: timedelta | None, *, serves: bool
    ) -> tuple[bytes, bytes]:
        """Generates a key and signs a certificate for it. Returns the certificate and the key, as PEM."""
        key = ec.generate_private_key(ec.SECP256R1())
        return self.sign(key.public_key(), subject, names, life, serves=serves), key_pem(key)

    def sign(
        self,
        key: CertificatePublicKeyTypes,
        subject: x509.Name,
        names: Sequence[x509.GeneralName],
        life: timedelta | None,
        *,
        serves: bool,
    ) -> bytes:
        """Signs a client certificate for the key, and returns it as PEM. With `serves` it is a server's too."""
        purposes = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if serves else [])]
        builder = (
            _builder(subject, self.certificate.subject, key, life, signs=False)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()), critical=False)
        )
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: CertificatePublicKeyTypes, life: timedelta | None, *, signs: bool
) -> x509.CertificateBuilder:
    """Starts a certificate. With no `life`, it is valid whatever the clock says."""
    today = datetime.now(UTC)
    start, end = _ALWAYS if life is None else (today - BACKDATE, today + life)
    usage = dict.fromkeys(_USAGES, False) | {"digital_signature": True, "key_cert_sign": signs}
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=signs, path_length=None), critical=True)
        .add_extension(x509.KeyUsage(**usage), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def node_subject(node: str) -> x509.NameAttribute[str]:
    """Returns a node's common name. Kubernetes wants the whole name, even if it is longer than X.509 allows."""
    return x509.NameAttribute(NameOID.COMMON_NAME, f"system:node:{node}", _validate=False)


def host_name(host: str) -> x509.GeneralName:
    return x509.IPAddress(address) if (address := parse_ip(host)) else x509.DNSName(host)
