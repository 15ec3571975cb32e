"""Checks of who the node is to the cloud, and what it may do there."""

from __future__ import annotations

from datetime import datetime

from cryptography import x509

from kubewire.errors import PEER_ERRORS, ApiError, describe
from kubewire.resources import Resource
from yurthub.doctor.findings import CannotTell, Finding, Findings, fault, ok, warning
from yurthub.doctor.node import Node
from yurthub.doctor.ways import Step
from yurthub.installing import credentials
from yurthub.installing.calls import Server

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_LATE = 0.95
"""The share of a certificate's life by which it should have been replaced."""


def _judged(what: str, certificate: x509.Certificate, now: datetime, fix: str) -> Finding:
    begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if ends < now:
        return fault(f"{what} expired on {ends:%Y-%m-%d %H:%M} UTC", fix)
    if now > begins + (ends - begins) * _LATE:
        return warning(f"{what} has not been renewed, and expires on {ends:%Y-%m-%d %H:%M} UTC", fix)
    return ok(f"{what} is good until {ends:%Y-%m-%d %H:%M} UTC")


def certificates(node: Node) -> Findings:
    held = credentials.certificates(node.settings)
    for each in held:
        yield _judged(f"the {each.name} certificate ({each.pem.origin})", each.pem.certificates()[0], node.now, each.renewal)
    if not held:
        raise CannotTell("the hub has none")


def _may(server: Server, verb: str, resource: Resource) -> bool:
    attributes = {"verb": verb, "group": resource.group, "resource": resource.plural}
    return bool(server.call(_REVIEWS, {"spec": {"resourceAttributes": attributes}})["status"]["allowed"])


def rbac(node: Node) -> Findings:
    server = node.ways_that_reach(Step.DONE)[0].server
    if not server.kubeconfig.key_pair and not server.kubeconfig.token:
        raise CannotTell("the hub has no credential yet")
    # A running hub also knows the NodePool's.
    shared = [*map(Resource.parse, node.status.get("poolScope", []))] or node.settings.pool_scope_resources
    try:
        lacking = [each.qualified_name for each in shared if not all(_may(server, verb, each) for verb in ("list", "watch"))]
    except PEER_ERRORS as error:
        if not isinstance(error, ApiError) or error.code not in (401, 403):
            raise CannotTell(f"the cloud gave no answer: {describe(error)}") from None
        fix = "If its certificate has not expired, it is from another cluster: join the node again."
        yield fault(f"the cloud does not accept the node's credential: {error}", fix)
        return
    if lacking:
        fix = "Install the chart, and give system:nodes `list` and `watch` on each resource that you made pool-scope."
        yield fault(f"RBAC is missing: the node may not list and watch {', '.join(lacking)}, so the hub cannot share that", fix)
    else:
        yield ok("the node may list and watch all that is pool-scope")
