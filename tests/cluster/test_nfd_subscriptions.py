"""`sync-rules`, `match` and `clusters` on real apiservers, and what the chart renders."""

import json

import pytest
import yaml

from kubewire.reflector.metadata import collection_path
from lab import charts
from lab.cluster import start_cluster
from lab.fleet import Member, nfd_agent, relabel, subscription
from lab.processes import eventually
from nfd_agent.api.resources import RULES, SUBSCRIPTIONS
from nfd_agent.cli.arguments import build_parser
from tests.support import fleet
from tests.support.fleet import problem_with, status_when, writes
from tests.support.manual import shown
from tests.support.rules import rule, rule_object

FULL = {"syncRules": {"enabled": True, "replicas": 2}, "discover": {"enableTaints": True}}
(COUNTING,) = [yaml.safe_load(each) for each in shown("nfd-agent", "yaml") if each.startswith("aggregate:")]
WORKER = {"sources": {"pci": {"deviceClassWhitelist": ["0200"]}}}
OPTIONAL = COUNTING | {"discover": {"workerConfig": WORKER, "publishFeatures": True}}
BY_KUBECONFIG = {"parent": {"kubeconfigSecret": "parent", "clusterId": 1234, "namespace": "site"}}


@pytest.fixture(scope="module")
async def child(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("child")) as running:
        await fleet.prepare(running)
        await running.create_namespace("clusternet-system")
        await charts.install(running, "default", FULL)
        yield running


@pytest.fixture
async def member(cluster, child):
    await fleet.prepare(cluster)
    made = await fleet.make_member(cluster)
    yield made
    await cluster.admin.write("DELETE", collection_path(SUBSCRIPTIONS, made.name))
    for each in (cluster, child):
        await each.admin.write("DELETE", RULES.path)


@pytest.fixture
async def agents(member, tmp_path):
    async with fleet.checked_agents(tmp_path) as running:
        yield running


async def clusters(child, member, parent_url="", child_url=""):
    in_child = await charts.account_kubeconfig(child, "default", "sync-rules", child_url)
    return member.flags(in_child, await charts.account_kubeconfig(member.parent, member.name, "sync-rules", parent_url))


def marked(name, mark):
    return rule_object(name, rule(labels={"mark": mark}))


async def marks(child):
    listed = (await child.admin.read(RULES.path))["items"]
    return {each["metadata"]["name"]: each["spec"]["rules"][0]["labels"]["mark"] for each in listed}


async def wait_for(child, wanted):
    async def reached():
        return await marks(child) == wanted

    await eventually(reached, f"the child's rules to be {wanted}")


async def test_subscribed_rules_are_created_updated_and_removed_and_no_others(child, member, agents):
    parent, subscriptions = member.parent, collection_path(SUBSCRIPTIONS, member.name)
    for name in ("a", "b", "clash", "unsubscribed"):
        await parent.admin.write("POST", RULES.path, marked(name, "parent"))
    own = {"clash": "child", "local": "child"}
    for name in own:
        await child.admin.write("POST", RULES.path, marked(name, "child"))
    await parent.admin.write("POST", subscriptions, subscription("all", {}, "a", "clash", "absent"))
    await parent.admin.write("POST", subscriptions, subscription("gold", {"tier": "gold"}, "a", "b"))
    flags, parent_writes = await clusters(child, member), writes(parent, "nodefeaturerules")
    dry = json.loads((await nfd_agent("sync-rules", *flags, "--dry-run", "-o", "json")).checked())
    assert {name: each["state"] for name, each in dry["rules"].items()} == {
        "a": "create",
        "absent": "missing",
        "clash": "foreign",
    }
    assert await marks(child) == own

    agent = await agents.start("sync-rules", *flags)
    await wait_for(child, own | {"a": "parent"})
    await relabel(parent, member.path, {"tier": "gold"})
    await wait_for(child, own | {"a": "parent", "b": "parent"})
    await parent.admin.write("PATCH", f"{RULES.path}/b", {"spec": marked("b", "changed")["spec"]})
    await child.admin.write("PATCH", f"{RULES.path}/a", {"spec": marked("a", "drifted")["spec"]})
    await wait_for(child, own | {"a": "parent", "b": "changed"})

    before = writes(child, "nodefeaturerules")
    await parent.admin.write("DELETE", f"{subscriptions}/all")
    await status_when(agent, lambda status: list(status["rules"]) == ["a", "b"], "the Subscription to go")
    assert writes(child, "nodefeaturerules") == before
    await parent.admin.write("DELETE", f"{RULES.path}/b")
    await wait_for(child, own | {"a": "parent"})
    await relabel(parent, member.path, {"tier": None})
    await wait_for(child, own)
    assert writes(parent, "nodefeaturerules") == parent_writes


