"""Which certificate requests the manager grants."""

import base64
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.manager.manifests import POOL, Placement, placement, record
from coordinator.manager.policy import PATIENCE, ClusterFacts, NodeFacts, NodeKey, Outcome, invited, judge
from kubewire.errors import ApiError, WireError
from kubewire.pki.authority import Authority
from poolapi import contract
from poolapi.contract import CertificateSpec, ClusterSettings, pool_object_name
from poolapi.identity import PoolIdentity
from poolapi.members import Members
from poolapi.protocol import check_versions
from yurthub.certificates.csr import signing_request

KEY, CLUSTER, NOW, DAY = ec.generate_private_key(ec.SECP256R1()), Authority.create("cluster"), time.time(), 86400
NODES = {"a": NodeFacts(0, "shop"), "b": NodeFacts(0, "depot", "shop"), "c": NodeFacts(0, "", "shop")}
RECOVERY = "system:serviceaccount:own:yurthub-recovery"
SERVICE_NAMES = frozenset(["kubernetes", "10.96.0.1"])


def request(wish, user="system:node:a", *, key=KEY, age=0, by_hub=True, groups=("system:nodes",), expired=None):
    metadata = {"creationTimestamp": datetime.fromtimestamp(NOW - age, UTC).isoformat()}
    metadata["labels"] = {contract.CSR_LABEL: "any"} if by_hub else None
    metadata["annotations"] = expired and {contract.EXPIRED_CERTIFICATE: expired}
    return {
        "metadata": metadata,
        "spec": signing_request(wish, key) | {"username": user, "groups": groups},
        "status": {},
    }


def verdict(asked, nodes=NODES, at=NOW, confirmed=None, **chart):
    facts = ClusterFacts(
        ClusterSettings("own", **chart), nodes, SERVICE_NAMES, [CLUSTER.certificate], at, {"a": confirmed}.get
    )
    found = judge(asked, facts)
    return found.message if found.outcome is Outcome.DENY else found.outcome


def for_pool(pool, node, **more):
    return CertificateSpec(contract.POOL_SIGNER, node, member=PoolIdentity(pool, "node", node), **more)


names = st.sampled_from("abcd")


@settings(derandomize=True, max_examples=400, deadline=None)
@given(names, names, names, st.sampled_from(["shop", "depot"]), st.sampled_from(["node", "coordinator"]), st.booleans())
def test_a_pool_certificate_is_granted_exactly_to_the_node_and_pool_of_the_label(
    user, named, member, pool, role, trust
):
    wish = CertificateSpec(contract.POOL_SIGNER, named, member=PoolIdentity(pool, role, member))
    outcome = verdict(request(wish, f"system:node:{user}", age=PATIENCE + 1), trust_open_yurt_label=trust)
    pools = {"a": "shop", "b": "depot", "c": trust and "shop"}
    rightful = user == named == member and role == "node" and pools.get(user) == pool
    assert outcome is Outcome.APPROVE if rightful else isinstance(outcome, str)


def test_a_request_waits_for_its_node_and_label_but_not_for_ever():
    for node, reason in (("c", "has no pool's name in its label"), ("d", "there is no Node d")):
        assert verdict(request(for_pool("shop", node), f"system:node:{node}")) is Outcome.LEAVE
        assert reason in verdict(request(for_pool("shop", node), f"system:node:{node}", age=PATIENCE + 1))


def test_what_else_is_wrong_with_a_pool_request_is_named():
    good = for_pool("shop", "a")
    garbled, forged = request(good), request(good)
    garbled["spec"]["request"] = "AAAA"
    lines = base64.b64decode(forged["spec"]["request"]).split(b"\n")
    der = base64.b64decode(b"".join(lines[1:-2])).replace(b"shop", b"shoq")
    forged["spec"]["request"] = base64.b64encode(b"\n".join([lines[0], base64.b64encode(der), lines[-2]])).decode()
    for asked, reason in (
        (garbled, "cannot be read"),
        (forged, "not signed with its own key"),
        (request(good, groups=()), "may not ask in the name of node a"),
        (request(good, key=rsa.generate_private_key(65537, 1024)), "the key must be"),
        (request(for_pool("shop", "a", hosts=frozenset(["x"]))), "the only alternative name"),
        (request(CertificateSpec(contract.POOL_SIGNER, "a")), "the only alternative name"),
        (request(for_pool("shop", "a", usages=contract.SERVER_USAGES)), "the usages must be"),
        (request(for_pool("shop", "a", groups=frozenset())), "must include system:nodes"),
    ):
        assert reason in verdict(asked)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.frozensets(st.sampled_from(["169.254.2.1", "fd00::2:1", "10.0.0.1", "a", *sorted(SERVICE_NAMES)]), max_size=3),
    st.sampled_from("ab"),
    st.booleans(),
    st.booleans(),
)
def test_a_serving_request_is_granted_only_the_dummy_address_and_kubelets_are_never_denied(hosts, user, by_hub, opted):
    wish = CertificateSpec(contract.SERVING_SIGNER, "a", contract.SERVER_USAGES, hosts=hosts)
    outcome = verdict(request(wish, f"system:node:{user}", by_hub=by_hub), kubernetes_service_names=opted)
    if user == "a" and (hosts - SERVICE_NAMES if opted else hosts) in ({"169.254.2.1"}, {"fd00::2:1"}):
        assert outcome is Outcome.APPROVE
    else:
        assert isinstance(outcome, str) if by_hub else outcome is Outcome.LEAVE


