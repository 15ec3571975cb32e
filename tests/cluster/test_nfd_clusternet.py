"""nfd-agent with Clusternet's own hub, controller-manager, scheduler and agent."""

import asyncio
import json
import os
import random
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import yaml

from kubewire.api.resources import NODES
from kubewire.reflector.metadata import collection_path
from lab import charts
from lab.cluster import start_cluster
from lab.clusternet import NAMESPACE, Clusternet, apply, start_parent
from lab.fleet import add_node, custom_object, nfd_agent, node_kubeconfig, subscription
from lab.machines import load_modules, make_machine
from lab.processes import eventually
from nfd_agent.api.resources import MANAGED_CLUSTERS, RULES, SUBSCRIPTIONS
from tests.support import fleet
from tests.support.manual import shown
from tests.support.rules import op, rule, rule_object, term

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not {"YURTHUB_TEST_CLUSTERNET", "YURTHUB_TEST_NFD_DEFINITIONS"} <= os.environ.keys(),
        reason="it needs Clusternet in YURTHUB_TEST_CLUSTERNET, and NFD's CRDs in YURTHUB_TEST_NFD_DEFINITIONS",
    ),
]
LABEL, GPU = "node.clusternet.io/my-HA-feature", "example.com/gpu"
DEPLOYMENTS, IN_DEFAULT = "/apis/apps/v1/namespaces/default/deployments", collection_path(SUBSCRIPTIONS, "default")
REMOVAL_DELAY = 5


@pytest.fixture
def programs():
    return Path(os.environ["YURTHUB_TEST_CLUSTERNET"])


