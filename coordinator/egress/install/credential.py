"""The egress proxy's client certificate, and the rights that go with it."""

from __future__ import annotations

import contextlib
import json
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from coordinator.egress.install import layout
from kubewire.client.rest import RestClient
from kubewire.errors import ApiError, ConfigError, suppress_codes
from kubewire.pki.authority import BACKDATE
from kubewire.pki.pem import PEM, KeyPair, Pem, common_name, issued_by, key_pem
from poolapi.contract import SETTINGS_NAME
from poolapi.tunnel.names import EGRESS_GROUP, EGRESS_USER_PREFIX

_RBAC = "rbac.authorization.k8s.io"
_RULES = [
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [SETTINGS_NAME], "verbs": ["list", "watch"]},
]


def user_of(machine: str) -> str:
    return EGRESS_USER_PREFIX + machine


def issue(user: str, authority_file: Path) -> KeyPair:
    """Signs a certificate that lasts as long as the cluster's CA, so that nothing has to renew it.

    Without the CA's key on this machine, it returns the pair that the operator has put in place. Raises ConfigError.
    """
    authorities, key_file = Pem.read(authority_file).certificates(), authority_file.with_suffix(".key")
    if not key_file.exists():
        with contextlib.suppress(ConfigError):
            given = KeyPair(Pem.read(layout.CERTIFICATE), Pem.read(layout.KEY))
            if common_name((leaf := given.check()).subject) == user and any(issued_by(leaf, it) for it in authorities):
                return given
        raise ConfigError(
            f"{key_file} is not on this machine. Have the cluster's CA sign a client certificate for "
            f"O={EGRESS_GROUP}, CN={user}, and put it in {layout.CERTIFICATE} and {layout.KEY}"
        )
    signer = Pem.read(key_file).private_key()
    matching = [each for each in authorities if each.public_key() == signer.public_key()]
    if not matching or not isinstance(signer, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        raise ConfigError(f"{key_file}: is not the RSA or ECDSA key of a certificate in {authority_file}")
    authority, key = max(matching, key=lambda each: each.not_valid_after_utc), ec.generate_private_key(ec.SECP256R1())
    group = x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, EGRESS_GROUP)
    subject = x509.Name([group, x509.NameAttribute(x509.NameOID.COMMON_NAME, user, _validate=False)])
    certificate = (
        x509.CertificateBuilder(authority.subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - BACKDATE)
        .not_valid_after(authority.not_valid_after_utc)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    return KeyPair(Pem(str(layout.CERTIFICATE), certificate.public_bytes(PEM)), Pem(str(layout.KEY), key_pem(key)))


def kubeconfig(server: str) -> bytes:
    user = {"client-certificate": str(layout.CERTIFICATE), "client-key": str(layout.KEY)}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": {"server": server, "certificate-authority": str(layout.AUTHORITY)}}],
        "users": [{"name": "local", "user": user}],
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
    }
    return json.dumps(document, indent=2).encode()


async def grant(client: RestClient, user: str) -> None:
    """These rights are not the chart's: after `helm uninstall` the proxy still has to find each node's address."""
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": user},
        "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": user}],
    }
    for plural, body in (("clusterroles", {"rules": _RULES}), ("clusterrolebindings", binding)):
        await client.call("PUT", f"/apis/{_RBAC}/v1/{plural}/{user}", {"metadata": {"name": user}, **body})


async def revoke(client: RestClient, user: str) -> None:
    for plural in ("clusterrolebindings", "clusterroles"):
        with suppress_codes(ApiError, 404):
            await client.call("DELETE", f"/apis/{_RBAC}/v1/{plural}/{user}")
