"""Discovers the cluster's CA. No token is sent before the server has shown a certificate from that CA."""

from __future__ import annotations

import base64
import hmac
from collections.abc import Sequence

import yaml

from kubewire.client.rest import Object, RestClient
from kubewire.errors import ApiError, ConfigError, LinkError, WireError, suppress_codes
from kubewire.pki.pem import Pem
from poolapi.contract import ROOT_CA, config_maps
from yurthub.certificates.csr import RefusedError
from yurthub.credentials.node import mismatch
from yurthub.upstream.client import CloudClient

_PUBLIC = config_maps("kube-public")


async def discover(cloud: CloudClient, pins: Sequence[str], tokens: Sequence[str]) -> Pem:
    """Fetches the CA from kube-public, and verifies it by its hash or, with no `pins`, by a join token's signature.

    Raises RefusedError or one of PEER_ERRORS.
    """
    async with cloud.temporary_client(None, verify=False) as unverified:
        offered, data = await _published(unverified)
    if not pins:
        if not any(_is_signed(data, token) for token in tokens):
            raise RefusedError("cluster-info is not signed with the join token, which may be wrong or have expired")
        return offered
    if not (pinned := offered.pinned(pins)):
        raise RefusedError(mismatch(offered))
    # An attacker on the path could have added a CA beside the pinned one, so read the bundle again over verified TLS.
    async with cloud.temporary_client(pinned) as verified:
        return (await _published(verified))[0]


async def vouches_for_server(cloud: CloudClient, authority: Pem) -> bool:
    """Whether the apiserver's certificate verifies against that CA. Raises LinkError if that cannot be determined."""
    try:
        async with cloud.temporary_client(authority) as client:
            await client.find("/version")
    except ApiError:
        pass
    except LinkError as error:
        if not error.untrusted:
            raise
        return False
    return True


def in_root_ca(config_map: Object) -> Pem:
    """Returns the CA in a `kube-root-ca.crt` ConfigMap. Raises WireError."""
    return _checked(ROOT_CA, str((config_map.get("data") or {}).get("ca.crt", "")).encode())


async def _published(client: RestClient) -> tuple[Pem, Object]:
    with suppress_codes(ApiError, 401):
        if info := await client.find(f"{_PUBLIC}/cluster-info"):
            return _in_cluster_info(info), info["data"]
        if root := await client.find(f"{_PUBLIC}/{ROOT_CA}"):
            return in_root_ca(root), {}
    raise RefusedError("the cluster does not show its CA to anonymous callers; use --bootstrap-file")


def _in_cluster_info(info: Object) -> Pem:
    try:
        cluster = yaml.safe_load(info["data"]["kubeconfig"][:100_000])["clusters"][0]["cluster"]
        return _checked("cluster-info", base64.b64decode(cluster["certificate-authority-data"]))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, yaml.YAMLError):
        raise WireError("cluster-info holds no kubeconfig with a CA") from None


def _checked(origin: str, content: bytes) -> Pem:
    try:
        return Pem.of(origin, Pem(origin, content).certificates())
    except ConfigError as error:
        raise WireError(str(error)) from None


def _is_signed(data: Object, token: str) -> bool:
    """Whether cluster-info is signed with that token. The controller-manager signs it as a detached JWS with HS256."""
    name, _, secret = token.partition(".")
    header, _, signature = str(data.get(f"jws-kubeconfig-{name}", "")).encode().partition(b"..")
    signed = header + b"." + _base64url(str(data.get("kubeconfig", "")).encode())
    return bool(secret) and hmac.compare_digest(signature, _base64url(hmac.digest(secret.encode(), signed, "sha256")))


def _base64url(content: bytes) -> bytes:
    return base64.urlsafe_b64encode(content).rstrip(b"=")
