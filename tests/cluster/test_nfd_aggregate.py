"""`nfd-agent aggregate` between two real apiservers, with no rights but the chart's."""

import asyncio
import base64
import json
import signal

import pytest

from coordinator.manager.node_conditions import CONDITION
from kubewire.api.resources import NODES
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.tasks import TaskOwner
from lab import charts
from lab.cluster import start_cluster
from lab.fleet import add_node, nfd_agent, readiness, relabel, subscription
from lab.processes import eventually
from nfd_agent.api.ownership import ANNOTATION
from nfd_agent.api.resources import CLUSTER_ID_LABEL, MANAGED_CLUSTERS
from nfd_agent.clusters.credentials import connect
from nfd_agent.clusters.parent import Parent
from poolapi.contract import AUTONOMY_DURATION, POOL_LABEL
from tests.support import fleet
from tests.support.fleet import problem_with, status_when, values_since, version_of, writes

GPU, FPGA, MARK = "node.clusternet.io/gpu", "any.example.com/fpga", "node.clusternet.io/mark"
SECRETS = "/api/v1/namespaces/clusternet-system/secrets"
CONTROL_PLANE = {"node-role.kubernetes.io/control-plane": ""}


@pytest.fixture(scope="module")
async def child(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("child")) as running:
        await running.create_namespace("clusternet-system")
        await charts.install(running, "default", {"aggregate": {"replicas": 2}})
        yield running


@pytest.fixture(scope="module")
async def registered(cluster):
    await fleet.prepare(cluster)
    return await fleet.make_member(cluster)


@pytest.fixture
async def member(registered, child):
    """Each test begins with a bare ManagedCluster and no nodes."""
    await registered.parent.admin.write("DELETE", collection_path(MANAGED_CLUSTERS, registered.name))
    await registered.create()
    for path in (NODES.path, SECRETS):
        await child.admin.write("DELETE", path)
    return registered


@pytest.fixture
async def agents(member, tmp_path):
    async with fleet.checked_agents(tmp_path) as running:
        yield running


async def clusters(child, member, child_url="", parent_url=""):
    in_child = await charts.account_kubeconfig(child, "default", "aggregate", child_url)
    return member.flags(in_child, await charts.account_kubeconfig(member.parent, member.name, "aggregate", parent_url))


async def label(child, node, labels):
    await relabel(child, f"{NODES.path}/{node}", labels)


def state_of(key, state):
    return lambda status: status["decisions"].get(key, {}).get("state") == state


async def test_it_lifts_by_threshold_says_why_and_writes_only_on_change(child, member, agents):
    await relabel(member.parent, member.path, {"node.clusternet.io/admins": "own"})
    await add_node(child, "control", CONTROL_PLANE | {"node.clusternet.io/etcd": "true"})
    for number in range(5):
        await add_node(
            child, f"n{number}", {"zone": "a", "node.clusternet.io/admins": "own"} | ({GPU: "t4"} if number < 3 else {})
        )
    flags = [*await clusters(child, member), "--labels-aggregate-prefix=node.clusternet.io/,any.example.com/=any"]
    before = len(writes(member.parent, "managedclusters"))
    agent = await agents.start("aggregate", *flags, "--removal-delay=0s")
    status = await status_when(agent, state_of(GPU, "below-threshold"), "the reason")
    assert status["decisions"][GPU]["reason"] == "3 of 5 nodes have it; it needs 4"

    await label(child, "n3", {GPU: "t4"})
    await member.wait_for({GPU: "t4", "node.clusternet.io/admins": "own"})
    await label(child, "n0", {FPGA: "u250"})
    await member.wait_for({GPU: "t4", FPGA: "u250", f"has.{FPGA}--u250": "true", "node.clusternet.io/admins": "own"})
    assert len(writes(member.parent, "managedclusters")) - before == 2
    await child.admin.write("DELETE", NODES.path)
    await member.wait_for({"node.clusternet.io/admins": "own"})
    assert "annotations" not in (await member.parent.admin.read(member.path))["metadata"]


