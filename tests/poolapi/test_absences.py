import json

import pytest

from kubewire.errors import WireError
from poolapi.absences import KEY, Finding, Questions, Report, hub_object, may_be_probed, reports_in
from poolapi.fleet import as_time

ASKED = {"node": "c", "absentSince": "2027-01-01T10:00:00Z", "addresses": ["192.0.2.1"], "port": 10250}


@pytest.mark.parametrize("config_map", [None, {}, {"data": None}, {"data": {"servers": ""}}])
def test_a_config_map_without_the_key_asks_nothing(config_map):
    assert Questions.of(config_map).nodes == ()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "truncated"),
        ("[" * 100_000, "Expected `object`"),
        ({"format": 2}, "has format 2; upgrade the hub"),
        ({"quorum": 0}, "quorum"),
        ({"nodes": [ASKED] * 257}, "length <= 256"),
        ({"nodes": [ASKED | {"port": 0}]}, "port"),
        ({"nodes": [ASKED | {"addresses": []}]}, "addresses"),
        ({"nodes": [ASKED | {"addresses": ["till.example"]}]}, "cannot be a node's address"),
        ({"nodes": [ASKED | {"absentSince": "2027-01-01T10:00:00"}]}, "timezone"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_questions_that_cannot_be_read_say_why(content, said):
    with pytest.raises(WireError, match=said):
        Questions.of({"data": {KEY: content if isinstance(content, str) else json.dumps(content)}})


def test_only_an_address_that_a_node_can_have_is_probed():
    refused = ["", "0.0.0.0", "::", "169.254.0.9", "fe80::1", "::ffff:169.254.0.9", "224.0.0.1", "fd00::1%eth0", "till"]
    assert list(filter(may_be_probed, [*refused, "192.168.1.10", "fd00::1"])) == ["192.168.1.10", "fd00::1"]


def test_a_report_that_cannot_be_read_hides_no_other():
    report = Report("c", as_time(0), Finding.HEARD, as_time(1))
    hub = hub_object("a", "uid", [report])
    (good,) = hub["status"]["absentNodes"]
    hub["status"]["absentNodes"] = [good | {"node": "d", "finding": "Newer"}, {}, "text", good | {"later": 1}]
    assert (reports_in(hub), reports_in({})) == ({"c": report}, {})
