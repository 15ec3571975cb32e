"""`nfd-agent preview`, on the features that nodes publish with the chart's rights."""

import json

import pytest
import yaml

from kubewire.api.resources import NODES
from kubewire.reflector.metadata import collection_path
from lab import charts
from lab.cluster import start_cluster
from lab.fleet import NFD_AGENT, Member, add_node, custom_object, nfd_agent, node_kubeconfig, subscription
from lab.machines import load_modules, make_machine, write_tree
from lab.processes import eventually, run
from nfd_agent.api.resources import NODE_FEATURES, RULES, SUBSCRIPTIONS
from nfd_agent.features.machine import read_machine
from nfd_agent.features.node_feature import NODE_LABEL, PUBLISHED_LABEL, as_node_feature
from tests.support import fleet
from tests.support.manual import ROOT, commands, shown
from tests.support.rules import op, rule, rule_object, term

pytestmark = pytest.mark.long
OLD, NEW = "node.clusternet.io/old", "node.clusternet.io/new"
PUBLISHED = collection_path(NODE_FEATURES, "default")
LIFTING = "--labels-aggregate-prefix=node.clusternet.io/=any"


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    """It is its own parent."""
    async with start_cluster(tmp_path_factory.mktemp("site")) as running:
        await fleet.prepare(running)
        await charts.install(
            running, "default", {"aggregate": {"enabled": False}, "discover": {"publishFeatures": True}}
        )
        yield running


def with_module(name, label):
    return rule(term("kernel.loadedmodule", **{name: op("Exists")}), labels={label: "true"})


async def test_a_preview_writes_nothing_and_foretells_what_then_happens(site, tmp_path):
    member = Member(site, await site.create_namespace("shop"))
    await member.create()
    await site.admin.write("POST", RULES.path, rule_object("ha", with_module("dummy", OLD)))
    for name, labels in (("needs-old", {OLD: "true"}), ("needs-new", {NEW: "true"}), ("anywhere", {})):
        await site.admin.write("POST", collection_path(SUBSCRIPTIONS, "default"), subscription(name, labels, "a"))
    proposed = rule_object("ha", with_module("vfio", NEW))
    file = write_tree(tmp_path, {"ha.yaml": yaml.safe_dump(proposed)}) / "ha.yaml"
    flags = [*member.flags(site.admin_kubeconfig, site.admin_kubeconfig), LIFTING]

    async def published_modules(name):
        reply = await site.admin.get(f"{PUBLISHED}/{name}")
        features = reply.json["spec"].get("features") if reply.status == 200 else None
        return features and [*features["flags"]["kernel.loadedmodule"]["elements"], "."]

    async with fleet.checked_agents(tmp_path) as agents:
        for name, modules in (("a", ["dummy"]), ("b", ["other"])):
            await add_node(site, name, {})
            as_node = ("--kubeconfig", node_kubeconfig(site, name), "--node-name", name, "--interval=100ms")
            root = make_machine(tmp_path / name, modules=modules)
            await agents.start("discover", *as_node, "--host-root", root, "--publish-features=default")
        await add_node(site, "silent", {})
        await agents.start("aggregate", *flags, "--removal-delay=0s")
        await member.wait_for({OLD: "true", f"has.{OLD}": "true"})
        await eventually(lambda: published_modules("b"), "the first features")
        for modules in (["other", "more"], ["vfio"]):  # a change, and then one after the object was lost
            load_modules(tmp_path / "b", modules)

            async def has_followed(modules=modules):
                return await published_modules("b") == [*sorted(modules), "."]

            await eventually(has_followed, "the features to follow the machine")
            if "more" in modules:
                await site.admin.write("DELETE", f"{PUBLISHED}/b")
        assert "managedFields" not in (await site.admin.read(f"{PUBLISHED}/b"))["metadata"]

        version = await fleet.version_of(site, member.path)
        outcome = await nfd_agent("preview", "-f", file, *flags)
        assert [" ".join(line.split()) for line in outcome.checked().splitlines()[1:]] == [
            f"node a loses {OLD}",
            f"node b gains {NEW}=true",
            "node silent not known",
            f"cluster shop/shop gains has.{NEW}=true",
            f"cluster shop/shop loses has.{OLD}",
            f"cluster shop/shop gains {NEW}=true",
            f"cluster shop/shop loses {OLD}",
            f"subscription default/needs-new arrives: until now it has no label {NEW}",
            f"subscription default/needs-old leaves: it has no label {OLD}",
        ]
        assert outcome.err.count("\n") == outcome.err.count("the features of silent are not known") == 1
        other_flags = await nfd_agent("preview", "-f", file, *flags[:-1], "--strict")
        assert (other_flags.code, "give the flags that `aggregate` has" in other_flags.err) == (1, True)
        assert await fleet.version_of(site, member.path) == version

        await site.admin.write("PATCH", f"{RULES.path}/ha", {"spec": proposed["spec"]})
        await member.wait_for({NEW: "true", f"has.{NEW}": "true"})
        nodes = (await site.admin.read(NODES.path))["items"]
        assert [each["metadata"].get("labels") for each in nodes] == [None, {NEW: "true"}, None]
        again = await nfd_agent("preview", "-f", file, "--kubeconfig", site.admin_kubeconfig, "-o", "json")
        assert json.loads(again.checked())["unchangedNodes"] == ["a", "b"]