async def test_at_rest_there_are_no_writes_and_only_metadata_crosses_the_link(child, member, agents):
    await add_node(child, "n", {GPU: "t4"})
    async with fleet.link_to(child) as link:
        agent = await agents.start("aggregate", *await clusters(child, member, link.url))
        await member.wait_for({GPU: "t4"})
        before, carried = len(writes(member.parent, "managedclusters")), link.bytes
        images = [{"names": [f"image-{number}-" + "x" * 1000]} for number in range(50)]
        await child.admin.write("PATCH", f"{NODES.path}/n/status", {"status": {"images": images}})
        await member.parent.admin.write("PATCH", member.path, {"metadata": {"annotations": {"heartbeat": "1"}}})
        await add_node(child, "m", {GPU: "t4"})
        await status_when(agent, lambda status: status["nodes"] == 2, "the second node")
        assert link.bytes - carried < 20_000
        assert await agent.process.stop() == 0
        assert (await nfd_agent("aggregate", *await clusters(child, member), "--once")).code == 0
    assert len(writes(member.parent, "managedclusters")) == before


async def test_a_rolling_restart_moves_no_workload(child, member, agents):
    for name in "ab":
        await add_node(child, name, {GPU: "t4"})
    version = await version_of(member.parent, member.path)
    agent = await agents.start("aggregate", *await clusters(child, member), "--removal-delay=1h")
    await member.wait_for({GPU: "t4"})
    for name in "ab":
        await child.admin.write("DELETE", f"{NODES.path}/{name}")
        await add_node(child, name, {})
        await status_when(agent, state_of(GPU, "held"), "the removal to be held")
        await label(child, name, {GPU: "t4"})
        await status_when(agent, state_of(GPU, "lifted"), "the label to be back")
    assert await values_since(member, version, GPU) == ["t4"]


async def test_a_restart_with_the_child_down_or_slow_removes_nothing_and_outages_are_outlasted(child, member, agents):
    # Two pages, and the first alone would put the label below its threshold.
    nodes = [(f"n{number:03}", {GPU: "t4"} if number >= 101 else {}) for number in range(505)]
    for first in range(0, len(nodes), 101):
        await asyncio.gather(*(add_node(child, *each) for each in nodes[first : first + 101]))
    version = await version_of(member.parent, member.path)
    (await nfd_agent("aggregate", *await clusters(child, member), "--once")).checked()
    assert await member.labels() == {GPU: "t4"}

    async with fleet.link_to(child) as to_child, fleet.link_to(member.parent) as to_parent:
        flags = [*await clusters(child, member, to_child.url, to_parent.url), "--removal-delay=0s"]
        await to_child.cut()
        once = await nfd_agent("aggregate", *flags, "--once")
        assert (once.code, once.out, "cannot read the nodes" in once.err) == (1, "", True)
        agent = await agents.start("aggregate", *flags, "--labels-aggregate-prefix=node.clusternet.io/,any.=any")
        await problem_with(agent, "cannot read the nodes")
        assert (await agent.api.get("/v1/readyz")).status == 503

        await to_child.restore()
        to_child.stall()
        await eventually(lambda: to_child.connections > 0, "the agent to dial")
        async with fleet.looking_again(agent):
            await relabel(member.parent, member.path, {"wake": "up"})
        assert await member.labels() == {GPU: "t4", "wake": "up"}
        await to_child.restore()
        to_child.throttle(1_000_000)
        await status_when(agent, lambda status: status["nodes"] == 505 and not status["problems"], "the whole list")
        await to_child.restore()

        await to_parent.cut()
        await problem_with(agent, "cannot read the parent's")
        await label(child, "n000", {FPGA: "u250"})
        await to_parent.restore()
        await member.wait_for({GPU: "t4", FPGA: "u250", f"has.{FPGA}--u250": "true", "wake": "up"})
    assert await values_since(member, version, GPU) == ["t4"]