async def define_nfds_kinds(cluster):
    await apply(cluster, *Path(os.environ["YURTHUB_TEST_NFD_DEFINITIONS"]).glob("*nfd*"))
    (await cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")).checked()


async def deliver(clusternet, name, labels, **spec):
    pod = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "app", "image": "app"}]}}
    feed = {"apiVersion": "apps/v1", "kind": "Deployment"}
    body = {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": pod}
    await clusternet.add_feed("deployments", feed | {"metadata": {"name": name, "namespace": "default"}, "spec": body})
    application = subscription(name, labels)
    application["spec"] |= {"feeds": [feed | {"name": name, "namespace": "default"}], **spec}
    await clusternet.parent.admin.write("POST", IN_DEFAULT, application)


async def deployments(child):
    return sorted(each["metadata"]["name"] for each in (await child.admin.read(DEPLOYMENTS))["items"])


async def becomes(read, wanted, what):
    async def reached():
        return await read() == wanted

    await eventually(reached, f"{what} to be {wanted}", timeout=120)


@pytest.mark.timeout(900)
async def test_an_application_lands_only_where_the_rule_matches_and_leaves_with_the_feature(programs, tmp_path):
    async with AsyncExitStack() as stack:
        parent = await stack.enter_async_context(start_parent(tmp_path / "parent"))
        agents = await stack.enter_async_context(fleet.checked_agents(tmp_path))
        await define_nfds_kinds(parent)
        clusternet = Clusternet(programs, parent)
        await clusternet.start()
        children, members, aggregates = {}, {}, {}
        for name, architecture in (("factory", "X86"), ("shop", "ARM64")):
            child = children[name] = await stack.enter_async_context(start_cluster(tmp_path / name))
            await define_nfds_kinds(child)
            await add_node(child, "n", {})
            members[name] = await clusternet.join(name, child, "--labels-aggregate-prefix=unused.invalid/")
            await charts.install(child, await child.create_namespace("nfd"), {"aggregate": {"countFree": [GPU]}})
            root = make_machine(tmp_path / f"{name}-n", architecture, ["dummy"])
            as_node = ("--kubeconfig", node_kubeconfig(child, "n"), "--node-name=n")
            await agents.start("discover", *as_node, "--host-root", root, "--interval=200ms")
            account = await charts.account_kubeconfig(child, "nfd", "aggregate")
            flags = (f"--parent-secret={NAMESPACE}/parent-cluster", f"--removal-delay={REMOVAL_DELAY}s")
            aggregates[name] = await agents.start("aggregate", "--kubeconfig", account, *flags, "--count-free", GPU)
        factory, shop = children.values()

        async def lifted(name, key=LABEL):
            return (await members[name].labels()).get(key)

        the_rule, to_all = yaml.safe_load_all(shown("nfd-agent", "yaml")[0])
        await clusternet.add_feed(RULES.name, the_rule)
        await parent.admin.write("POST", IN_DEFAULT, to_all)
        await deliver(clusternet, "ha", {LABEL: "true"})
        await deliver(clusternet, "everywhere", {})
        await becomes(lambda: deployments(factory), ["everywhere", "ha"], "the factory's Deployments")
        await becomes(lambda: deployments(shop), ["everywhere"], "the shop's Deployments")
        await fleet.status_when(agents.started[2], lambda status: status["rules"], "the shop's node to run the rule")
        assert (await factory.admin.read(f"{NODES.path}/n"))["metadata"]["labels"] == {LABEL: "true"}
        assert (await lifted("factory"), await lifted("shop")) == ("true", None)
        assert await clusternet.bound("ha") == ["factory/factory"]
        listed = (await nfd_agent("clusters", "--parent-kubeconfig", parent.admin_kubeconfig, "-o", "json")).checked()
        assert [(each["readyNodes"], each["stale"]) for each in json.loads(listed)["clusters"]] == [(1, False)] * 2

        # Where its own pod takes the last GPU, only an application with the manual's second subscriber stays.
        await shop.admin.write("PATCH", f"{NODES.path}/n/status", {"status": {"allocatable": {GPU: "1"}}})
        await becomes(lambda: lifted("shop", f"free-1.{GPU}"), "true", "the shop's free GPU")
        (advised,) = [each for each in shown("nfd-agent", "yaml") if "used-by." in each]
        either = yaml.safe_load(advised.replace("nvidia.com/gpu", GPU).replace("--camera", "--default"))["subscribers"]
        divided = {"schedulingStrategy": "Dividing", "dividingScheduling": {"type": "Static"}}
        weighted = [each | {"weight": 1} for each in either]
        applications = {
            "divided": divided | {"subscribers": weighted[:1]},
            "divided-stays": divided | {"subscribers": weighted},
            "replicated": {"subscribers": either[:1]},
            "replicated-stays": {"subscribers": either},
        }
        for name, spec in applications.items():
            await deliver(clusternet, name, {}, **spec)
        staying = ["divided-stays", "everywhere", "replicated-stays"]
        await becomes(lambda: deployments(shop), sorted([*applications, "everywhere"]), "the shop's Deployments")
        uid = (await shop.admin.read(f"{DEPLOYMENTS}/replicated-stays"))["metadata"]["uid"]
        await fleet.add_pod(shop, "holder", "n", {GPU: "1"})
        await becomes(lambda: deployments(shop), ["divided", *staying], "the shop's Deployments")
        for name in ("divided", "divided-stays"):
            await clusternet.patch_feed("deployments", "default", name, {"spec": {"replicas": 2}})
        await becomes(lambda: deployments(shop), staying, "the shop's Deployments, after scaling")

        async def replicas():
            return (await shop.admin.read(f"{DEPLOYMENTS}/divided-stays"))["spec"]["replicas"]

        await becomes(replicas, 2, "the replicas")
        assert (await shop.admin.read(f"{DEPLOYMENTS}/replicated-stays"))["metadata"]["uid"] == uid

        load_modules(tmp_path / "factory-n", [])
        held = lambda status: status["decisions"].get(LABEL, {}).get("state") == "held"  # noqa: E731
        await fleet.status_when(aggregates["factory"], held, "the removal delay")
        await becomes(lambda: clusternet.bound("ha"), [], "the scheduler's choice")
        await becomes(lambda: deployments(factory), ["everywhere"], "the factory's Deployments")
        assert (await lifted("factory"), await clusternet.bound("divided-stays")) == (None, ["shop/shop"])
        for each in aggregates.values():
            assert "another writer" not in each.process.log()


KEYS, VALUES = ["gpu", "example.com/zone", "has.example.com/gpu--T4"], ["a", "b", "true", ""]
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]


def some(chance, keys, least=0):
    return chance.sample(keys, chance.randint(least, 2))


def random_subscriber(chance):
    expressions = [
        {"key": key, "operator": operator} | ({"values": some(chance, VALUES, 1)} if "In" in operator else {})
        for key in some(chance, KEYS)
        for operator in [chance.choice(["In", "NotIn", "Exists", "DoesNotExist"])]
    ]
    labels = {key: chance.choice(VALUES) for key in some(chance, KEYS)[:1]}
    parts = {"matchLabels": labels, "matchExpressions": expressions}
    return {"clusterAffinity": {name: part for name, part in parts.items() if chance.random() < 0.8}}


