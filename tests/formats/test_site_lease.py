"""A Lease as the site's store keeps it, and the patterns as `identity.json` keeps them."""

import json
from pathlib import Path

import msgspec
import pytest

from kubewire.errors import WireError
from yurthub.identity.defaults import Learnt
from yurthub.site.leases.lease import from_stored, to_stored

STORED = Path(__file__).with_name("site-lease-1.json").read_text().strip()


def test_format_1_is_read_whole_and_written_the_same():
    lease, expected = from_stored(STORED, 7), json.loads(STORED)
    assert lease == {"metadata": expected["metadata"] | {"resourceVersion": "7"}, "spec": expected["spec"]}
    assert to_stored(lease) == STORED


def test_another_format_is_refused():
    with pytest.raises(WireError):
        from_stored(STORED.replace("k8s.io/v1", "k8s.io/v2"), 7)


@pytest.mark.parametrize(
    ("sample", "patterns", "former"),
    [("identity-1.json", None, ()), ("identity-1-site-leases.json", ("shop/*", "kube-system/vip"), (("shop/*",),))],
)
def test_the_patterns_of_an_identity(sample, patterns, former):
    learnt = msgspec.json.decode(Path(__file__).with_name(sample).read_bytes(), type=Learnt)
    assert (learnt.site_leases, learnt.former_site_leases) == (patterns, former)
