from lab.fleet import subscription
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.ownership import ANNOTATION
from nfd_agent.sync_rules.decisions import Subscription, decide

OURS = {
    "metadata": {"name": "r", "annotations": {ANNOTATION: '{"version":1,"rule":{"name":"r"}}'}},
    "spec": {"rules": []},
}


def action(found, held, taint=None):
    cluster = ManagedCluster("n", "c", taints=({"key": "k", "effect": taint},) if taint else ())
    decisions = decide(cluster, {"s": Subscription.of(found)}, {"r": {"rules": []}}, {"r": held} if held else {})
    return decisions["r"].action if decisions else None


def test_a_subscription_that_cannot_be_read_neither_delivers_nor_removes():
    wrong = subscription("s", {"a": "b c"}, "r")
    for each in (wrong, wrong | {"spec": {"feeds": "text"}}):
        assert (action(each, OURS), action(each, None)) == ("kept", None)


def test_a_no_schedule_taint_bars_new_rules_and_no_execute_removes_them():
    found = subscription("s", {}, "r")
    assert [action(found, OURS, each) for each in (None, "NoSchedule", "NoExecute")] == ["synced", "kept", "remove"]
    assert action(found, None, "NoSchedule") is None


def test_only_feeds_that_are_rules_count_and_only_while_the_subscription_lasts():
    other, going = subscription("s", {}, "r"), subscription("s", {}, "r")
    other["spec"]["feeds"][0]["apiVersion"] = "example.com/v1"
    going["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    assert action(other, OURS) == action(going, OURS) == "remove"


def test_a_copy_of_our_rule_under_another_name_is_not_ours():
    copy = OURS | {"metadata": OURS["metadata"] | {"name": "copy"}}
    assert decide(ManagedCluster("n", "c"), {}, {}, {"copy": copy}) == {}


def test_a_cluster_that_is_being_deleted_gets_no_new_rule_and_keeps_its_own():
    cluster, found = ManagedCluster("n", "c", deleting=True), {"s": Subscription.of(subscription("s", {}, "r"))}
    assert decide(cluster, found, {"r": {}}, {}) == {}
    assert decide(cluster, found, {"r": {}}, {"r": OURS})["r"].action == "kept"