def test_extra_groups_must_be_listed_and_other_client_requests_are_left_alone():
    wish, listed = (
        CertificateSpec(contract.CLIENT_SIGNER, "a", groups=frozenset(["system:nodes", "t"])),
        {"organizations": ("t",)},
    )
    assert verdict(request(wish), **listed) is Outcome.APPROVE
    assert verdict(request(wish, "system:bootstrap:abcdef"), **listed) is Outcome.APPROVE_IF_MAY_JOIN
    assert "may not ask" in verdict(request(wish, "system:node:b"), **listed)
    assert "not allowed: t" in verdict(request(wish), organizations=("other",))
    for asked in (request(wish, by_hub=False), request(CertificateSpec(contract.NODE_SIGNER, "a"))):
        assert verdict(asked, **listed) is Outcome.LEAVE


def test_recovery_needs_the_key_of_a_certificate_that_the_cluster_gave_to_a_node_that_is_still_there():
    def asking(subject="CN=system:node:a,O=system:nodes", authority=CLUSTER, **more):
        old = authority.sign(KEY.public_key(), x509.Name.from_rfc4514_string(subject), [], timedelta(0), serves=False)
        return request(CertificateSpec(contract.NODE_SIGNER, "a"), RECOVERY, expired=old.decode(), **more)

    assert verdict(asking(), at=NOW + 300 * DAY) is Outcome.APPROVE
    for outcome, reason in (
        (verdict(asking(), at=NOW + 400 * DAY), "expired more than 8760h ago"),
        (verdict(asking(), recovery_window="0"), "turned off"),
        (verdict(asking(), {}), "there is no Node a"),
        (verdict(asking(), {"a": NodeFacts(NOW + DAY)}), "was made after the certificate had expired"),
        (verdict(asking(key=ec.generate_private_key(ec.SECP256R1()))), "not signed with the expired certificate's key"),
        (verdict(asking(authority=Authority.create("cluster"))), "not from a CA in kube-root-ca.crt"),
        (verdict(asking("CN=system:node:b,O=system:nodes")), "not that of node a"),
        (verdict(asking("CN=system:node:a")), "not that of node a"),
        (verdict(request(CertificateSpec(contract.NODE_SIGNER, "a"), RECOVERY)), "is missing"),
        (verdict(request(CertificateSpec(contract.NODE_SIGNER, "a"), RECOVERY, expired="text")), "cannot be read"),
    ):
        assert reason in outcome


def certificate_of_a(authority=CLUSTER, node="a"):
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{node},O=system:nodes")
    pem = authority.sign(KEY.public_key(), subject, [], timedelta(0), serves=False)
    return pem.decode(), NodeKey.of(x509.load_pem_x509_certificate(pem))


def test_recovery_takes_the_confirmed_key_or_a_later_one_and_any_from_a_hub_that_has_never_confirmed():
    shown, own = certificate_of_a()
    asked = request(CertificateSpec(contract.NODE_SIGNER, "a"), RECOVERY, expired=shown)
    for confirmed in (None, own, replace(own, not_before=NOW), NodeKey("earlier", own.not_before - 1, NOW)):
        assert verdict(asked, confirmed=confirmed) is Outcome.APPROVE
    for seconds_later in (0, 1):
        assert "a newer key since" in verdict(asked, confirmed=NodeKey("later", own.not_before + seconds_later, NOW))
    assert "cannot be read" in verdict(asked, confirmed=NodeKey.unreadable())


