"""Checks the node's certificates, and what RBAC allows the node."""

from __future__ import annotations

from datetime import datetime

from cryptography import x509

from kubewire.api.resources import NODES, Resource
from kubewire.errors import PEER_ERRORS, ApiError, describe
from kubewire.pki.pem import Pem
from yurthub.cli.doctor.findings import CannotTell, Finding, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.doctor.ways import Step
from yurthub.cli.install.calls import Server
from yurthub.config.values import DEFAULT_POOL_SCOPE
from yurthub.credentials.files import CertificateFile

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_SEE_REQUESTS = "The hub renews it when the cloud answers: look for its request in `kubectl get csr`."
_LATE = 0.95
"""The fraction of a certificate's lifetime by which it should have been renewed."""


def _judged(what: str, certificate: x509.Certificate, now: datetime, fix: str) -> Finding:
    begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if ends < now:
        return fault(f"{what} expired on {ends:%Y-%m-%d %H:%M} UTC", fix)
    if now > begins + (ends - begins) * _LATE:
        return warning(f"{what} has not been renewed, and expires on {ends:%Y-%m-%d %H:%M} UTC", fix)
    return ok(f"{what} is good until {ends:%Y-%m-%d %H:%M} UTC")


def certificates(node: Node) -> Findings:
    settings, authority = node.settings, node.ways[0].server.kubeconfig.authority
    if held := node.credential.held:
        fix = f"{_SEE_REQUESTS} If it cannot recover, run `yurthub install --join-token TOKEN` with a new token."
        if not (node.credential.joins or node.credential.borrows):
            fix = f"Renew it: with --kubeconfig {settings.kubeconfig} the hub does not."
        yield _judged(f"the node's certificate ({held.pair.certificate.origin})", held.leaf, node.now, fix)
    elif node.credential.joins and (state := node.status.get("certificates", {}).get("node")):
        yield fault(f"the node has not joined: {state['reason']}", "Check the join token and the CA's hash.")
    issued = (
        ("the pods' port's certificate", "serving.pem", settings.pods_address),
        ("the pool certificate", "pool/current.pem", settings.enable_coordinator and not settings.coordinator_pki_dir),
    )
    for what, file, in_use in issued:
        if in_use and (other := CertificateFile(settings.root_dir / "pki" / file).held):
            yield _judged(what, other.leaf, node.now, _SEE_REQUESTS)
    if settings.coordinator_pki_dir:
        leaf = Pem.read(settings.coordinator_pki_dir / "tls.crt").certificates()[0]
        yield _judged("the pool certificate", leaf, node.now, "Run `pool-coordinator certs init` again, and copy it.")
    if authority:
        newest = max(authority.certificates(), key=lambda each: each.not_valid_after_utc)
        yield _judged("the cluster's CA", newest, node.now, "The cluster's administrator must replace it.")


def _may(server: Server, verb: str, resource: Resource) -> bool:
    attributes = {"verb": verb, "group": resource.group, "resource": resource.name}
    return bool(server.call(_REVIEWS, {"spec": {"resourceAttributes": attributes}})["status"]["allowed"])


def rbac(node: Node) -> Findings:
    server = node.ways_that_reach(Step.DONE)[0].server
    if not (server.kubeconfig.key_pair or server.kubeconfig.token or server.kubeconfig.plugin):
        raise CannotTell("the hub has no credential yet")
    if (held := node.credential.held) and held.leaf.not_valid_after_utc < node.now:
        raise CannotTell("the node's certificate has expired")
    # A running hub also knows the resources that the NodePool adds.
    shared = [*map(Resource.parse, node.status.get("poolScope", []))] or node.settings.pool_scope_resources
    try:
        lacking = [
            each.qualified_name for each in shared if not all(_may(server, verb, each) for verb in ("list", "watch"))
        ]
    except PEER_ERRORS as error:
        if not isinstance(error, ApiError) or error.code not in (401, 403):
            raise CannotTell(f"the cloud gave no answer: {describe(error)}") from None
        fix = "It is from another cluster, or no longer valid. Run `yurthub install --join-token TOKEN`."
        yield fault(f"the cloud does not accept the node's credential: {error}", fix)
        return
    if lacking == [NODES.qualified_name] and node.settings.pool_scope_resources == DEFAULT_POOL_SCOPE:
        yield ok("the node may list and watch all that is pool-scope but Nodes, which are therefore not shared")
    elif lacking:
        fix = "Install the chart, and give system:nodes `list` and `watch` on each resource that you made pool-scope."
        yield fault(
            f"RBAC is missing: the node may not list and watch {', '.join(lacking)}, so the hub cannot share that", fix
        )
    else:
        yield ok("the node may list and watch all that is pool-scope")