async def test_a_removal_that_falls_due_waits_for_a_child_that_has_gone_silent(child, member, agents):
    theirs = "node.clusternet.io/theirs"
    await add_node(child, "n", {GPU: "t4"})
    version = await version_of(member.parent, member.path)
    async with fleet.link_to(child) as to_child, fleet.link_to(member.parent) as to_parent:
        flags = await clusters(child, member, to_child.url, to_parent.url)
        agent = await agents.start("aggregate", *flags, "--removal-delay=0s")
        await member.wait_for({GPU: "t4"})
        await to_parent.cut()
        await problem_with(agent, "cannot read the parent's")
        await label(child, "n", {GPU: None, theirs: "1"})
        await status_when(agent, lambda status: GPU in status["changes"], "the removal to fall due")
        await relabel(member.parent, member.path, {theirs: "1"})
        to_child.stall()
        await label(child, "n", {GPU: "t4", MARK: "1"})
        await to_parent.restore()
        await status_when(agent, state_of(theirs, "foreign"), "a plan made with the parent back")
        await to_child.restore()
        await member.wait_for({GPU: "t4", MARK: "1", theirs: "1"})
    assert await values_since(member, version, GPU) == ["t4"]


async def test_labels_do_not_flap_against_clusternets_agent(child, member, agents):
    async def clusternet_round():
        """It removes all under its prefix that it would not lift itself, and by its threshold that is this label."""
        await relabel(member.parent, member.path, {GPU: None})

    for name in "ab":
        await add_node(child, name, {GPU: "t4"} if name == "a" else {})
    version = await version_of(member.parent, member.path)
    flags = [*await clusters(child, member), "--labels-aggregate-prefix=node.clusternet.io/=any,any.example.com/=any"]
    agent = await agents.start("aggregate", *flags)
    await member.wait_for({GPU: "t4", f"has.{GPU}--t4": "true"})
    for number in range(8):
        await clusternet_round()
        # A label that the other writer leaves alone is still kept up, which also shows that the round was seen.
        await label(child, "a", {f"{FPGA}{number}": "true"})
        await eventually(lambda number=number: has_label(member, f"{FPGA}{number}"), "the round to be seen")
        if number == 0:
            await eventually(lambda: has_label(member, GPU), "the one repair")
    assert await values_since(member, version, GPU) == ["t4", None, "t4", None]
    await problem_with(agent, "--labels-aggregate-prefix=unused.invalid/")
    assert agent.process.log().count("another writer keeps undoing") == 1
    assert await agent.api.metric("nfd_agent_items", state="contested") == 1


@pytest.mark.long
async def test_labels_follow_the_nodes_that_can_take_a_pod_and_match_knows_which_share_a_node(
    child, member, agents, tmp_path
):
    sriov, both = "any.example.com/sriov", "same-node.nfd-agent.yurthub/both"
    await add_node(child, "a", {FPGA: "u250", "nvidia.com/gpu.product": "T4"})
    await add_node(child, "b", {sriov: "true"})
    await add_node(child, "c", {FPGA: "u50", sriov: "true", POOL_LABEL: "shop"}, unschedulable=True)
    flags = [*await clusters(child, member), "--labels-aggregate-prefix=any.example.com/=any", "--removal-delay=0s"]
    agent = await agents.start("aggregate", *flags, f"--same-node=both:{FPGA},{sriov}=true", f"--count-nodes={sriov}")
    apart = {FPGA: "u250"} | dict.fromkeys([sriov, f"has.{FPGA}--u250", f"has.{sriov}", f"at-least-1.{sriov}"], "true")
    together = apart | dict.fromkeys([both, f"has.{FPGA}--u50", f"at-least-2.{sriov}"], "true")
    await member.wait_for(apart)
    status = await agent.status()
    assert status["decisions"][both]["reason"] == "0 of 3 nodes have it; it needs 1; not counted: 1 cordoned"
    assert (status["problems"], status["notes"][0].endswith("any.example.com/=any,nvidia.com/=any")) == ([], True)
    assert not [each for each in child.audited() if each.resource == "pods" and each.agent.startswith("nfd-agent")]

    (tmp_path / "app.json").write_text(json.dumps(subscription("app", {FPGA: "u250", sriov: "true"})))
    parent = ("--parent-kubeconfig", member.parent.admin_kubeconfig, "--namespace", member.name)
    matched = await nfd_agent("match", *parent, "-f", tmp_path / "app.json")
    assert (matched.code, f"no single node has {FPGA} and {sriov}" in matched.err) == (0, True)

    await child.admin.write("PATCH", f"{NODES.path}/c", {"spec": {"unschedulable": False}})
    await member.wait_for(together)
    await child.admin.write("PATCH", f"{NODES.path}/c/status", {"status": readiness("Unknown")})
    await label(child, "b", {"any.example.com/seen": "true"})
    seen = {"any.example.com/seen": "true", "has.any.example.com/seen": "true"}
    await member.wait_for(together | seen)
    verdict = {"type": CONDITION, "status": "True"}
    await child.admin.write("PATCH", f"{NODES.path}/c/status", {"status": readiness("Unknown", verdict)})
    await member.wait_for(apart | seen)
    # A node that is kept for a while stops counting by the clock alone.
    await child.admin.write("PATCH", f"{NODES.path}/b", {"metadata": {"annotations": {AUTONOMY_DURATION: "2s"}}})
    await child.admin.write("PATCH", f"{NODES.path}/b/status", {"status": readiness("Unknown")})
    await member.wait_for({FPGA: "u250", f"has.{FPGA}--u250": "true"})


