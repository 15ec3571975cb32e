"""A pool tells the manager a dead node from a cut-off one, against Kubernetes' own eviction controllers.

No kubelet runs: a `BareNode` renews each Lease, and listens where kubelet would.
"""

import asyncio
import math
import time
from types import SimpleNamespace

import pytest
import yaml

from coordinator.manager.node_conditions import CONDITION, EVENTS, STRATEGIC_MERGE
from coordinator.manager.tolerations import CANCEL_SECONDS, RECORD, TAINTS, PodTerms
from coordinator.manager.verdicts import ANSWER_SECONDS, BACKDATE_SECONDS, NOTICE_SECONDS
from lab import autonomy
from lab.autonomy import BareNode, annotate
from lab.charts import helm
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import CHART, NAMESPACE, install_chart, register, start_manager
from lab.processes import eventually, free_port
from poolapi.absences import FIELD_MANAGER, Finding, Questions, Report, hub_object, reports_in
from poolapi.fleet import HUBS, as_time
from tests.cluster.conftest import checked_site
from tests.support.certificates import has_problem
from tests.support.managed import OWN, CoordinatorPod, when_there
from yurthub.witness.hearing import VOUCHING_SECONDS

PODS = "/api/v1/namespaces/default/pods"
OURS = {"app.kubernetes.io/managed-by": "yurthub-manager"}
MANAGER = f"system:serviceaccount:{NAMESPACE}:yurthub-manager"
APPLY = {"Content-Type": "application/apply-patch+yaml"}
METRIC = "yurthub_manager_absent_nodes"
SHORT, LONG, POOL_DURATION = 2, 3600, 72 * 3600


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("dead")) as cluster:
        cluster.values = {"coordinator": {"port": free_port()}}
        controllers = start_signers(cluster, *autonomy.CONTROLLERS, flags=autonomy.controller_flags(5))
        await asyncio.gather(controllers, install_chart(cluster, cluster.values))
        cluster.manager = await start_manager(cluster)
        # Kubernetes stops evicting in a zone that is mostly down, and the tests' nodes are left down.
        await BareNode(cluster, "elsewhere").turn_on()
        yield cluster
        assert "Traceback" not in cluster.manager.process.log()


async def add_nodes(cloud, pool, letters):
    """Each is a zone of its own, in which Kubernetes evicts whatever happens to the others."""

    async def add(name):
        await register(cloud, name, pool)
        zone = {"metadata": {"labels": {"topology.kubernetes.io/zone": name}}}
        await cloud.admin.write("PATCH", f"/api/v1/nodes/{name}", zone)
        node = await BareNode(cloud, name).turn_on()
        await node.open_port()
        await when_there(cloud, f"/api/v1/nodes/{name}", lambda found: not found["spec"].get("taints"))
        return node

    return await asyncio.gather(*(add(f"{pool}-{each}") for each in letters))


async def add_pod(cloud, node, seconds, pods=PODS, labels=None):
    """Returns its path, once the manager keeps it."""
    tolerations = [
        {"key": it, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds} for it in TAINTS
    ]
    spec = {"nodeName": node.name, "containers": [{"name": "till", "image": "till"}], "tolerations": tolerations}
    made = await cloud.admin.write(
        "POST", pods, {"metadata": {"generateName": "till-", "labels": labels}, "spec": spec}
    )
    path = f"{pods}/{made['metadata']['name']}"
    await when_there(cloud, path, lambda pod: PodTerms.of(pod).seconds[1] > seconds)
    return path


async def tolerates(cloud, pod, seconds):
    return await when_there(cloud, pod, lambda found: PodTerms.of(found).seconds == (seconds, seconds))


async def is_evicted(cloud, pod):
    return "deletionTimestamp" in (await cloud.admin.read(pod))["metadata"]


async def evicted(cloud, pod):
    await eventually(lambda: is_evicted(cloud, pod), f"{pod} to be evicted", 120)
    return time.time()


async def condition(cloud, node):
    listed = (await cloud.admin.read(f"/api/v1/nodes/{node.name}"))["status"]["conditions"]
    return next((each for each in listed if each["type"] == CONDITION), {})


