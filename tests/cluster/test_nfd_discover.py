"""`nfd-agent discover` as a node of a real apiserver, with no rights but a node's and the chart's."""

import itertools
import json

import pytest
import yaml

from kubewire.api.resources import NODES
from kubewire.reflector.metadata import collection_path
from lab import charts
from lab.fleet import add_node, custom_object, nfd_agent, node_kubeconfig, relabel
from lab.machines import load_modules, make_machine, write_tree
from lab.processes import eventually
from nfd_agent.api.ownership import ANNOTATION
from nfd_agent.api.resources import NODE_FEATURES, RULES
from nfd_agent.features.local import FOLDER
from nfd_agent.features.node_feature import NODE_LABEL
from tests.support import fleet
from tests.support.fleet import problem_with, writes
from tests.support.rules import op, rule, rule_object, term

NAMESPACE = "nfd-discover"
DUMMY = term("kernel.loadedmodule", dummy=op("Exists"))
TAINT = {"key": "example.com/special", "value": "true", "effect": "NoSchedule"}
EVERYTHING = rule(
    DUMMY,
    labels={"example.com/dummy": "true", "short": "@kernel.version.major"},
    annotations={"example.com/note": "any text"},
    extendedResources={"example.com/lanes": "4000"},
    taints=[TAINT],
)
LABELS = {"example.com/dummy": "true", "feature.node.kubernetes.io/short": "6"}
FEATURES, NFD = collection_path(NODE_FEATURES, NAMESPACE), "feature.node.kubernetes.io/"
_numbers = itertools.count(1)


class Node:
    def __init__(self, cluster, root):
        self.cluster, self.name = cluster, f"nfd-{next(_numbers)}"
        self.path, self.root = f"{NODES.path}/{self.name}", make_machine(root, modules=["dummy"])
        self.flags = [
            "--kubeconfig",
            node_kubeconfig(cluster, self.name),
            "--node-name",
            self.name,
            "--host-root",
            root,
        ]

    async def state(self):
        found = await self.cluster.admin.read(self.path)
        annotations = {
            key: value for key, value in found["metadata"].get("annotations", {}).items() if key != ANNOTATION
        }
        taints = [each for each in found["spec"]["taints"] if each["key"] != "node.kubernetes.io/not-ready"]
        return found["metadata"].get("labels", {}), annotations, found["status"].get("capacity", {}), taints

    async def wait_for(self, labels, annotations=None, capacity=None, taints=None):
        wanted = (labels, annotations or {}, capacity or {}, taints or [])

        async def reached():
            return await self.state() == wanted

        await eventually(reached, f"the node to have {wanted}")


@pytest.fixture(scope="module")
async def charted(cluster):
    await fleet.prepare(cluster)
    await cluster.create_namespace(NAMESPACE)
    await charts.install(cluster, NAMESPACE, {"aggregate": {"enabled": False}, "discover": {"enableTaints": True}})
    await fleet.wait_for_account(cluster, NAMESPACE, "taints", "patch", "", "nodes")
    return cluster


@pytest.fixture
async def node(charted, tmp_path):
    made = Node(charted, tmp_path / "machine")
    await add_node(charted, made.name, {})
    yield made
    await charted.admin.call("DELETE", made.path)
    for path in (RULES.path, FEATURES):
        await charted.admin.write("DELETE", path)


@pytest.fixture
async def agents(node, tmp_path):
    async with fleet.checked_agents(tmp_path) as running:
        yield running


async def test_watched_rules_and_the_hardware_decide_and_nothing_else_is_touched(cluster, node, agents):
    theirs = {"example.com/theirs": "kept", "example.com/same": "true"}
    await relabel(cluster, node.path, theirs)
    overlap = rule(DUMMY, labels={"example.com/theirs": "ours", "example.com/same": "true", "kubernetes.io/os": "x"})
    broken = rule(term("kernel.config", X86=op("InRegexp", "(")), name="broken")
    agent = await agents.start("discover", *node.flags, "--interval=50ms")
    await cluster.admin.write("POST", RULES.path, rule_object("all", broken, EVERYTHING, overlap))
    full = (theirs | LABELS, {"example.com/note": "any text"}, {"example.com/lanes": "4k"})
    await node.wait_for(*full)
    problems = "\n".join((await problem_with(agent, "example.com/theirs is not set"))["problems"])
    assert "rule 'broken' is skipped: matchFeatures[0]: 'X86': '(' is not an RE2" in problems
    assert "the label 'kubernetes.io/os' is left out" in problems

    before = writes(cluster, "nodes")
    await fleet.more_steps(agent, 3)
    assert writes(cluster, "nodes") == before
    assert {user for user, path in before if node.name in path.split("/")} == {f"system:node:{node.name}"}

    # As kubelet does when it registers again, and as an admin might by mistake.
    await cluster.admin.write("PATCH", f"{node.path}/status", {"status": {"capacity": {"example.com/lanes": "0"}}})
    await relabel(cluster, node.path, {"example.com/dummy": None})
    await node.wait_for(*full)
    load_modules(node.root, [])
    await node.wait_for(theirs)
    assert "annotations" not in (await cluster.admin.read(node.path))["metadata"]