async def test_a_node_may_publish_only_its_own_features(site):
    as_node = site.client(site.node_identity("own"))

    async def may_create(name, labels, namespace="default"):
        path = f"{collection_path(NODE_FEATURES, namespace)}?dryRun=All"
        return (await as_node.call("POST", path, custom_object(NODE_FEATURES, name, {}, labels=labels))).status == 201

    async def is_confined():
        return await may_create("own", {PUBLISHED_LABEL: "true"}) and not await may_create(
            "other", {PUBLISHED_LABEL: "true"}
        )

    await eventually(is_confined, "the chart's rights and policy")
    assert not await may_create("own", {PUBLISHED_LABEL: "true", NODE_LABEL: "other"})
    assert not await may_create("own", {PUBLISHED_LABEL: "true"}, "kube-system")


async def test_the_manuals_preview_on_the_features_that_nfd_publishes(site, tmp_path):
    label, member = {"node.clusternet.io/my-HA-feature": "true"}, Member(site, await site.create_namespace("factory"))
    await member.create()
    for path in (NODES.path, RULES.path, collection_path(SUBSCRIPTIONS, "default")):
        await site.admin.write("DELETE", path)
    await site.admin.write("POST", RULES.path, rule_object("ha", rule(labels=label)))
    await site.admin.write("POST", collection_path(SUBSCRIPTIONS, "default"), subscription("ha", label, "a"))
    for name, architecture in (("press-1", "X86"), ("press-2", "ARM64")):
        await add_node(site, name, label)
        listed = {"nfd.node.kubernetes.io/feature-labels": ",".join(label)}
        await site.admin.write("PATCH", f"{NODES.path}/{name}", {"metadata": {"annotations": listed}})
        found = as_node_feature(read_machine(make_machine(tmp_path / name, architecture, ["dummy"]), name), name)
        found["metadata"]["annotations"] = {"nfd.node.kubernetes.io/worker.version": "v0.19.0"}
        await site.admin.write("POST", PUBLISHED, found)
    (await nfd_agent("aggregate", *member.flags(site.admin_kubeconfig, site.admin_kubeconfig), "--once")).checked()
    kubeconfigs = dict.fromkeys(["factory.kubeconfig", "parent.kubeconfig"], site.admin_kubeconfig.read_text())
    write_tree(tmp_path, kubeconfigs | {"ha.yaml": shown("nfd-agent", "yaml")[0]})
    (typed,) = commands("nfd-agent", "Preview a rule")
    outcome = await run("sh", "-c", f"{NFD_AGENT.parent}/{typed}", cwd=tmp_path)
    assert outcome.err == ""
    assert f"--namespace factory\n{outcome.out}```" in (ROOT / "docs" / "nfd-agent.md").read_text()
