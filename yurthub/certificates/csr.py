"""Submits a CertificateSigningRequest (CSR), and waits for its certificate."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import NameOID

from kubewire.client.rest import Object, RestClient
from kubewire.errors import ApiError, ConfigError, suppress_codes
from kubewire.pki.authority import host_name, node_subject
from kubewire.pki.pem import PEM, Pem, key_pem, key_pin
from poolapi.contract import CSR_LABEL, CSRS, EXPIRED_CERTIFICATE, CertificateSpec
from yurthub.credentials.files import CertificateFile, HeldCertificate
from yurthub.upstream.informers import watch_until

SigningKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


class RefusedError(Exception):
    """An attempt to get a certificate was refused, or cannot succeed as things stand. The message says why."""


def purpose_of(wanted: CertificateSpec, authority: Pem | None) -> str:
    """Returns a digest of the spec and the CA. A certificate that was issued under another digest must be replaced."""
    member = wanted.member.uri if wanted.member else ""
    parts = [wanted.signer, wanted.node, member, *sorted(wanted.groups), *sorted(wanted.hosts)]
    return hashlib.sha256("\n".join(parts).encode() + (authority.content if authority else b"")).hexdigest()[:16]


def signing_request(wanted: CertificateSpec, key: SigningKey) -> Object:
    """Returns the spec of a CSR for that key."""
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in sorted(wanted.groups)]
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([*groups, node_subject(wanted.node)]))
    names = [host_name(host) for host in sorted(wanted.hosts)]
    if wanted.member:
        names.append(wanted.member.name)
    if names:
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
    request = base64.b64encode(builder.sign(key, hashes.SHA256()).public_bytes(PEM)).decode()
    return {"signerName": wanted.signer, "usages": list(wanted.usages), "request": request}


def request_name(kind: str, node: str, mark: str) -> str:
    return f"yurthub-{kind}-{node[:180].rstrip('.-')}-{mark}"


async def submit(
    client: RestClient, metadata: Object, spec: Object, report: Callable[[str], None]
) -> tuple[bytes, float]:
    """Creates the CSR unless it exists, waits until it is signed, and returns its chain and time of approval.

    Raises RefusedError, ValueError or one of PEER_ERRORS.
    """
    name = metadata["name"]
    with suppress_codes(ApiError, 409):
        await client.call("POST", CSRS, {"metadata": metadata, "spec": spec})

    def is_answered(request: Object | None) -> bool:
        conditions = _conditions(request)
        if (
            request is None
            or {"Denied", "Failed"} & conditions.keys()
            or (request.get("status") or {}).get("certificate")
        ):
            return True
        report(f"the request {name} waits to be {'signed' if 'Approved' in conditions else 'approved'}")
        return False

    if (request := await watch_until(client, CSRS, name, is_answered)) is None:
        raise RefusedError("was deleted")
    conditions = _conditions(request)
    for ending, verb in (("Denied", "was denied"), ("Failed", "failed")):
        if found := conditions.get(ending):
            raise RefusedError(f"{verb}: {str(found.get('message') or found.get('reason'))[:300]}")
    approved = conditions.get("Approved", {}).get("lastUpdateTime") or request["metadata"]["creationTimestamp"]
    return base64.b64decode(request["status"]["certificate"]), datetime.fromisoformat(approved).timestamp()


def _conditions(request: Object | None) -> dict[str, Object]:
    return {each.get("type"): each for each in ((request or {}).get("status") or {}).get("conditions") or ()}


class CertificateRequester:
    """Obtains one kind of certificate through a CSR, and stores it in its `CertificateFile`."""

    def __init__(
        self, kind: str, certificate_file: CertificateFile, lifetime: float | None, report: Callable[[str], None]
    ) -> None:
        """`report` is called with a sentence that names the CSR, while that waits to be approved or signed."""
        self._kind, self._certificate_file, self._lifetime, self._report = kind, certificate_file, lifetime, report

    async def obtain(
        self, client: RestClient, wanted: CertificateSpec, purpose: str, expired: HeldCertificate | None = None
    ) -> HeldCertificate:
        """Requests a certificate and stores it, however long that takes. Raises RefusedError or one of PEER_ERRORS.

        With `expired`, the CSR is for that certificate's key, which proves that this node held it.
        """
        fresh = self._certificate_file.next_key()
        key = expired.pair.key.private_key() if expired else fresh
        if not isinstance(key, SigningKey):
            raise RefusedError("the expired certificate's key is neither RSA nor ECDSA")
        mark = hashlib.sha256(f"{key_pin(fresh.public_key())} {purpose} {bool(expired)}".encode()).hexdigest()[:16]
        name = request_name(self._kind, wanted.node, mark)
        metadata: Object = {"name": name, "labels": {CSR_LABEL: self._kind}}
        if expired:
            metadata["annotations"] = {EXPIRED_CERTIFICATE: expired.leaf.public_bytes(PEM).decode()}
        spec = signing_request(wanted, key) | ({"expirationSeconds": int(self._lifetime)} if self._lifetime else {})
        try:
            chain, issued = await submit(client, metadata, spec, self._report)
            return self._certificate_file.put(chain, key_pem(key), issued, purpose)
        except (RefusedError, ConfigError, ValueError) as error:
            self._certificate_file.drop_next_key()
            raise RefusedError(f"the request {name} {error if isinstance(error, RefusedError) else _UNFIT}") from None


_UNFIT = "was answered with something that is not a certificate for its key"