def test_only_the_node_confirms_a_key_and_never_an_earlier_one():
    def confirming(shown, user="system:node:a", **more):
        asked = request(CertificateSpec(contract.KEY_SIGNER, "a"), user, **more)
        asked["metadata"]["annotations"] = {contract.CURRENT_CERTIFICATE: shown}
        return asked

    shown, own = certificate_of_a()
    from_a_wrong_clock = NodeKey("future", NOW + DAY, NOW + DAY)
    for confirmed in (None, own, NodeKey("earlier", 0, NOW), from_a_wrong_clock, NodeKey.unreadable()):
        assert verdict(confirming(shown), {}, confirmed=confirmed) is Outcome.APPROVE
    for outcome, reason in (
        (verdict(confirming(shown), confirmed=NodeKey("later", own.not_before + 1, NOW)), "a newer key since"),
        (verdict(confirming(shown, "system:node:b")), "may not ask in the name of node a"),
        (verdict(confirming(shown, RECOVERY)), "may not ask in the name of node a"),
        (verdict(confirming(shown, key=ec.generate_private_key(ec.SECP256R1()))), "the current certificate's key"),
        (verdict(confirming(certificate_of_a(Authority.create("cluster"))[0])), "not from a CA"),
        (verdict(confirming(certificate_of_a(node="b")[0])), "not that of node a"),
    ):
        assert reason in outcome


def test_only_a_granted_request_by_a_token_with_one_pool_is_an_invitation():
    def joined(user="system:bootstrap:abcdef", pools=("shop",), certificate="x"):
        asked = request(
            CertificateSpec(contract.NODE_SIGNER, "a"), user, groups=[contract.POOL_GROUP_PREFIX + p for p in pools]
        )
        return invited(asked | {"status": {"certificate": certificate}})

    assert joined() == ("a", "shop")
    assert {joined("someone"), joined(certificate=""), joined(pools="xy"), joined(pools=["a:b"])} == {None}


def test_members_are_those_listed_and_those_signed_for_since():
    members = Members.parse(str(Members(frozenset("ab"), 1000)))
    assert [members.admits(*each) for each in (("a", 0), ("c", 1000), ("c", 1010))] == [True, False, True]
    by_hand = Members.parse("a, b # tills\r\n\r\n# c\r d")
    assert (by_hand.nodes, by_hand.admits("c", NOW)) == ({*"abd"}, False)


def test_hubs_are_sent_to_the_oldest_coordinator_that_is_not_leaving():
    pods = [Placement(True, "1", "x", "p", "x"), Placement(False, "3", "y", "p", "y")]
    pods += [Placement(False, "2", "z", "p", "z"), Placement(False, "0", "pending", "p", "")]
    assert record(b"", pods, 2)["servers"] == "z,y,x"


def test_a_static_pod_with_a_coordinators_labels_is_not_published():
    def published(**more):
        metadata = {"name": "x", "creationTimestamp": "1", "labels": {POOL: "shop"}, **more}
        spec = {"containers": [{"ports": [{"containerPort": 10270}]}]}
        return record(b"", [placement({"metadata": metadata, "spec": spec, "status": {"hostIP": "192.0.2.1"}})], 2)

    assert published()["servers"] == "https://192.0.2.1:10270"
    assert published(annotations={"kubernetes.io/config.mirror": ""})["servers"] == ""


def test_pools_with_like_names_get_objects_of_their_own():
    pools = ["a.b", "a-b", "x" * 62 + "a", "x" * 62 + "b"]
    assert len({pool_object_name(pool) for pool in pools}) == len(pools)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "truncated"),
        ('{"namespace": "a/b"}', r"\$.namespace"),
        ('{"namespace": "a", "recoveryWindow": "30d"}', "'30d' is not a duration"),
        ('{"namespace": "a", "poolCertificateLifetime": "1s"}', "from 1m"),
        ('{"namespace": "a", "dummyAddresses": ["fd00:0::1"]}', "as fd00::1"),
    ],
)
def test_wrong_settings_are_named(text, cause):
    with pytest.raises(WireError, match=cause):
        ClusterSettings.of({"data": {"settings.json": text}})


def test_a_hub_is_served_if_it_has_a_version_of_the_protocol_in_common():
    for offered in (None, "1-1", "1-2", "2-3"):
        check_versions(offered)
    for offered, cause in (("3-4", "upgrade the coordinator"), ("0-0", "upgrade the hub"), ("x", "two versions")):
        with pytest.raises(ApiError, match=cause):
            check_versions(offered)