async def test_taints_need_a_service_account_and_hold_back_nothing_else(cluster, node, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rule_object("all", EVERYTHING)))
    command = ["discover", *node.flags, "--rules", tmp_path / "rules.yaml", "--once", "--enable-taints"]
    rest = (LABELS, {"example.com/note": "any text"}, {"example.com/lanes": "4k"})
    as_node = await nfd_agent(*command)
    assert (as_node.code, "not allowed to modify taints" in as_node.err) == (1, True)
    assert await node.state() == (*rest, [])

    uid = (await cluster.admin.read(node.path))["metadata"]["uid"]
    bound = {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": uid}
    token = await charts.account_token(cluster, NAMESPACE, "taints", boundObjectRef=bound)
    account = cluster.kubeconfig(tmp_path / "taints.kubeconfig", cluster.url, {"token": token})

    async def allowed(path, patch):
        reply = await cluster.client(None).call(
            "PATCH", f"{path}?dryRun=All", patch, {"Authorization": f"Bearer {token}"}
        )
        return reply.status == 200

    async def policy_in_force():
        return not await allowed(node.path, {"metadata": {"labels": {"a": "b"}}})

    await eventually(policy_in_force, "the chart's policy")
    (await nfd_agent(*command, "--taint-kubeconfig", account)).checked()
    assert await node.state() == (*rest, [TAINT])

    other = f"{node.name}-other"
    await add_node(cluster, other, {})
    taints = [*(await cluster.admin.read(node.path))["spec"]["taints"], TAINT | {"key": "example.com/more"}]
    assert await allowed(node.path, {"spec": {"taints": taints}})
    assert not await allowed(f"{NODES.path}/{other}", {"spec": {"taints": taints}})
    await cluster.admin.write("DELETE", f"{NODES.path}/{other}")
    for patch in (
        {"spec": {"unschedulable": True}},
        {"spec": {"taints": []}},
        {"metadata": {"annotations": {"a": "b"}}},
    ):
        assert not await allowed(node.path, patch)

    pruned = (await nfd_agent("discover", *node.flags, "--prune", "--taint-kubeconfig", account)).checked()
    removed = [line.split()[0] for line in pruned.splitlines() if line.endswith("(removed)")]
    assert removed == ["label", "label", "annotation", "resource", "taint"]
    assert await node.state() == ({}, {}, {}, [])


async def test_what_cannot_be_read_removes_nothing(cluster, node, agents, tmp_path):
    x86 = rule(term("kernel.config", X86=op("Exists")), labels={"example.com/x86": "true"})
    file = {"rules/a.yaml": yaml.safe_dump(rule_object("file", x86))}
    write_tree(tmp_path, file)
    await cluster.admin.write("POST", RULES.path, rule_object("cluster", rule(labels={"example.com/cluster": "true"})))
    labels = {"example.com/x86": "true", "example.com/cluster": "true"}
    agent = await agents.start(
        "discover", *node.flags, "--rules", tmp_path / "rules", "--cluster-rules", "--interval=50ms"
    )
    await node.wait_for(labels)

    async def still_all_there(mark):
        write_tree(node.root, {f"{FOLDER}/{mark}": f"example.com/{mark}"})
        labels[f"example.com/{mark}"] = "true"
        await node.wait_for(labels)

    write_tree(tmp_path, {"rules/a.yaml": "spec: [half written"})
    await problem_with(agent, "its earlier rules stay in use")
    await still_all_there("one")
    write_tree(node.root, {"proc/config.gz": "damaged"})
    await problem_with(agent, "cannot read kernel.config")
    await still_all_there("two")
    await agent.process.stop()

    # A restart that may not read the cluster's rules, though it may write its Node.
    write_tree(tmp_path, file)
    binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/nfd-discover"
    subjects = (await cluster.admin.read(binding))["subjects"]
    reading = ("system:node:any", ["system:nodes"], {"verb": "list", "group": RULES.group, "resource": RULES.name})
    await cluster.admin.write("PATCH", binding, {"subjects": None})
    await cluster.wait_for_access(*reading, allowed=False)
    restarted = await agents.start("discover", *node.flags, "--interval=50ms")
    await problem_with(restarted, "cannot read the NodeFeatureRules")
    await fleet.more_steps(restarted, 2)
    assert (await node.state())[0] == labels
    await cluster.admin.write("PATCH", binding, {"subjects": subjects})
    del labels["example.com/x86"]
    await node.wait_for(labels)


async def test_a_dry_run_shows_the_changes_and_a_missing_node_is_named(cluster, node):
    await cluster.admin.write("POST", RULES.path, rule_object("all", EVERYTHING))
    dry = json.loads((await nfd_agent("discover", *node.flags, "--dry-run", "-o", "json")).checked())
    assert (dry["changes"]["labels"], dry["taints"], await node.state()) == (LABELS, [TAINT], ({}, {}, {}, []))
    await cluster.admin.write("DELETE", node.path)
    gone = await nfd_agent("discover", *node.flags, "--once")
    assert (gone.code, gone.err) == (1, f"nfd-agent: the cluster has no Node {node.name}; check --node-name\n")


async def add_features(node, name, spec, **annotations):
    body = custom_object(NODE_FEATURES, name, spec, labels={NODE_LABEL: node.name}, annotations=annotations)
    await node.cluster.admin.write("POST", FEATURES, body)


async def test_vendors_objects_add_features_and_labels(cluster, node, agents):
    card = {"features": {"attributes": {"vendor.card": {"elements": {"memory": "16"}}}}}
    large = rule(DUMMY, term("vendor.card", memory=op("Gt", "8")), labels={"example.com/large": "true"})
    await cluster.admin.write("POST", RULES.path, rule_object("all", large))
    await add_features(node, "b", card | {"labels": {"model": "b"}})
    await add_features(node, "a", {"labels": {f"{NFD}model": "a"}})
    await add_features(Node(cluster, node.root), "another-nodes", {"labels": {"theirs": "true"}})
    await agents.start("discover", *node.flags)
    await node.wait_for({"example.com/large": "true", f"{NFD}model": "b"})
    await cluster.admin.write("DELETE", f"{FEATURES}/b")
    await node.wait_for({f"{NFD}model": "a"})


@pytest.mark.long
async def test_what_nfd_has_set_is_left_while_it_runs_and_follows_the_machine_once_it_is_gone(cluster, node, agents):
    stale = {f"{NFD}gpu": "true", f"{NFD}kernel": "5", f"{NFD}kernel-version.major": "5"}
    listed = {"nfd.node.kubernetes.io/feature-labels": "gpu,kernel,kernel-version.major"}
    as_nfd_would = ("PATCH", node.path, {"metadata": {"labels": stale, "annotations": listed}})
    await cluster.admin.write(*as_nfd_would)
    gpu = rule(term("kernel.loadedmodule", nvidia=op("Exists")), labels={"gpu": "true"})
    await cluster.admin.write(
        "POST", RULES.path, rule_object("all", gpu, rule(labels={"kernel": "@kernel.version.major"}))
    )
    pods = f"/api/v1/namespaces/{NAMESPACE}/pods"
    await cluster.admin.write("POST", f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts", {"metadata": {"name": "nfd"}})
    spec = {"nodeName": node.name, "serviceAccountName": "nfd"}
    spec["containers"] = [{"name": "worker", "image": "nfd", "command": ["nfd-worker"]}]
    await cluster.admin.write("POST", pods, {"metadata": {"name": "worker"}, "spec": spec})
    old_kernel = {"features": {"attributes": {"kernel.version": {"elements": {"major": "5"}}}}}
    await add_features(node, node.name, old_kernel, **{"nfd.node.kubernetes.io/worker.version": "v0.19.0"})

    agent = await agents.start("discover", *node.flags, "--interval=50ms")
    await problem_with(agent, f"NFD still runs here, as the pod {NAMESPACE}/worker shows")
    await fleet.more_steps(agent, 15)
    assert (
        len(
            [
                each
                for each in cluster.audited()
                if each.resource == "pods" and each.verb == "list" and node.name in each.user
            ]
        )
        == 1
    )
    await cluster.admin.write("DELETE", f"{pods}/worker?gracePeriodSeconds=0")
    status = await problem_with(agent, f"as the NodeFeature {NAMESPACE}/{node.name} shows")
    assert (status["labels"], await node.state()) == ({f"{NFD}kernel": "6"}, (stale, listed, {}, []))

    await cluster.admin.write("DELETE", FEATURES)
    await node.wait_for({f"{NFD}kernel": "6", f"{NFD}kernel-version.major": "6"})
    await cluster.admin.write(*as_nfd_would)
    await problem_with(agent, "NFD still runs, since it has set them again")
    await fleet.more_steps(agent, 2)
    assert await node.state() == (stale, listed, {}, [])
    await agent.process.stop()

    dry = json.loads((await nfd_agent("discover", *node.flags, "--dry-run", "-o", "json")).checked())
    assert (dry["changes"]["labels"][f"{NFD}gpu"], (await node.state())[0]) == (None, stale)
    for flag in ("--once", "--prune"):
        (await nfd_agent("discover", *node.flags, flag)).checked()
    assert not (await cluster.admin.read(node.path))["metadata"].keys() & {"labels", "annotations"}
