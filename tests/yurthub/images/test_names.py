"""Users' text: references, ranges, challenges, pull secrets and the addresses that a registry names."""

import base64
import json

import pytest

from kubewire.errors import WireError
from yurthub.cli.node.site_images import credentials_in, matches
from yurthub.config import values
from yurthub.images.connections import Origin, Way, may_connect
from yurthub.images.hosts import Tls
from yurthub.images.names import Credential, OciError, by_name, digest_of, parse_image, parse_pull, parse_range
from yurthub.images.registry import parse_challenges

DIGEST = digest_of(b"")


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        ("nginx", ("docker.io/library/nginx", "latest")),
        ("shop/till:1.2", ("docker.io/shop/till", "1.2")),
        ("index.docker.io/nginx:1", ("docker.io/library/nginx", "1")),
        ("localhost/till", ("localhost/till", "latest")),
        (f"host:5000/a/b__c:1@{DIGEST}", ("host:5000/a/b__c", DIGEST)),
    ],
)
def test_an_image_is_named_as_containerd_names_it(image, expected):
    assert (parse_image(image).repository, parse_image(image).reference) == expected


@pytest.mark.parametrize(
    "path",
    [
        "../x/manifests/1",
        "a//b/manifests/1",
        "a?b/manifests/1",
        "a/manifests/..",
        "a/blobs/sha256:1",
        "a/manifests/1\n",
        f"{'a' * 256}/manifests/1",
    ],
)
def test_a_name_cannot_leave_its_repository(path):
    with pytest.raises(OciError):
        parse_pull(f"/v2/{path}", "ghcr.io", None)


def test_the_list_gives_each_registrys_url_and_a_later_entry_wins():
    assert by_name(["docker.io", "host:5000", "http://host:5000"]) == {
        "docker.io": "https://registry-1.docker.io",
        "host:5000": "http://host:5000",
    }
    with pytest.raises(ValueError, match="has a path"):
        values.registry("ghcr.io/shop")


def test_ranges():
    asked = ("bytes=2-", "bytes=2-4", "bytes=-3", "bytes=0-99", "", "bytes=0-1,4-5")
    assert [parse_range(each, 10) for each in asked] == [range(2, 10), range(2, 5), range(7, 10), range(10), None, None]
    with pytest.raises(OciError, match="outside"):
        parse_range("bytes=10-", 10)


def test_challenges():
    found = parse_challenges(['Bearer realm="https://a/t?x=1",Service=b, scope="repository:a:pull,push"', "Basic"])
    assert found == {
        "bearer": {"realm": "https://a/t?x=1", "service": "b", "scope": "repository:a:pull,push"},
        "basic": {},
    }


@pytest.mark.parametrize(
    ("address", "chosen_by", "allowed"),
    [
        ("192.168.1.5", "ghcr.io", True),
        ("127.0.0.1", "ghcr.io", False),
        ("::ffff:127.0.0.1", "ghcr.io", False),
        ("0.0.0.0", "ghcr.io", False),
        ("169.254.2.1", "localhost", False),
        ("fe80::1%eth0", "ghcr.io", False),
        ("127.0.0.1", "localhost", True),
        ("127.0.0.1", "storage.invalid", True),
    ],
)
def test_only_the_operator_can_send_the_hub_to_its_own_machine(address, chosen_by, allowed):
    assert may_connect(address, Way(Origin("https", "storage.invalid", 443), Tls(), chosen_by, False)) is allowed


@pytest.mark.parametrize("url", ["file:///etc/passwd", "https://user:secret@host/", "https://host:x/", "/path"])
def test_what_is_not_a_plain_url_is_refused_without_being_quoted(url):
    with pytest.raises(WireError, match=r"not an http:// or https:// URL\Z"):
        Origin.of(url)


@pytest.mark.parametrize(
    ("pattern", "repository", "expected"),
    [
        ("https://index.docker.io/v1/", "docker.io/shop/till", True),
        ("*.shop.example", "eu.shop.example/till", True),
        ("*.example", "eu.shop.example/till", False),
        ("ghcr.io/shop", "ghcr.io/other/till", False),
        ("host", "host:5000/till", False),
    ],
)
def test_a_pull_secret_is_matched_as_kubelet_does(pattern, repository, expected):
    assert matches(pattern, repository) is expected


def test_both_forms_of_a_pull_secret():
    logins = {"ghcr.io": {"auth": base64.b64encode(b"a:b:c").decode()}, "quay.io": {"username": "other"}}
    for content in (logins, {"auths": logins}):
        assert list(credentials_in(json.dumps(content).encode(), "ghcr.io/till")) == [Credential(b"a", b"b:c")]
    assert list(credentials_in(b"{", "ghcr.io/till")) == []