@pytest.mark.long
async def test_free_resources_need_the_right_to_read_pods_and_without_it_hold_back_nothing_else(child, member, agents):
    card = "example.com/card"
    await add_node(child, "n", {GPU: "t4"})
    await child.admin.write("PATCH", f"{NODES.path}/n/status", {"status": {"allocatable": {card: "2"}}})
    agent = await agents.start("aggregate", *await clusters(child, member), "--count-free", card, "--removal-delay=0s")
    await problem_with(agent, "cannot read the pods")
    await member.wait_for({GPU: "t4"})
    await charts.install(child, "default", {"aggregate": {"replicas": 2, "countFree": [card]}})

    def free(amount):
        return {f"{kind}-{step + 1}.{card}": "true" for kind in ("free", "fits") for step in range(amount)}

    await member.wait_for({GPU: "t4"} | free(2))
    await fleet.add_pod(child, "holder", "n", {card: "1"})
    await member.wait_for({GPU: "t4", f"used-by.{card}--default": "true"} | free(1))
    await child.admin.write("DELETE", "/api/v1/namespaces/default/pods/holder?gracePeriodSeconds=0")
    await member.wait_for({GPU: "t4"} | free(2))


async def has_label(member, key):
    return key in await member.labels()


async def test_without_workers_the_schedulable_control_plane_counts(child, member, agents):
    barred = [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]
    await add_node(child, "open", CONTROL_PLANE | {GPU: "t4", "unrelated": "label"})
    await add_node(child, "barred", CONTROL_PLANE, taints=barred)
    await add_node(child, "cordoned", CONTROL_PLANE, unschedulable=True)
    await agents.start("aggregate", *await clusters(child, member), "--removal-delay=100ms")
    await member.wait_for({GPU: "t4"})
    await child.admin.write("PATCH", f"{NODES.path}/barred", {"spec": {"taints": None}})
    await member.wait_for({})
    await add_node(child, "worker", {MARK: "1"})
    await member.wait_for({MARK: "1"})


@pytest.mark.long
@pytest.mark.parametrize("role", [{}, CONTROL_PLANE], ids=["worker", "control-plane"])
async def test_a_node_that_has_just_come_back_gives_no_label_until_it_has_stayed(child, member, agents, role):
    await add_node(child, "n", role | {FPGA: "true"}, unschedulable=True)
    flags = [*await clusters(child, member), "--labels-aggregate-prefix=any.example.com/=any", "--removal-delay=5s"]
    agent = await agents.start("aggregate", *flags)
    await status_when(agent, lambda status: status["cluster"], "the first plan")
    await child.admin.write("PATCH", f"{NODES.path}/n", {"spec": {"unschedulable": False}})
    status = await status_when(agent, lambda status: "1 back for less than" in str(status), "the node's return")
    assert status["labels"] == {}
    await member.wait_for({FPGA: "true", f"has.{FPGA}": "true"})


async def clusternet_secret(member):
    data = {
        "apiserver-advertise-url": member.parent.url,
        "ca.crt": member.parent.ca_file.read_text(),
        "namespace": member.name,
        "token": await charts.account_token(member.parent, member.name, "aggregate"),
    }
    return {
        "metadata": {"name": "parent-cluster", "labels": {CLUSTER_ID_LABEL: member.name}},
        "data": {key: base64.b64encode(value.encode()).decode() for key, value in data.items()},
    }


