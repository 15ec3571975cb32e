from dataclasses import replace

import pytest

from kubewire.api.request_info import parse_request
from kubewire.api.resources import Resource
from kubewire.mirror import Mirror
from tests.support.mirrors import filled, query
from yurthub.mirrors.routing import MirrorState, Routing, is_pool_scope_read, route, serves_offline, wants_mirror

LIVE = MirrorState(filled(10), proven=True, watching=True)
TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"


def restored():
    mirror = filled(10)
    mirror.end_epoch()
    return mirror


@pytest.mark.parametrize(
    ("text", "changes", "way"),
    [
        ("", {}, Routing.PROOF),
        ("watch=1", {}, Routing.PROOF),
        ("watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan", {}, Routing.PROOF),
        ("", {"watching": False}, Routing.LAGGING),
        ("resourceVersion=0", {"watching": False}, Routing.MIRROR),
        ("resourceVersion=0", {"mirror": restored()}, Routing.CLOUD),
        ("resourceVersion=9", {}, Routing.MIRROR),
        ("resourceVersion=9&limit=5", {}, Routing.CLOUD),
        ("resourceVersion=11", {}, Routing.LAGGING),
        ("resourceVersion=11&watch=1", {"watching": False}, Routing.MIRROR),
        ("resourceVersion=0", {"proven": False, "starting": True}, Routing.FILLING),
        ("resourceVersion=0", {"proven": False}, Routing.CLOUD),
    ],
)
def test_the_way_of_a_read(text, changes, way):
    assert route(query(text), replace(LIVE, **changes)) is way


@pytest.mark.parametrize(
    "asked", [query(accept=f"{TABLE},application/json"), query("fieldSelector=spec.x=1"), query("newParameter=1")]
)
def test_no_mirror_is_started_for_what_it_could_not_answer(asked):
    assert wants_mirror(query(), consistent_from_cloud=False)
    assert not wants_mirror(asked, consistent_from_cloud=False)


def test_what_kubelet_runs_or_mounts_never_comes_from_a_mirror():
    request, scope = parse_request("GET", "/api/v1/pods"), [Resource.parse("/v1/pods")]
    assert [is_pool_scope_read(request, scope, from_node=node) for node in (True, False)] == [False, True]


def test_offline_a_mirror_stands_in_only_where_it_misleads_nobody():
    def serves(asked, strict=False, mirror=LIVE.mirror):
        return serves_offline(asked, mirror, consistent_from_cloud=strict)

    assert serves(query(accept=f"{TABLE},application/json"))
    assert not serves(query(accept=TABLE))
    assert not serves(query(), mirror=Mirror())
    assert not serves(query(), strict=True)
    assert not serves(query(), mirror=restored())
    assert not serves(query("resourceVersion=11"))