async def judged(cloud, node, reason):
    """With None, waits for the condition to go."""

    async def so():
        found = await condition(cloud, node)
        return found.get("reason") == reason and [found]

    return (await eventually(so, f"{node.name} to be judged {reason}", 90))[0]


async def events(cloud, node):
    listed = (await cloud.admin.read(f"{EVENTS}?fieldSelector=involvedObject.name%3D{node.name}"))["items"]
    ours = [each for each in listed if each["source"].get("component") == "yurthub-manager"]
    return [each["reason"] for each in sorted(ours, key=lambda each: int(each["metadata"]["resourceVersion"]))]


async def asked(cloud, pool, *nodes):
    """Waits until the pool is asked about exactly these nodes. Returns the questions."""
    names = [each.name for each in nodes]
    record = await when_there(
        cloud, f"{OWN}/configmaps/pool-{pool}", lambda found: [it.node for it in Questions.of(found).nodes] == names
    )
    return Questions.of(record).nodes


async def apply_hub(cloud, author, reports=(), name=None, owner=None):
    """Writes a Hub with a node's own credential, as its hub would."""
    uid = (await cloud.admin.read(f"/api/v1/nodes/{owner or name or author.name}"))["metadata"]["uid"]
    body = hub_object(owner or name or author.name, uid, reports)
    body["metadata"]["name"] = name or author.name
    author.api = getattr(author, "api", None) or cloud.client(cloud.node_identity(author.name))
    return await author.api.call("PATCH", f"{HUBS}/{name or author.name}?fieldManager={FIELD_MANAGER}", body, APPLY)


async def report(cloud, authors, question, finding, age=0, last_heard=None):
    heard = last_heard and as_time(last_heard)
    for author in authors:
        made = Report(question.node, question.absent_since, finding, as_time(time.time() - age), heard)
        (await apply_hub(cloud, author, [made])).checked()


async def test_a_node_can_write_no_hub_but_its_own(cloud):
    mine, other = await add_nodes(cloud, "guarded", "ab")

    async def is_refused():
        """The apiserver takes up a new policy only once a second."""
        api = cloud.client(cloud.node_identity(mine.name))
        return (await api.call("POST", f"{HUBS}?dryRun=All", hub_object(other.name, "1", []))).status == 403

    await eventually(is_refused, "the chart's policy")
    for _ in ("before the other has a Hub", "and after"):
        reply = await apply_hub(cloud, mine, name=other.name)
        assert (reply.status, "only the Hub that has its name" in reply.json["message"]) == (403, True)
        (await apply_hub(cloud, other)).checked()
    assert "owned only by its Node" in (await apply_hub(cloud, mine, owner=other.name)).json["message"]
    for method, body in (("GET", None), ("PATCH", {}), ("DELETE", None)):
        assert (await mine.api.call(method, f"{HUBS}/{other.name}", body)).status == 403
    lasting = {"metadata": {"finalizers": ["example.com/keep"]}}
    assert "may not add a finalizer" in (await other.api.call("PATCH", f"{HUBS}/{other.name}", lasting)).json["message"]
    assert (await other.api.call("DELETE", HUBS)).status == 403
    assert (await other.api.call("DELETE", f"{HUBS}/{other.name}")).status == 200


async def test_nodes_get_their_right_to_hubs_only_together_with_the_policy():
    async def kinds(*flags):
        rendered = (await helm("template", CHART, "--namespace", NAMESPACE, "--set", "dns.image=dns", *flags)).checked()
        return {
            it["kind"] for it in yaml.safe_load_all(rendered) if it and it["metadata"]["name"] == "yurthub-nodes-hubs"
        }

    assert await kinds() == set()
    with_policies = await kinds("--api-versions", "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy")
    assert with_policies == {
        f"{it}{end}" for it in ("ClusterRole", "ValidatingAdmissionPolicy") for end in ("", "Binding")
    }