async def test_clusternets_secret_is_enough_and_a_dry_run_writes_nothing(child, member, agents):
    await add_node(child, "n", {GPU: "t4"})
    kubeconfig = await charts.account_kubeconfig(child, "default", "aggregate")
    flags = ["--kubeconfig", kubeconfig, "--parent-secret", "clusternet-system/parent-cluster"]
    missing = await nfd_agent("aggregate", *flags, "--dry-run")
    assert (missing.code, "the Secret clusternet-system/parent-cluster" in missing.err) == (1, True)

    secret = await clusternet_secret(member)
    await child.admin.write("POST", SECRETS, secret | {"stringData": {"token": "revoked"}})
    agent = await agents.start("aggregate", *flags, "--labels-aggregate-prefix=node.clusternet.io/mark")
    await problem_with(agent, "Unauthorized")
    await child.admin.write("PUT", f"{SECRETS}/parent-cluster", secret)
    dry = json.loads((await nfd_agent("aggregate", *flags, "--dry-run", "-o", "json")).checked())
    assert (dry["changes"], await member.labels()) == ({GPU: "t4"}, {})
    await label(child, "n", {MARK: "1"})
    await member.wait_for({MARK: "1"})

    await relabel(member.parent, member.path, {CLUSTER_ID_LABEL: "another"})
    await problem_with(agent, f"in {member.name}, only 'another'")
    await relabel(member.parent, member.path, {CLUSTER_ID_LABEL: member.name})
    await member.parent.admin.write("PATCH", member.path, {"metadata": {"annotations": {ANNOTATION: '{"version":2}'}}})
    await problem_with(agent, "from a later release")
    await member.parent.admin.write("DELETE", member.path)
    await problem_with(agent, "no ManagedCluster with the id")


async def test_a_cluster_that_registers_again_is_followed_to_its_new_namespace(child, member, monkeypatch):
    monkeypatch.setattr("kubewire.client.apiclient._RELOAD_SECONDS", 0)
    monkeypatch.setattr("kubewire.reflector.informer._MOVE_CHECK_SECONDS", 0.05)
    await child.admin.write("POST", SECRETS, await clusternet_secret(member))
    client, tasks = connect(child.admin_kubeconfig), TaskOwner()
    parent = Parent.from_secret(client, "clusternet-system", "parent-cluster")
    tasks.spawn(parent.clusters.run())
    try:
        await eventually(lambda: parent.clusters.live, "the first list")
        moved = await fleet.make_member(member.parent)
        await child.admin.write("PUT", f"{SECRETS}/parent-cluster", await clusternet_secret(moved))
        await eventually(lambda: list(parent.clusters.items) == [f"{moved.name}/{moved.name}"], "the move")
        assert parent.own_cluster().name == moved.name
    finally:
        for each in (tasks, parent.client, client):
            await each.close()


@pytest.mark.long
async def test_only_the_leader_writes_and_a_standby_takes_over(child, member, agents):
    await add_node(child, "n", {MARK: "1"})
    election = {"resource-namespace": "default", "resource-name": "nfd-aggregate", "retry-period": "200ms"}
    election |= {"lease-duration": "2s", "renew-deadline": "1500ms"}
    flags = [
        *await clusters(child, member),
        "--leader-elect",
        *(f"--leader-elect-{k}={v}" for k, v in election.items()),
    ]
    first = await agents.start("aggregate", *flags)
    await member.wait_for({MARK: "1"})
    second = await agents.start("aggregate", *flags)
    await status_when(second, lambda status: status["live"] and status["leader"], "the standby")

    first.process.send_signal(signal.SIGSTOP)
    await label(child, "n", {MARK: "2"})
    await member.wait_for({MARK: "2"})
    first.process.send_signal(signal.SIGCONT)
    await status_when(first, lambda status: status["labels"] == {MARK: "2"}, "its return")
    assert await first.api.metric("nfd_agent_writes_total") == 1

    assert await first.process.stop() == 0
    assert await second.process.stop() == 0
    lease = await child.admin.read("/apis/coordination.k8s.io/v1/namespaces/default/leases/nfd-aggregate")
    assert (lease["spec"]["holderIdentity"], lease["spec"]["leaseTransitions"] > 0) == ("", True)
