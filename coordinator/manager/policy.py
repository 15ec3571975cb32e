"""Which certificate requests are granted. It has no I/O."""

from __future__ import annotations

import base64
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kubewire.api.durations import parse_duration
from kubewire.api.resources import is_dns_subdomain
from kubewire.pki.pem import PEM, alternative_names, common_name, hosts_of, issued_by, key_pin
from poolapi import contract
from poolapi.contract import NODE_PREFIX, NODES_GROUP, ClusterSettings
from poolapi.identity import NODE, PoolIdentity

PATIENCE = 120.0
"""How long a request for a pool waits for its Node and that Node's label."""
_BOOTSTRAP_PREFIX = "system:bootstrap:"
_EXTENSION_REQUEST = x509.ObjectIdentifier("1.2.840.113549.1.9.14")
_MALFORMED = (
    ValueError,
    TypeError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class Outcome(enum.Enum):
    """What to do with a CSR. LEAVE gives no answer, for now or because another approver is responsible."""

    LEAVE = "leave"
    APPROVE = "approve"
    APPROVE_IF_MAY_JOIN = "approve if the requester could also get a plain node certificate"
    DENY = "deny"


@dataclass(frozen=True, slots=True)
class Decision:
    """The policy's answer for one CSR, with the message for its condition and what the signer needs to know."""

    outcome: Outcome
    message: str = ""
    member: PoolIdentity | None = None
    confirmed: x509.Certificate | None = None
    """The certificate whose key is to be recorded as its node's."""


@dataclass(frozen=True, slots=True)
class NodeKey:
    """A key that a node has shown to hold, with the dates of its certificate."""

    pin: str
    not_before: float
    not_after: float

    @classmethod
    def of(cls, certificate: x509.Certificate) -> NodeKey:
        begins, ends = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        return cls(key_pin(certificate.public_key()), begins.timestamp(), ends.timestamp())

    @classmethod
    def unreadable(cls) -> NodeKey:
        return cls("", math.inf, math.inf)


@dataclass(frozen=True, slots=True)
class NodeFacts:
    """What the manager keeps of a Node: its creation time and its pool labels."""

    created: float
    label: str = ""
    openyurt_label: str = ""

    def pool(self, settings: ClusterSettings) -> str:
        """Returns the node's pool, or an empty string if it has none or the label is not a valid pool name.

        OpenYurt's label counts only if the settings trust it, because a node can set that label itself.
        """
        named = self.label or (self.openyurt_label if settings.trust_open_yurt_label else "")
        return named if is_dns_subdomain(named) else ""


@dataclass(frozen=True, slots=True)
class ClusterFacts:
    """Everything that the policy needs to know of the cluster to judge a CSR."""

    settings: ClusterSettings
    nodes: Mapping[str, NodeFacts]
    service_names: frozenset[str]
    cluster_authorities: Sequence[x509.Certificate]
    time: float
    confirmed_key: Callable[[str], NodeKey | None]


class _DeniedError(Exception):
    pass


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _DeniedError(otherwise)


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def parse_request(request: Mapping[str, Any]) -> x509.CertificateSigningRequest:
    """Parses a CSR's PEM. Raises ValueError.

    It refuses one that Kubernetes' signers could read in another way, because they sign what they read.
    """
    content = base64.b64decode(request["spec"]["request"])
    asked = x509.load_pem_x509_csr(content)
    # Of several PEM blocks, Go may take another; and it ignores Microsoft's attribute for extensions.
    alone = b"".join(content.split()) == b"".join(asked.public_bytes(PEM).split())
    if not alone or [each.oid for each in asked.attributes] not in ([], [_EXTENSION_REQUEST]):
        raise ValueError("it holds more than a subject, a key and extensions")
    return asked


def judge(request: Mapping[str, Any], facts: ClusterFacts) -> Decision:
    """Decides on a CSR by the rule for its signer.

    Kubernetes' own signers serve others too, so a request for one of them is denied only if a hub made it.
    """
    spec = request["spec"]
    signer, from_hub = spec["signerName"], contract.CSR_LABEL in (request["metadata"].get("labels") or {})
    recovers = spec.get("username") == f"system:serviceaccount:{facts.settings.namespace}:{contract.RECOVERY_ACCOUNT}"
    if signer == contract.POOL_SIGNER:
        rule = _pool
    elif signer == contract.KEY_SIGNER:
        rule = _current_key
    elif signer == contract.SERVING_SIGNER:
        rule = _serving
    elif recovers and signer in (contract.NODE_SIGNER, contract.CLIENT_SIGNER):
        rule = _recovery
    elif from_hub and signer == contract.CLIENT_SIGNER and facts.settings.organizations:
        rule = _extra_groups
    else:
        return Decision(Outcome.LEAVE)
    try:
        return rule(request, parse_request(request), facts)
    except _DeniedError as denial:
        message = str(denial)
    except _MALFORMED:
        message = "the request cannot be read"
    return Decision(Outcome.DENY, message[:500]) if from_hub or rule is not _serving else Decision(Outcome.LEAVE)


def _node_named(
    request: Mapping[str, Any], asked: x509.CertificateSigningRequest, usages: Sequence[str], extra: Sequence[str] = ()
) -> str:
    """Checks what every kind of CSR must satisfy, and returns the node that its subject names."""
    key, name = asked.public_key(), common_name(asked.subject)
    _require(asked.is_signature_valid, "the request is not signed with its own key")
    strong = (
        isinstance(key, ed25519.Ed25519PublicKey)
        or (isinstance(key, ec.EllipticCurvePublicKey) and key.key_size >= 256)
        or (isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048)
    )
    _require(strong, "the key must be Ed25519, ECDSA of 256 bits or RSA of 2048 bits, or longer")
    node = name.removeprefix(NODE_PREFIX)
    _require(node != name and is_dns_subdomain(node), f"the common name must be {NODE_PREFIX} and a node's name")
    groups = {str(each.value) for each in asked.subject.get_attributes_for_oid(NameOID.ORGANIZATION_NAME)}
    _require(not (others := groups - {NODES_GROUP, *extra}), f"these groups are not allowed: {_listed(others)}")
    _require(NODES_GROUP in groups, f"the groups must include {NODES_GROUP}")
    wanted = set(request["spec"].get("usages") or ()) - {"key encipherment"}
    _require(wanted == set(usages), f"the usages must be {_listed(set(usages))}")
    return node


def _listed(names: set[str] | frozenset[str]) -> str:
    return ", ".join(sorted(names))


def _require_requester(request: Mapping[str, Any], node: str) -> None:
    user, groups = request["spec"].get("username"), request["spec"].get("groups") or ()
    _require(user == NODE_PREFIX + node and NODES_GROUP in groups, f"{user} may not ask in the name of node {node}")


def _pool(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> Decision:
    node = _node_named(request, asked, contract.CLIENT_USAGES)
    _require_requester(request, node)
    names = alternative_names(asked)
    member = PoolIdentity.among(names.get_values_for_type(x509.UniformResourceIdentifier))
    if not member or len(names) != 1:
        raise _DeniedError("the only alternative name must be yurthub://pool/POOL/node/NAME")
    _require((member.role, member.node) == (NODE, node), f"node {node} may not ask in the name of {member}")
    known = facts.nodes.get(node)
    pool = known.pool(facts.settings) if known else ""
    if not pool and facts.time - timestamp(request["metadata"]["creationTimestamp"]) < PATIENCE:
        return Decision(Outcome.LEAVE)
    _require(known, f"there is no Node {node}")
    _require(pool, f"Node {node} has no pool's name in its label {contract.POOL_LABEL}")
    _require(pool == member.pool, f"Node {node} is in pool {pool}, not in pool {member.pool}")
    return Decision(Outcome.APPROVE, f"the requester is {member}", member)


def _serving(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> Decision:
    node = _node_named(request, asked, contract.SERVER_USAGES)
    _require_requester(request, node)
    names, hosts = alternative_names(asked), hosts_of(asked)
    _require(len(names) == len(hosts), "the alternative names must be DNS names and addresses, each given once")
    dummy = {str(each) for each in names.get_values_for_type(x509.IPAddress)} & set(facts.settings.dummy_addresses)
    allowed = dummy | (facts.service_names if facts.settings.kubernetes_service_names else frozenset())
    _require(hosts <= allowed, f"the chart's podsPort values do not allow these names: {_listed(hosts - allowed)}")
    _require(len(dummy) == 1, "the names must include exactly one of the chart's podsPort.addresses")
    return Decision(Outcome.APPROVE, f"it is for the pods' port of node {node}")


def _client(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> str:
    node = _node_named(request, asked, contract.CLIENT_USAGES, facts.settings.organizations)
    _require(not len(alternative_names(asked)), "a node's certificate has no alternative names")
    return node


def _extra_groups(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> Decision:
    node, message = _client(request, asked, facts), "the chart lists its groups"
    if str(request["spec"].get("username")).startswith(_BOOTSTRAP_PREFIX):
        return Decision(Outcome.APPROVE_IF_MAY_JOIN, message)
    _require_requester(request, node)
    return Decision(Outcome.APPROVE, message)


def _held_certificate(
    request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts, node: str, annotation: str
) -> x509.Certificate:
    """Returns the certificate in that annotation. It must be this node's, and the requester must have its key."""
    shown = (request["metadata"].get("annotations") or {}).get(annotation, "")
    _require(shown, f"the annotation {annotation} is missing")
    held, what = x509.load_pem_x509_certificate(shown.encode()), annotation.partition("/")[2].replace("-", " ")
    from_cluster = any(issued_by(held, each) for each in facts.cluster_authorities)
    _require(from_cluster, f"the {what} is not from a CA in {contract.ROOT_CA}")
    _require(held.public_key() == asked.public_key(), f"the request is not signed with the {what}'s key")
    purposes = [each.value for each in held.extensions if isinstance(each.value, x509.ExtendedKeyUsage)]
    as_node = x509.NameAttribute(NameOID.ORGANIZATION_NAME, NODES_GROUP) in held.subject
    as_node &= common_name(held.subject) == NODE_PREFIX + node
    as_node &= all(ExtendedKeyUsageOID.CLIENT_AUTH in each for each in purposes)
    _require(as_node, f"the {what} is not that of node {node}")
    return held


def _current_key(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> Decision:
    """Judges a request to record a node's current key.

    The record only moves to newer certificates, whatever the order of requests, unless it is dated in the future.
    """
    node = _client(request, asked, facts)
    _require_requester(request, node)
    held = _held_certificate(request, asked, facts, node, contract.CURRENT_CERTIFICATE)
    last, begins = facts.confirmed_key(node), NodeKey.of(held).not_before
    _require(not (last and begins < last.not_before <= facts.time), f"node {node} has had a newer key since")
    return Decision(Outcome.APPROVE, f"node {node} holds this key now", confirmed=held)


def _recovery(request: Mapping[str, Any], asked: x509.CertificateSigningRequest, facts: ClusterFacts) -> Decision:
    """Judges a request to replace a node's expired certificate.

    Every node has the recovery account's token, so that proves nothing. The expired certificate's key does. A
    certificate that is newer than the confirmed one counts too: the link may have failed just after a renewal.
    """
    node, window = _client(request, asked, facts), parse_duration(facts.settings.recovery_window)
    _require(window, "recovery is turned off")
    shown = NodeKey.of(_held_certificate(request, asked, facts, node, contract.EXPIRED_CERTIFICATE))
    known, last, ended = facts.nodes.get(node), facts.confirmed_key(node), shown.not_after
    _require(known, f"there is no Node {node}")
    _require(known and known.created <= ended, f"Node {node} was made after the certificate had expired")
    _require(facts.time - ended <= window, f"the certificate expired more than {facts.settings.recovery_window} ago")
    if last:
        _require(last.pin, f"the record of node {node}'s key cannot be read")
        _require(shown.pin == last.pin or shown.not_before > last.not_before, f"node {node} has had a newer key since")
    return Decision(Outcome.APPROVE, f"the requester has the key of node {node}'s expired certificate")


def invited(request: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns the node and the pool, if this CSR got a node its certificate by a join token that names one pool."""
    spec, prefix = request["spec"], contract.POOL_GROUP_PREFIX
    pools = [group.removeprefix(prefix) for group in spec.get("groups") or () if group.startswith(prefix)]
    for_a_node = spec["signerName"] in (contract.NODE_SIGNER, contract.CLIENT_SIGNER)
    joined = for_a_node and request["status"].get("certificate")
    if not (joined and len(pools) == 1 and str(spec.get("username")).startswith(_BOOTSTRAP_PREFIX)):
        return None
    try:
        name = common_name(parse_request(request).subject)
    except _MALFORMED:
        return None
    node = name.removeprefix(NODE_PREFIX)
    valid = node != name and is_dns_subdomain(node) and is_dns_subdomain(pools[0]) and len(pools[0]) <= 63
    return (node, pools[0]) if valid else None
