"""What the chart and the manager make of `pools.siteLeases`."""

import json

import pytest

from lab.charts import helm
from lab.manager import CHART, NAMESPACE, install_chart, register
from poolapi.contract import POOL_LABEL
from poolapi.etcd_roster import ANNOTATION, Roster
from poolapi.site_leases import check_pattern
from tests.support.managed import DEPLOYMENTS, OWN, managed_cluster, when_there

GOOD = ["a/b", "kube-system/*", "a-1/b.c-d", f"{'a' * 63}/{'b' * 253}"]
BAD = ["", "a", "a/", "/b", "*/b", "a/b*", "A/b", "a.b/c", "a/b/c", " a/b", "a/b\n", "a/b.", f"{'a' * 64}/b"]


async def rendered(patterns, **coordinator):
    values = json.dumps({"pools": {"siteLeases": patterns}, "coordinator": coordinator})
    return await helm("template", CHART, "--namespace", NAMESPACE, "--values", "-", stdin=values)


async def test_the_chart_refuses_just_the_entries_that_hubs_would():
    for each in GOOD:
        check_pattern(each)
    (await rendered(GOOD, replicas=0)).checked()
    for each, cause in [
        *((each, "is not NAMESPACE/NAME") for each in BAD),
        ("kube-node-lease/*", "every node for dead"),
    ]:
        with pytest.raises(ValueError, match=cause):
            check_pattern(each)
        assert cause in (await rendered([each], replicas=0)).err
    assert r"\"siteLeases\":[]" in (await rendered(None, etcd=None)).checked()
    assert "set coordinator.etcd.image" in (await rendered(["a/b"])).err


@pytest.mark.long
async def test_a_lone_node_gets_a_coordinator_with_the_control_planes_etcd_and_its_pod_a_roster(tmp_path):
    async with managed_cluster(tmp_path) as cluster:
        write = cluster.admin.write
        labels = {"node-role.kubernetes.io/control-plane": ""}
        await write("POST", "/api/v1/nodes", {"metadata": {"name": "cloud", "labels": labels}})
        await when_there(cluster, "/api/v1/namespaces/kube-system/serviceaccounts/default")
        theirs = {"metadata": {"name": "etcd-cloud"}, "spec": {"containers": [{"name": "etcd", "image": "their/etcd"}]}}
        await write("POST", "/api/v1/namespaces/kube-system/pods", theirs)
        await register(cluster, "kiosk", "kiosk")
        await install_chart(cluster, {"pools": {"siteLeases": ["shop/*"]}})

        made = await when_there(cluster, f"{DEPLOYMENTS}/pool-kiosk", lambda found: found["spec"]["replicas"] == 1)
        template = made["spec"]["template"]
        assert [each["image"] for each in template["spec"]["containers"]] == ["their/etcd"]
        template["metadata"]["name"], template["spec"]["nodeName"] = "one", "kiosk"
        uid = (await write("POST", f"{OWN}/pods", template))["metadata"]["uid"]
        await write("PATCH", f"{OWN}/pods/one/status", {"status": {"hostIP": "127.0.0.9"}})
        pod = await when_there(
            cluster, f"{OWN}/pods/one", lambda found: ANNOTATION in str(found["metadata"].get("annotations"))
        )
        roster = Roster.parse(pod["metadata"]["annotations"][ANNOTATION])
        assert (roster.own, [(each.pod, each.host) for each in roster.entries]) == (uid, [(uid, "127.0.0.9")])

        # Its node goes to another site, and another takes its place.
        await register(cluster, "new", "kiosk")
        await write("PATCH", "/api/v1/nodes/kiosk", {"metadata": {"labels": {POOL_LABEL: "elsewhere"}}})
        await when_there(cluster, f"{OWN}/pods/one", lambda found: "deletionTimestamp" in found["metadata"])

        await install_chart(cluster)
        made = await when_there(cluster, f"{DEPLOYMENTS}/pool-kiosk", lambda found: found["spec"]["replicas"] == 0)
        assert [each["name"] for each in made["spec"]["template"]["spec"]["containers"]] == ["coordinator"]
