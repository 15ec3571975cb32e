"""What `match` and `clusters` say of a cluster."""

import pytest
import yaml

from kubewire.runtime.clock import rfc3339
from nfd_agent.api import ownership
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.node_groups import ANNOTATION, write_groups
from nfd_agent.cli.cluster_reports import hardware, hardware_table, match, read_subscription

NOW = 1_800_000_000
NODES = {"a.io/gpu": 0b0011, "has.a.io/gpu--T4": 0b0011, "has.a.io/gpu--A100": 0b0100, "a.io/sriov": 0b1100}
NODES |= {"a.io/ssd": 0b1001, "a.io/fpga": 0b1010, "a.io/linux": 0b1111}
LABELS = dict.fromkeys(NODES, "true") | {"a.io/gpu": "T4", "region": "north"}


def cluster(labels=LABELS, groups=None, **metadata):
    record = ownership.write_record({"labels": labels})
    annotations = {ANNOTATION: groups or write_groups(NODES), ownership.ANNOTATION: record}
    about = {"namespace": "shop", "name": "shop", "resourceVersion": "1", "labels": labels, "annotations": annotations}
    return ManagedCluster.of({"metadata": about | metadata})


def heard(seconds_ago, **more):
    return {"lastObservedTime": rfc3339(NOW - seconds_ago), "nodeStatistics": {"readyNodes": 5}, **more}


def needing(*keys, **values):
    expressions = [{"key": key, "operator": "Exists"} for key in keys]
    expressions += [{"key": f"a.io/{name}", "operator": "In", "values": each} for name, each in values.items()]
    return {"clusterAffinity": {"matchExpressions": expressions}}


@pytest.fixture
def matched(tmp_path):
    def run(*subscribers, on=None, status=None, text="", **spec):
        written = text or yaml.safe_dump({"kind": "Subscription", "spec": {"subscribers": subscribers, **spec}})
        (tmp_path / "app.yaml").write_text(written)
        return match(*read_subscription(tmp_path / "app.yaml", None), [(on or cluster(), status or {})], NOW)

    return run


def test_a_cluster_that_is_being_deleted_is_not_selected_and_is_shown_so(matched):
    deleting = cluster(deletionTimestamp=rfc3339(NOW))
    assert matched(needing(), on=deleting)["clusters"][0]["reasons"] == ["it is being deleted"]
    assert hardware_table(hardware([(deleting, {})], (), NOW))[1][1] == "shop (being deleted)"


@pytest.mark.parametrize(
    ("subscribers", "apart"),
    [
        ([needing("a.io/sriov", "a.io/linux", "region", gpu=["T4"])], "a.io/sriov and a.io/gpu"),
        ([needing("has.a.io/gpu--T4", "has.a.io/gpu--A100")], "has.a.io/gpu--T4 and has.a.io/gpu--A100"),
        ([needing("a.io/ssd", "a.io/fpga", gpu=["T4"])], "a.io/ssd and a.io/fpga and a.io/gpu"),  # any two are together
        ([needing("a.io/ssd", "a.io/fpga")], None),
        ([needing("a.io/sriov", gpu=["T4", "A100"])], None),
        ([needing("a.io/sriov", "a.io/gpu")], None),
        ([needing("a.io/sriov", gpu=["T4"]), needing("a.io/ssd")], None),
    ],
)
def test_match_warns_if_no_single_node_has_what_is_needed(matched, subscribers, apart):
    found = matched(*subscribers)
    assert found["selected"] == ["shop/shop"]
    warnings = [each.partition(";")[0] for each in found["warnings"]]
    assert warnings == ([f"shop/shop: no single node has {apart}"] if apart else [])


def test_match_warns_of_what_it_cannot_know_and_of_what_will_not_work(matched):
    def warning(*subscribers, **more):
        (only,) = matched(*subscribers, **more)["warnings"]
        return only

    assert "is not known whether" in warning(needing("a.io/ssd", "a.io/fpga"), on=cluster(groups='{"version":2}'))
    assert "last heard 24h ago" in warning(needing(), status=heard(86400))
    assert "the nearest steps are 8 and 12" in warning(needing("at-least-10.a.io/ssd"))
    assert "the scheduler 'other'" in warning(needing(), schedulerName="other")
    assert "minClusters" in warning(needing(), schedulingBySubGroup=True)
    unquoted = (
        "kind: Subscription\nspec: {subscribers: [{weight: 1, clusterAffinity: {matchLabels: {a.io/ssd: true}}}]}"
    )
    assert warning(text=unquoted).endswith('write "true"')


@pytest.mark.parametrize("strategy", ["Replication", "Dividing"])
@pytest.mark.parametrize(
    ("second", "is_safe"),
    [
        (["region"], False),
        (["used-by.a.io/gpu--shop"], True),
        (["used-by.a.io/gpu--shop.camera"], True),
        (["used-by.a.io/gpu--office"], False),
        (["used-by.a.io/fpga--shop"], False),
        (["used-by.a.io/gpu--shop", "fits-1.a.io/gpu"], False),
    ],
)
def test_match_names_the_label_that_keeps_an_application_where_it_took_the_last_card(
    matched, strategy, second, is_safe
):
    feeds = [{"kind": "Deployment", "namespace": "shop"}]
    warnings = matched(needing("fits-1.a.io/gpu"), needing(*second), schedulingStrategy=strategy, feeds=feeds)[
        "warnings"
    ]
    remedy = "add a subscriber that selects on used-by.a.io/gpu--shop instead"
    assert [each.rpartition("; ")[2] for each in warnings] == ([] if is_safe else [remedy])


@pytest.mark.parametrize(
    ("status", "ready", "age"),
    [
        (heard(100), "5/5", "100s ago"),
        (heard(-100), "5/5", "0s ago"),
        (heard(86400), "unknown", "24h ago"),
        (heard(100, heartbeatFrequencySeconds=30), "unknown", "100s ago"),
        (heard(3600, heartbeatFrequencySeconds=3600), "5/5", "60m ago"),
        (heard(100, conditions=[{"type": "Ready", "status": "Unknown"}]), "unknown", "100s ago"),
    ],
)
def test_a_cluster_that_is_not_heard_has_an_age_and_no_ready_nodes_are_claimed(status, ready, age):
    result = hardware([(cluster(), status)], (), NOW)
    row = dict(zip(*hardware_table(result)[:2], strict=True))
    assert (row["READY"], row["HEARD"]) == (ready, age)
    assert result["clusters"][0]["readyNodes"] == (None if ready == "unknown" else 5)


def test_the_table_shows_only_the_highest_step_of_a_count():
    labels = dict.fromkeys(["at-least-12.a.io/ssd", "at-least-2.a.io/ssd", "free-1.a.io/ssd"], "true")
    table = hardware_table(hardware([(cluster(labels), {})], (), NOW))
    assert [row[-1] for row in table[1:]] == ["at-least-12.a.io/ssd=true", "free-1.a.io/ssd=true"]
