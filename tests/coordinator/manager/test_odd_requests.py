"""Requests that no hub makes, and that Kubernetes' signer could read otherwise than the manager does."""

import base64

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from coordinator.manager.policy import Outcome, invited
from kubewire.pki.authority import host_name
from kubewire.pki.pem import PEM
from poolapi import contract
from poolapi.contract import CertificateSpec
from tests.coordinator.manager.test_policy import KEY, request, verdict

DUMMY = "169.254.2.1"
SPKI = serialization.PublicFormat.SubjectPublicKeyInfo
SERVING = CertificateSpec(contract.SERVING_SIGNER, "a", contract.SERVER_USAGES, hosts=frozenset([DUMMY]))
STANDARD, MICROSOFTS = bytes.fromhex("2a864886f70d01090e"), bytes.fromhex("2b06010401823702010e")
SUBJECT = x509.Name.from_rfc4514_string("CN=system:node:a,O=system:nodes").public_bytes()


def der(tag, *parts):
    body = b"".join(parts)
    size = len(body).to_bytes(2, "big").lstrip(b"\0") or b"\0"
    return bytes([tag]) + (size if len(body) < 128 else bytes([0x80 + len(size)]) + size) + body


def names_in(attribute, host):
    names = x509.SubjectAlternativeName([host_name(host)]).public_bytes()
    return der(0x30, der(6, attribute), der(0x31, der(0x30, der(0x30, der(6, b"\x55\x1d\x11"), der(4, names)))))


def made_by_hand(*attributes, subject=SUBJECT):
    key = base64.b64decode(b"".join(KEY.public_key().public_bytes(PEM, SPKI).splitlines()[1:-1]))
    info = der(0x30, der(2, b"\0"), subject, key, der(0xA0, *sorted(attributes)))
    signature = der(3, b"\0", KEY.sign(info, ec.ECDSA(hashes.SHA256())))
    whole = der(0x30, info, der(0x30, der(6, bytes.fromhex("2a8648ce3d040302"))), signature)
    return b"-----BEGIN CERTIFICATE REQUEST-----\n%b-----END CERTIFICATE REQUEST-----\n" % base64.encodebytes(whole)


def holding(content, *who, wish=SERVING, **more):
    asked = request(wish, *who, **more)
    asked["spec"]["request"] = base64.b64encode(content).decode()
    return asked


GOOD, OTHER = made_by_hand(names_in(STANDARD, DUMMY)), made_by_hand(names_in(STANDARD, "kubernetes.default.svc"))
AMBIGUOUS = {
    "a block that does not begin its line": b"x" + GOOD + OTHER,
    "two blocks": GOOD + OTHER,
    "two lists of names": made_by_hand(names_in(MICROSOFTS, DUMMY), names_in(STANDARD, "kubernetes.default.svc")),
    "only Microsoft's list": made_by_hand(names_in(MICROSOFTS, DUMMY)),
}


def test_a_plain_request_is_granted_however_its_lines_are_broken():
    for content in (GOOD, GOOD.replace(b"\n", b"\r\n"), GOOD.rstrip()):
        assert verdict(holding(content)) is Outcome.APPROVE


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_a_request_that_can_be_read_in_two_ways_is_denied(kind):
    assert "cannot be read" in str(verdict(holding(AMBIGUOUS[kind])))


@pytest.mark.parametrize("value", [der(2, b"\1"), der(0x30), der(0x1E, b"x"), der(3, b"\0x"), der(5)])
def test_a_subject_that_is_not_text_is_denied_and_is_no_invitation(value):
    odd = der(0x30, der(0x31, der(0x30, der(6, b"\x55\x04\x0b"), value)), SUBJECT[2:])
    content = made_by_hand(names_in(STANDARD, DUMMY), subject=odd)
    assert "cannot be read" in str(verdict(holding(content)))
    groups = [contract.POOL_GROUP_PREFIX + "shop"]
    joined = holding(content, "system:bootstrap:abcdef", wish=CertificateSpec(contract.NODE_SIGNER, "a"), groups=groups)
    assert invited(joined | {"status": {"certificate": "x"}}) is None