async def test_a_failed_read_of_the_parent_removes_nothing(child, member, agents):
    parent, subscriptions = member.parent, collection_path(SUBSCRIPTIONS, member.name)
    await parent.admin.write("POST", RULES.path, marked("a", "parent"))
    await parent.admin.write("POST", subscriptions, subscription("all", {}, "a"))
    (await nfd_agent("sync-rules", *await clusters(child, member), "--once")).checked()
    await parent.admin.write("DELETE", subscriptions)

    binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/nfd-read-feeds"
    await parent.admin.write("DELETE", binding)
    await fleet.wait_for_account(parent, member.name, "sync-rules", "list", SUBSCRIPTIONS.group, "subscriptions", False)
    async with fleet.link_to(parent) as link:
        await link.cut()
        agent = await agents.start("sync-rules", *await clusters(child, member, link.url))
        await problem_with(agent, "cannot read the parent's Subscriptions")
        await link.restore()
        await problem_with(agent, "is forbidden")
        assert await marks(child) == {"a": "parent"}
        await charts.install_in_parent(parent, member.name)
        await wait_for(child, {})


async def test_a_removal_waits_for_a_parent_that_has_gone_silent(child, member, agents):
    parent, subscriptions = member.parent, collection_path(SUBSCRIPTIONS, member.name)
    for name in "ab":
        await parent.admin.write("POST", RULES.path, marked(name, "parent"))
    await parent.admin.write("POST", subscriptions, subscription("all", {}, "a"))
    async with fleet.link_to(parent) as to_parent, fleet.link_to(child) as to_child:
        agent = await agents.start("sync-rules", *await clusters(child, member, to_parent.url, to_child.url))
        await wait_for(child, {"a": "parent"})
        delivered = await fleet.version_of(child, f"{RULES.path}/a")
        await to_child.cut()
        await problem_with(agent, "cannot read the child's")
        await parent.admin.write("DELETE", subscriptions)

        async def seen():
            return await agent.api.metric("nfd_agent_view_objects", view="parent-subscriptions") == 0

        await eventually(seen, "the Subscription to go")
        to_parent.stall()
        await parent.admin.write("POST", subscriptions, subscription("all", {}, "a", "b"))
        await to_child.restore()
        await status_when(agent, lambda status: "a" in status["rules"], "the removal to fall due")
        await to_parent.restore()
        await wait_for(child, {"a": "parent", "b": "parent"})
    assert await fleet.version_of(child, f"{RULES.path}/a") == delivered