def random_toleration(chance):
    parts = {"key": ["repair", "new", ""], "operator": ["Exists", "Equal"], "value": VALUES, "effect": EFFECTS}
    return {name: chance.choice(choices) for name, choices in parts.items() if chance.random() < 0.6}


@pytest.mark.timeout(900)
async def test_match_agrees_with_the_scheduler(programs, tmp_path):
    chance = random.Random(22)
    async with start_cluster(tmp_path / "parent") as parent:
        clusternet = Clusternet(programs, parent)
        await clusternet.define_kinds()
        for number in range(30):
            name = await parent.create_namespace(f"site-{number}")
            taints = [
                {"key": key, "value": chance.choice(VALUES), "effect": chance.choice(EFFECTS)}
                for key in some(chance, ["repair", "new"])
            ]
            spec = {"clusterId": f"{number:08}-0000-0000-0000-{0:012}", "syncMode": "Pull", "taints": taints}
            labels = {key: chance.choice(VALUES) for key in KEYS if chance.random() < 0.7}
            path = collection_path(MANAGED_CLUSTERS, name)
            await parent.admin.write(
                "POST", path, custom_object(MANAGED_CLUSTERS, name, spec, labels=labels, finalizers=["example.com/a"])
            )
            if number % 6 == 0:
                await parent.admin.write("DELETE", f"{path}/{name}")
        await clusternet.start_scheduler()

        names = [f"case-{number}" for number in range(200)]
        for name in names:
            case = subscription(name, {}, "any")
            case["spec"]["subscribers"] = [random_subscriber(chance) for _ in range(chance.choice([1, 1, 2, 3]))]
            case["spec"]["clusterTolerations"] = [random_toleration(chance) for _ in range(chance.randrange(4))]
            (tmp_path / f"{name}.json").write_text(json.dumps(case))
            await parent.admin.write("POST", IN_DEFAULT, case)

        async def both_choices(name):
            async def has_chosen():
                return await clusternet.bound(name) is not None

            flags = ("--parent-kubeconfig", parent.admin_kubeconfig, "-f", tmp_path / f"{name}.json", "-o", "json")
            ours = json.loads((await asyncio.to_thread(fleet.run_in_process, "match", *flags)).checked())["selected"]
            await eventually(has_chosen, f"the scheduler to choose for {name}")
            return sorted(ours), await clusternet.bound(name)

        choices = [await both_choices(name) for name in names]
    assert [number for number, (ours, theirs) in enumerate(choices) if ours != theirs] == []
    different = {tuple(theirs) for _, theirs in choices}
    print(f"{len(choices)} cases agree, with {len(different)} different choices")
    assert () in different
    assert len(different) > 50


async def test_what_clusternets_own_definition_of_a_rule_refuses(programs, tmp_path):
    version = {"feature": "kernel.version"}
    refused = {
        "annotations": rule(annotations={"a": "b"}),
        "extendedResources": rule(extendedResources={"a": "1"}),
        "taints": rule(taints=[{"key": "example.com/a", "effect": "NoSchedule"}]),
        "matchName": rule(version | {"matchExpressions": {}, "matchName": op("Exists")}),
        "type": rule(term("kernel.version", full=op("Gt", "6.1", type="version"))),
        "matchExpressions": rule(version),
        **{name: rule(term("kernel.version", major=op(name, "6"))) for name in ("Ge", "Le", "GeLe")},
    }
    accepted = rule(term("kernel.version", major=op("Gt", "5")), labels={"a": "b"}, vars={"c": "d"}, labelsTemplate="")
    async with start_cluster(tmp_path) as cluster:
        await apply(cluster, programs / "deploy" / "hub" / "nodefeaturerule-crd.yaml")
        (await cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")).checked()

        async def applied(each):
            return await cluster.kubectl("apply", "-f", "-", stdin=json.dumps(rule_object("a", each)))

        for name, each in refused.items():
            outcome = await applied(each)
            assert (outcome.code, name in outcome.err) == (1, True)
        (await applied(accepted)).checked()
        # A client that does not ask for strict validation has the new fields dropped instead.
        stored = await cluster.admin.write("POST", RULES.path, rule_object("b", refused["matchName"]))
        assert "matchName" not in json.dumps(stored["spec"])
    section = (Path(__file__).parents[2] / "docs" / "nfd-agent.md").read_text()
    assert [name for name in refused if f"`{name}`" not in section] == []