async def test_the_managers_account_can_change_nothing_else_of_a_nodes_status(cloud):
    (node,) = await add_nodes(cloud, "narrow", "a")
    headers = {"Impersonate-User": MANAGER, "Content-Type": STRATEGIC_MERGE}

    async def refusal(status):
        reply = await cloud.admin.call(
            "PATCH", f"/api/v1/nodes/{node.name}/status?dryRun=All", {"status": status}, headers
        )
        return reply.status != 200 and reply.json["message"]

    await eventually(lambda: refusal({"phase": "Running"}), "the chart's policy")
    for status in (
        {"addresses": [{"type": "InternalIP", "address": "127.0.0.9"}]},
        {"daemonEndpoints": {"kubeletEndpoint": {"Port": 1}}},
        {"conditions": [{"type": "Ready", "status": "False"}]},
        {"conditions": [{"type": "Ready", "$patch": "delete"}]},
        {"conditions": [{"type": "Other", "status": "True"}]},
    ):
        assert "may change only the condition" in await refusal(status)
    assert not await refusal({"conditions": [{"type": CONDITION, "status": "True"}]})


async def start_pool(cloud, site, letters, coordinators=1):
    """Real hubs that learn their pool from the cluster, and have all heard each other at a real coordinator."""
    nodes = await add_nodes(cloud, site.pool, letters)
    pods = [await CoordinatorPod(site, f"127.0.0.{each + 1}").start() for each in range(coordinators)]
    hubs = await asyncio.gather(*(site.add_hub(each) for each in letters))

    async def have_met():
        found = [await each.status() for each in hubs]
        return all(len(each["site"]["nodes"]) == len(hubs) and not each["site"]["reason"] for each in found)

    await eventually(have_met, "the hubs to meet")
    return SimpleNamespace(nodes=nodes, hubs=hubs, coordinators=pods)


async def power_off(pool, place):
    await asyncio.gather(pool.hubs[place].process.kill(), pool.nodes[place].turn_off(), pool.nodes[place].close_port())


async def test_a_node_that_is_cut_off_keeps_its_pods_until_it_dies(cloud):
    async with checked_site(cloud) as site:
        pool = await start_pool(cloud, site, "abc")
        (a, b, _), node = pool.hubs, pool.nodes[2]
        short, long = await add_pod(cloud, node, SHORT), await add_pod(cloud, node, LONG)
        assert not [each for each in cloud.audited() if FIELD_MANAGER in each.uri and site.pool in each.user]

        await asyncio.gather(node.turn_off(), pool.hubs[2].link.cut())
        found = await judged(cloud, node, "HeardInPool")
        assert (found["status"], found["message"]) == (
            "False",
            f"Heard on the LAN by {a.name}, {b.name}. Its pods are kept.",
        )
        await tolerates(cloud, short, math.inf)
        await eventually(lambda: cloud.manager.api.metric(METRIC, reason="HeardInPool"), "the node to be counted")

        await power_off(pool, 2)
        found = await judged(cloud, node, "ReportedSilent")
        assert (found["status"], f"{a.name}, {b.name} (2 of 3 nodes" in found["message"]) == ("True", True)
        await evicted(cloud, short)
        assert RECORD not in (await tolerates(cloud, long, LONG))["metadata"].get("annotations", {})
        assert (await cloud.admin.read(short))["metadata"]["deletionGracePeriodSeconds"] == 30
        held = await cloud.admin.read(f"/api/v1/nodes/{node.name}")
        assert {each["key"] for each in held["spec"]["taints"]} == {TAINTS[1]}
        (owner,) = (await cloud.admin.read(f"{HUBS}/{a.name}"))["metadata"]["ownerReferences"]
        assert owner["uid"] == (await cloud.admin.read(f"/api/v1/nodes/{a.name}"))["metadata"]["uid"]

        # It boots, and kubelet listens before the node has a hub or a link.
        await node.open_port()
        await judged(cloud, node, "HeardInPool")
        await tolerates(cloud, long, math.inf)
        await node.turn_on()
        await judged(cloud, node, None)
        await tolerates(cloud, long, POOL_DURATION)
        await asked(cloud, site.pool)
        await when_there(cloud, f"{HUBS}/{a.name}", lambda hub: not reports_in(hub))

        async def all_told():
            """The two hubs do not turn at the same instant."""
            told = [each for each in await events(cloud, node) if each not in ("ReportsDivided", "TooFewReports")]
            return "HeardByCloud" in told and told

        assert await eventually(all_told, "the Events") == [
            "HeardInPool",
            "ReportedSilent",
            "HeardInPool",
            "HeardByCloud",
        ]