async def test_match_and_clusters_and_the_parents_least_privilege(member, tmp_path):
    parent, gpu = member.parent, {"node.clusternet.io/gpu": "t4"}
    tainted = Member(parent, await parent.create_namespace(f"{member.name}-tainted"))
    await tainted.create()
    for each in (member, tainted):
        await relabel(parent, each.path, gpu | {"test": member.name})
    await parent.admin.write("PATCH", tainted.path, {"spec": {"taints": [{"key": "repair", "effect": "NoSchedule"}]}})
    status = {
        "status": {"capacity": {"cpu": "8", "memory": "16Gi"}, "nodeStatistics": {"readyNodes": 2, "lostNodes": 1}}
    }
    for path in (member.path, f"{member.path}/status"):  # whichever the definition takes
        await parent.admin.call("PATCH", path, status)
    (tmp_path / "app.yaml").write_text(yaml.safe_dump(subscription("app", gpu | {"test": member.name})))

    admin = ("--parent-kubeconfig", parent.admin_kubeconfig)
    found = json.loads((await nfd_agent("match", *admin, "-f", tmp_path / "app.yaml", "-o", "json")).checked())
    assert found["selected"] == [f"{member.name}/{member.name}"]
    assert {each["name"]: each["reasons"] for each in found["clusters"]}[tainted.name] == [
        "the taint repair:NoSchedule is not tolerated"
    ]
    table = (await nfd_agent("clusters", *admin, "-l", f"test={member.name}")).checked()
    assert sorted(line.split()[1:] for line in table.splitlines()[1:]) == [
        [member.name, "2/3", "8", "16.0Gi", "-", "node.clusternet.io/gpu=t4"],
        [tainted.name, "-", "-", "-", "-", "node.clusternet.io/gpu=t4"],
    ]

    async def may_patch(component, path):
        headers = {"Authorization": f"Bearer {await charts.account_token(parent, member.name, component)}"}
        return (await parent.client(None).call("PATCH", path, {}, headers)).status != 403

    assert await may_patch("aggregate", member.path)
    assert not await may_patch("aggregate", tainted.path)
    assert not await may_patch("sync-rules", member.path)
    assert not await may_patch("sync-rules", f"{RULES.path}/any")


@pytest.mark.parametrize("values", [FULL, FULL | BY_KUBECONFIG | OPTIONAL], ids=["by-secret", "by-kubeconfig"])
async def test_helm_the_apiserver_and_the_agent_accept_the_chart(child, values):
    (await charts.helm("lint", "--strict", charts.CHART, "--values", "-", stdin=json.dumps(values))).checked()
    rendered = await charts.render("default", values)
    (
        await child.kubectl(
            "apply", "--server-side", "--validate=strict", "--dry-run=server", "-f", "-", stdin=rendered
        )
    ).checked()
    pods = [
        each["spec"]["template"]["spec"]
        for each in yaml.safe_load_all(rendered)
        if each and "template" in each.get("spec", ())
    ]
    command_lines = [[word.replace("$(NODE_NAME)", "a") for word in pod["containers"][0]["args"]] for pod in pods]
    assert sorted(build_parser().parse(each).command for each in command_lines) == [
        "aggregate",
        "discover",
        "sync-rules",
    ]


@pytest.mark.long
async def test_the_chart_grants_only_what_is_asked_for_and_passes_on_the_workers_configuration(tmp_path):
    async def rendered(values):
        return list(filter(None, yaml.safe_load_all(await charts.render("default", values))))

    def rights(objects):
        rules = [each for found in objects for each in found.get("rules", ())]
        return {f"{verb} {name}" for each in rules for name in each["resources"] for verb in each["verbs"]}

    least, default, full = [await rendered(each) for each in ({"discover": {"clusterFeatures": False}}, {}, OPTIONAL)]
    assert rights(default) - rights(least) == {"list nodefeatures", "watch nodefeatures"}
    assert rights(full) - rights(default) == {"list pods", "watch pods", "create nodefeatures", "patch nodefeatures"}
    (config,) = [each["data"]["nfd-worker.conf"] for each in full if each["kind"] == "ConfigMap"]
    assert yaml.safe_load(config) == WORKER
    with pytest.raises(RuntimeError, match="put each class in quotes"):
        await rendered({"discover": {"workerConfig": {"sources": {"pci": {"deviceClassWhitelist": [128]}}}}})