@pytest.mark.long
async def test_only_fresh_reports_on_this_absence_from_present_members_of_the_pool_count(cloud):
    (a, b, c, gone, dead), strangers = await asyncio.gather(
        add_nodes(cloud, "forged", "abcde"), add_nodes(cloud, "far", "abc")
    )
    pod = await add_pod(cloud, dead, SHORT)
    await asyncio.gather(gone.turn_off(), dead.turn_off())
    _, question = await asked(cloud, "forged", gone, dead)
    earlier = SimpleNamespace(node=dead.name, absent_since=as_time(question.absent_since.timestamp() - 1))
    await report(cloud, [*strangers, gone, dead, a, b], question, Finding.SILENT)
    await report(cloud, [c], earlier, Finding.SILENT)
    assert "to forged-a, forged-b (2 of 5 nodes" in (await judged(cloud, dead, "TooFewReports"))["message"]
    for age in (60, -60):
        await report(cloud, [c], question, Finding.SILENT, age)
        # A report that changes the verdict shows that the manager has seen the one before it.
        await report(cloud, [gone, a, b], question, Finding.SILENT)
        await report(cloud, [a], question, Finding.HEARD)
        assert "silent to forged-b. " in (await judged(cloud, dead, "ReportsDivided"))["message"]
        await report(cloud, [a], question, Finding.SILENT)
        await judged(cloud, dead, "TooFewReports")
    assert ("ReportedSilent" in await events(cloud, dead), await is_evicted(cloud, pod)) == (False, False)
    await report(cloud, [a, b, c], question, Finding.SILENT)
    await evicted(cloud, pod)
    await asked(cloud, "forged", gone)
    assert (await condition(cloud, dead))["reason"] == "ReportedSilent"


@pytest.mark.long
async def test_pods_are_kept_again_when_the_reports_go_stale_or_the_site_goes_silent(cloud):
    a, b, dead = await add_nodes(cloud, "stale", "abc")
    pod = await add_pod(cloud, dead, LONG)
    await dead.turn_off()
    (question,) = await asked(cloud, "stale", dead)
    await report(cloud, [a, b], question, Finding.SILENT, age=15)
    await tolerates(cloud, pod, LONG)
    await judged(cloud, dead, "TooFewReports")
    await tolerates(cloud, pod, math.inf)
    await report(cloud, [a, b], question, Finding.SILENT)
    await tolerates(cloud, pod, LONG)
    await a.turn_off()
    assert "hears 1 of 3 nodes" in (await judged(cloud, dead, "PoolUnreachable"))["message"]
    await tolerates(cloud, pod, math.inf)
    await asked(cloud, "stale")


@pytest.mark.long
async def test_an_annotated_node_loses_only_our_own_pods(cloud):
    a, dead = await add_nodes(cloud, "annotated", "ab")
    await annotate(cloud, dead.name, "1h")
    await when_there(cloud, f"{OWN}/serviceaccounts/default")
    ours, posing = (
        await add_pod(cloud, dead, SHORT, f"{OWN}/pods", OURS),
        await add_pod(cloud, dead, SHORT, labels=OURS),
    )
    await dead.turn_off()
    (question,) = await asked(cloud, "annotated", dead)
    await report(cloud, [a], question, Finding.SILENT)
    await evicted(cloud, ours)
    await asked(cloud, "annotated")
    assert (await condition(cloud, dead))["reason"] == "ReportedSilentButAnnotated"
    assert PodTerms.of(await cloud.admin.read(posing)).seconds == (math.inf, math.inf)
    assert not await is_evicted(cloud, posing)
    await annotate(cloud, dead.name, None)
    await asked(cloud, "annotated", dead)
    await report(cloud, [a], question, Finding.SILENT)
    await evicted(cloud, posing)


@pytest.mark.long
async def test_the_manager_keeps_a_released_pods_time_across_its_own_restart(cloud):
    """Kubernetes by itself would evict `own` seconds after the release, which is later."""
    a, dead = await add_nodes(cloud, "timed", "ab")
    own = 60
    pod = await add_pod(cloud, dead, own)
    created = PodTerms.of(await cloud.admin.read(pod)).created
    await dead.turn_off()
    (question,) = await asked(cloud, "timed", dead)
    await eventually(lambda: time.time() > created + BACKDATE_SECONDS, "the pod to be older than the release")
    began = time.time() - BACKDATE_SECONDS + 5

    async def repeat_until_evicted():
        await report(cloud, [a], question, Finding.SILENT, last_heard=began - NOTICE_SECONDS)
        return await is_evicted(cloud, pod)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(eventually(repeat_until_evicted, "the eviction", 2 * own, longest_pause=1))
        await tolerates(cloud, pod, own)
        released, before = time.time(), await condition(cloud, dead)
        await cloud.manager.process.stop()
        await cloud.manager.process.start()
        assert began + own - 1 <= await evicted(cloud, pod) < released + own - CANCEL_SECONDS
    assert (await condition(cloud, dead), (await events(cloud, dead)).count("ReportedSilent")) == (before, 1)


@pytest.mark.long
async def test_when_the_only_coordinator_dies_with_its_node_it_goes_first_and_the_other_pods_follow(cloud):
    async with checked_site(cloud) as site:
        pool = await start_pool(cloud, site, "abc")
        node, met_at = pool.nodes[2], time.time()
        await when_there(cloud, f"{OWN}/serviceaccounts/default")
        ours, other = await add_pod(cloud, node, SHORT, f"{OWN}/pods", OURS), await add_pod(cloud, node, SHORT)
        await eventually(lambda: time.time() > met_at + VOUCHING_SECONDS + 5, "the node to count as booted", 90)
        await asyncio.gather(power_off(pool, 2), pool.coordinators[0].process.kill())
        await evicted(cloud, ours)
        assert (await condition(cloud, node))["reason"] == "ReportedSilentWithoutCoordinator"
        assert PodTerms.of(await cloud.admin.read(other)).seconds == (math.inf, math.inf)
        await CoordinatorPod(site, "127.0.0.2").start()
        await evicted(cloud, other)
        assert (await condition(cloud, node))["reason"] == "ReportedSilent"


@pytest.mark.long
async def test_the_standby_coordinator_serves_as_well_but_hubs_that_restart_wait_for_a_slow_boot(cloud):
    async with checked_site(cloud) as site:
        pool = await start_pool(cloud, site, "abc", coordinators=2)
        node = pool.nodes[2]
        pod = await add_pod(cloud, node, LONG)
        await asyncio.gather(power_off(pool, 2), pool.coordinators[0].process.kill())
        await judged(cloud, node, "ReportedSilent")
        await tolerates(cloud, pod, LONG)
        for hub in pool.hubs[:2]:
            await hub.process.kill()
            await hub.start()
            await when_there(
                cloud, f"{HUBS}/{hub.name}", lambda it: reports_in(it)[node.name].finding is Finding.AWAITED
            )
        await judged(cloud, node, "TooFewReports")
        await tolerates(cloud, pod, math.inf)


@pytest.mark.long
async def test_a_hub_that_may_not_report_says_so_and_turned_off_nothing_is_asked_or_judged(cloud):
    binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/yurthub-nodes-hubs"
    create = {"verb": "create", "group": "yurthub.io", "resource": "hubs"}
    async with checked_site(cloud) as site:
        pool = await start_pool(cloud, site, "ab")
        node = pool.nodes[1]
        pod = await add_pod(cloud, node, SHORT)
        await cloud.admin.write("DELETE", binding)
        await cloud.wait_for_access("system:node:any", ["system:nodes"], create, allowed=False)
        began = time.time()
        await power_off(pool, 1)
        await has_problem(pool.hubs[0], "cannot report on the pool's absent nodes")
        await judged(cloud, node, "TooFewReports")
        assert (time.time() - began > ANSWER_SECONDS, await is_evicted(cloud, pod)) == (True, False)

        await install_chart(cloud, cloud.values | {"autonomy": {"enabled": False}})
        await asked(cloud, site.pool)
        await cloud.wait_for_access(MANAGER, [], {"verb": "patch", "resource": "nodes", "subresource": "status"}, False)
        await cloud.wait_for_access("system:node:any", ["system:nodes"], create)  # hubs still report on themselves
        await install_chart(cloud, cloud.values)
        await evicted(cloud, pod)
