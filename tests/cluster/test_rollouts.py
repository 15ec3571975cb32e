"""Rollouts on the chart's RBAC and policies, with Kubernetes' DaemonSet controller. The tests stand in for kubelet."""

import asyncio
import json
import time

import pytest

from coordinator.manager.rollouts import daemon_sets, pull_pods
from coordinator.manager.rollouts.daemon_sets import RECORD, STATUS, STRATEGY
from coordinator.manager.rollouts.releases import HAND_OVER
from coordinator.manager.rollouts.terms import RETRY, WAVE
from kubewire.runtime.clock import rfc3339
from lab.charts import helm
from lab.cluster import start_cluster
from lab.manager import NAMESPACE, helm_target, install_chart, start_manager
from lab.processes import eventually
from lab.simulated_hubs import STRATEGIC_MERGE, add_simulated_hub
from poolapi import releases
from poolapi.fleet import POOLS, Installation, SettingsStatus, UpgradeStatus, as_time
from poolapi.pool_settings import APPLIED, APPLYING, SettingsRollout
from poolapi.releases import PULL_FOR
from tests.support.managed import DEPLOYMENTS, OWN, when_there

VALUES = {"autonomy": {"enabled": False}, "rollouts": {"soak": "0s"}}
AS_MANAGER = {"Impersonate-User": f"system:serviceaccount:{NAMESPACE}:yurthub-manager"}
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "runAsNonRoot": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
GOOD, BAD = (f"registry.invalid/upgrade@sha256:{each * 64}" for each in "ab")


@pytest.fixture(scope="module")
async def cloud(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("rollouts")) as cluster:
        await asyncio.gather(install_chart(cluster, VALUES), cluster.start_controllers("daemonset", "resourcequota"))
        cluster.manager = await start_manager(cluster)
        yield cluster
        assert not [log for log in cluster.folder.glob("manager-*.log") if "Traceback" in log.read_text()]


class App:
    """A DaemonSet in a `restricted` namespace, on nodes of its own, whose kubelets do as a test says."""

    def __init__(self, cloud, name):
        self.cloud, self.admin, self.name, self.hubs = cloud, cloud.admin, name, {}
        self.path = f"/apis/apps/v1/namespaces/{name}/daemonsets/app"
        self.core = f"/api/v1/namespaces/{name}"
        self.stopped, self.pulled, self.unpullable, self.offline = [], set(), set(), set()

    async def start(self, nodes, strategy="AdvancedRollingUpdate", *, is_private=False):
        """A node's first letter is its site."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        await self.admin.write("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        account = {"metadata": {"name": "app"}, "imagePullSecrets": [{"name": "of-the-account"}] * is_private}
        await self.admin.write("POST", f"{self.core}/serviceaccounts", account)
        await when_there(self.cloud, f"{self.core}/serviceaccounts/default")
        for each in nodes:
            self.hubs[each] = await add_simulated_hub(self.cloud, f"{self.name}-{each}", f"{self.name}-{each[0]}")
            own = {"metadata": {"labels": {"for": self.name}}}
            await self.admin.write("PATCH", f"/api/v1/nodes/{self.name}-{each}", own)
        spec = {
            "nodeSelector": {"for": self.name},
            "tolerations": [{"operator": "Exists"}],
            "serviceAccountName": "app",
            "initContainers": [{"name": "init", "image": "init:1", "securityContext": RESTRICTED}],
            "containers": [{"name": "app", "image": "app:1", "securityContext": RESTRICTED}],
        }
        # It selects the pulls too, which it must still not adopt.
        selector = {"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["other"]}]}
        template = {"metadata": {"labels": {"app": "app"}}, "spec": spec}
        wanted = {"selector": selector, "updateStrategy": {"type": "OnDelete"}, "template": template}
        metadata = {"name": "app", "annotations": {STRATEGY: strategy}}
        await self.admin.write("POST", self.path.removesuffix("/app"), {"metadata": metadata, "spec": wanted})

        async def all_run():
            await self.act_as_kubelets()
            return [pod.get("status", {}).get("phase") for pod in await self.pods()] == ["Running"] * len(nodes)

        await eventually(all_run, "the first pods")
        await self.until("Complete")
        return self

    async def pods(self, selector="app"):
        return (await self.admin.read(f"{self.core}/pods?labelSelector={selector}"))["items"]

    def node_of(self, pod):
        return daemon_sets.DaemonPod.of(pod).node.removeprefix(f"{self.name}-")

    async def images(self):
        return {self.node_of(pod): pod["spec"]["containers"][0]["image"] for pod in await self.pods()}

    async def set_image(self, image):
        patch = {"spec": {"template": {"spec": {"containers": [{"name": "app", "image": image}]}}}}
        (await self.admin.call("PATCH", self.path, patch, STRATEGIC_MERGE)).checked()

    async def annotate(self, annotations):
        await self.admin.write("PATCH", self.path, {"metadata": {"annotations": annotations}})

    async def patch_pool(self, site, patch):
        await when_there(self.cloud, path := f"{POOLS}/{self.name}-{site}")
        await self.admin.write("PATCH", path, patch)

    async def act_as_kubelets(self):
        pods = await self.pods("")
        down = [
            self.node_of(it)
            for it in pods
            if "deletionTimestamp" in it["metadata"] and "app" in it["metadata"]["labels"]
        ]
        assert len({node[0] for node in down}) == len(down)
        for pod in pods:
            node, path = self.node_of(pod), f"{self.core}/pods/{pod['metadata']['name']}"
            image, is_pull = pod["spec"]["containers"][-1]["image"], PULL_FOR in pod["metadata"]["labels"]
            if node in self.offline:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                if not is_pull:
                    wanted = (await self.admin.read(self.path))["spec"]["template"]["spec"]["containers"][0]["image"]
                    assert (node, wanted) in self.pulled
                    self.stopped.append(node)
                await self.admin.call("DELETE", f"{path}?gracePeriodSeconds=0")
            elif "nodeName" not in pod["spec"]:
                binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": f"{self.name}-{node}"}}
                await self.admin.call("POST", f"{path}/binding", binding)
            elif pod["status"]["phase"] == "Pending":
                if is_pull and image not in self.unpullable:
                    self.pulled.add((node, image))
                status = self._pull_status(pod, image) if is_pull else self._app_status(image)
                await self.admin.call("PATCH", f"{path}/status", {"status": status}, STRATEGIC_MERGE)

    def _pull_status(self, pod, image):
        ended = {"imageID": "sha256:1", "state": {"terminated": {"exitCode": 128, "reason": "StartError"}}}
        waits = {"imageID": "", "state": {"waiting": {"reason": "ErrImagePull", "message": "not found"}}}
        containers = [
            {"name": it["name"], "image": it["image"]} | (waits if it["image"] in self.unpullable else ended)
            for it in pod["spec"]["containers"]
        ]
        return {"phase": "Pending" if image in self.unpullable else "Failed", "containerStatuses": containers}

    def _app_status(self, image):
        container = {"name": "app", "image": image, "ready": "bad" not in image}
        if not container["ready"]:
            ended = {"terminated": {"exitCode": 7, "reason": "Error"}}
            container |= {"restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": ended}
        conditions = [{"type": kind, "status": str(container["ready"])} for kind in ("Ready", "ContainersReady")]
        return {"phase": "Running", "conditions": conditions, "containerStatuses": [container]}

    async def until(self, *words):
        seen = []

        async def says():
            await self.act_as_kubelets()
            seen[:] = [" ".join((await self.admin.read(self.path))["metadata"]["annotations"].get(STATUS, "").split())]
            return all(each in seen[0] for each in words)

        try:
            await eventually(says, f"the DaemonSet to say {words}", 40, longest_pause=0.1)
        finally:
            print(seen, (await self.cloud.manager.status())["problems"])

    async def set_online(self, node, online):
        self.offline ^= {node}
        await self.hubs[node].set_ready("True" if online else "Unknown")


async def test_waves_skip_an_offline_site_and_a_crash_stops_at_the_canary_until_it_is_rolled_back(cloud):
    app = await App(cloud, "waves").start(["a1", "b1", "b2", "c1"])
    await app.patch_pool("b", {"metadata": {"labels": {WAVE: "canary"}}})
    await app.set_online("c1", False)
    await app.set_image("app:2")
    await app.until("WaitingForNodes", "3 of 4 nodes updated", "offline: waves-c1")
    assert app.stopped == ["b1", "b2", "a1"]

    await app.set_image("app:bad")
    await app.until("Stopped in the canary wave", "waves-b1 of waves-b", "exit code 7")
    await app.set_online("c1", True)
    described = (await cloud.kubectl("describe", "daemonset", "app", "-n", "waves")).checked()
    assert "Stopped in the canary wave: 1 of 4 nodes updated" in described
    assert await cloud.manager.api.metric("yurthub_rollout_info", rollout="waves/app", reason="Stopped") == 1
    assert await app.images() == {"a1": "app:2", "b1": "app:bad", "b2": "app:2", "c1": "app:1"}

    (await cloud.kubectl("rollout", "undo", "daemonset/app", "-n", "waves")).checked()
    await app.until("Complete: 4 of 4")
    assert app.stopped[3:] == ["b1", "b1", "c1"]
    assert {node for node, image in app.pulled if image == "app:bad"} <= {"b1", "b2"}
    events = (await cloud.admin.read(f"{app.core}/events?fieldSelector=source=yurthub-manager"))["items"]
    assert {(each["type"], each["reason"]) for each in events} >= {("Warning", "Stopped"), ("Normal", "Complete")}


async def test_ota_brings_the_image_and_marks_the_pod_and_the_policies_allow_no_more(cloud):
    app = await App(cloud, "ota").start(["a1"], "OTA", is_private=True)
    await app.set_image("app:2")
    await app.until(
        "ImageNotPulled", f"run: kubectl {(allow := 'label namespace ota yurthub.io/pull-secrets=allowed')}"
    )
    (await cloud.kubectl(*allow.split())).checked()
    await app.until("WaitingForRequests")
    ((old,), (pull,)) = await app.pods(), await app.pods(PULL_FOR)
    path = f"{app.core}/pods/{old['metadata']['name']}"

    def marks(pod):
        return [each[:2] for each in daemon_sets.DaemonPod.of(pod).marks]

    await when_there(cloud, path, lambda pod: marks(pod) == [("PodNeedUpgrade", "True"), ("PodImageReady", "True")])
    assert [each["image"] for each in pull["spec"]["containers"]] == ["init:1", "app:2"]
    assert pull["spec"]["imagePullSecrets"] == [{"name": "of-the-account"}]
    assert daemon_sets.controller_of(pull) == old["metadata"]["uid"]

    async def refusal(method, target, body=None):
        reply = await cloud.admin.call(method, f"{target}?dryRun=All", body, AS_MANAGER)
        return reply.json["message"].rpartition("denied request: ")[2] if reply.status == 403 else ""

    daemon_set = await cloud.admin.read(app.path)
    workload, owner = daemon_set["spec"]["template"]["spec"], pull["metadata"]["ownerReferences"][0]
    allowed = pull_pods.pull_pod("probe", daemon_set["metadata"]["uid"], "ota-a1", workload, owner)
    container, pods = allowed["spec"]["containers"][0], f"{app.core}/pods"
    await cloud.admin.write("POST", f"{app.core}/serviceaccounts", {"metadata": {"name": "other"}})
    assert await refusal("POST", pods, allowed) == ""
    for change, why in [
        ({"containers": [container | {"command": ["sh"]}]}, "run nothing"),
        ({"containers": [container | {"envFrom": [{"secretRef": {"name": "s"}}]}]}, "run nothing"),
        ({"initContainers": [container | {"name": "i", "command": ["sh"]}]}, "run nothing"),
        ({"automountServiceAccountToken": True}, "the yurthub manager"),
        ({"volumes": [{"name": "s", "secret": {"secretName": "s"}}]}, "no volume"),
        ({"serviceAccountName": "other"}, "with its account"),
        ({"imagePullSecrets": [{"name": "another"}], "nodeName": ""}, "must name its node"),
    ]:
        assert why in await refusal("POST", pods, allowed | {"spec": allowed["spec"] | change})
    (await cloud.kubectl("label", "namespace", "ota", "yurthub.io/pull-secrets-")).checked()
    plain = pull_pods.pull_pod("probe", "no-such-uid", "ota-a1", workload | {"serviceAccountName": "default"}, owner)
    assert await refusal("POST", pods, plain) == ""
    for change in ({"serviceAccountName": "other"}, {"imagePullSecrets": [{"name": "any"}]}):
        await eventually(
            lambda change=change: refusal("POST", pods, plain | {"spec": plain["spec"] | change}),
            f"{change} to be refused",
        )
    bare = await cloud.admin.write(
        "POST", pods, {"metadata": {"name": "bare", "labels": {"app": "other"}}, "spec": workload}
    )
    assert "only the pods of DaemonSets" in await refusal("DELETE", f"{pods}/bare")
    await cloud.admin.write("DELETE", f"{pods}/{bare['metadata']['name']}")
    assert "asks for AdvancedRollingUpdate" in await refusal("DELETE", path)
    assert "only the conditions" in await refusal("PATCH", f"{path}/status", {"metadata": {"labels": {"a": "b"}}})
    assert "only the conditions" in await refusal("PATCH", f"{path}/status", {"status": {"podIP": "10.0.0.9"}})
    opts_in = {"metadata": {"annotations": {STRATEGY: "AdvancedRollingUpdate"}}}
    assert "its own two annotations" in await refusal("PATCH", f"{app.path}/status", opts_in)

    # With upgrades off, it can run nothing as root, in its own namespace either.
    runs = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "c", "image": "c"}]}}
    assert "the yurthub manager" in await refusal("POST", f"{OWN}/pods", runs)
    await when_there(cloud, deployment := f"{DEPLOYMENTS}/pool-ota-a")
    for volumes, is_refused in (([], False), ([{"name": "root", "hostPath": {"path": "/"}}], True)):
        changed = await cloud.admin.read(deployment)
        changed["spec"]["template"]["spec"]["volumes"] += volumes
        assert ("no file of the node" in await refusal("PUT", deployment, changed)) == is_refused

    await app.annotate({STRATEGY: None})
    await when_there(cloud, app.path, lambda it: not {RECORD, STATUS} & it["metadata"]["annotations"].keys())
    assert (marks(await cloud.admin.read(path)), await app.pods(PULL_FOR), app.stopped) == ([], [], [])


@pytest.mark.long
async def test_what_is_wrong_is_said_on_the_object_and_no_pod_is_stopped_for_it(cloud):
    app = await App(cloud, "wrong").start(["a1"])
    await app.annotate({daemon_sets.SOAK: "1 day"})
    await app.until("Invalid", "yurthub.io/soak is '1 day'")
    await app.annotate({daemon_sets.SOAK: None})
    window = {"start": "02:00", "end": "03:00", "timeZone": "Europe/Atlantis"}
    await app.patch_pool("a", {"spec": {"window": window}})
    await pool_says(cloud, "wrong-a", "WaveAndWindowValid", "Invalid")
    await app.set_image("app:2")
    await app.until("Invalid", "Pool wrong-a: spec.window: timeZone 'Europe/Atlantis'")
    start, end = (rfc3339(time.time() + hours * 3600)[11:16] for hours in (2, 3))
    quota = {"metadata": {"name": "q"}, "spec": {"hard": {"pods": "1"}}}
    await cloud.admin.write("POST", f"{app.core}/resourcequotas", quota)
    await when_there(cloud, f"{app.core}/resourcequotas/q", lambda it: it["status"].get("used"))
    await app.patch_pool("a", {"spec": {"window": {"start": start, "end": end, "timeZone": "UTC"}}})
    await app.until("ImageNotPulled", "exceeded quota")
    app.unpullable.add("app:2")
    await cloud.admin.write("DELETE", f"{app.core}/resourcequotas/q")
    await app.until("ImageNotPulled", "ErrImagePull: not found")
    app.unpullable.clear()
    await app.until("WaitingForWindow", f"{start}-{end} UTC")
    assert app.stopped == []
    await app.patch_pool("a", {"spec": {"window": None}})
    await app.until("Complete: 1 of 1")


@pytest.mark.long
async def test_a_manager_that_takes_over_keeps_the_turn_of_a_node_that_went_offline_in_it(cloud):
    app = await App(cloud, "failover").start(["a1", "a2"])
    app.offline.add("a1")
    await app.set_image("app:2")
    (pull,) = await eventually(lambda: app.pods(PULL_FOR), "the first pull")
    status = {"status": app._pull_status(pull, "app:2")}
    await cloud.admin.write("PATCH", f"{app.core}/pods/{pull['metadata']['name']}/status", status)
    app.pulled.add(("a1", "app:2"))
    await app.until("it is the turn of failover-a1")
    await cloud.manager.process.stop()
    await app.hubs["a1"].set_ready("Unknown")
    await cloud.manager.process.start()
    await app.until("NodesSilent", "failover-a1 went offline while changing")
    await app.annotate({RETRY: "1"})
    await app.until("WaitingForCanary")
    assert app.stopped == []
    await app.set_online("a1", True)
    await app.until("Complete: 2 of 2")
    assert app.stopped == ["a1", "a2"]


async def pool_says(cloud, pool, kind, reason):
    def condition(found):
        return next((it for it in found.get("status", {}).get("conditions", ()) if it["type"] == kind), {})

    try:
        found = await when_there(cloud, f"{POOLS}/{pool}", lambda it: condition(it).get("reason") == reason)
    finally:
        print(condition(await cloud.admin.read(f"{POOLS}/{pool}")), (await cloud.manager.status())["problems"])
    return condition(found)["message"]


async def test_the_policies_leave_others_alone_in_a_namespace_with_no_daemon_set(cloud):
    core = f"/api/v1/namespaces/{await cloud.create_namespace('plain')}"
    await when_there(cloud, f"{core}/serviceaccounts/default")
    pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "c"}]}}
    assert (await cloud.admin.call("POST", f"{core}/pods", pod)).status == 201
    assert (await cloud.admin.call("DELETE", f"{core}/pods/p")).status == 200


async def test_a_release_needs_its_digest_and_the_charts_value(cloud):
    await add_simulated_hub(cloud, "off-a", "off")
    await when_there(cloud, path := f"{POOLS}/off")
    reply = await cloud.admin.call("PATCH", path, {"spec": {"release": "registry.invalid/upgrade:0.3.0"}})
    assert "must be pinned by digest" in reply.json["message"]
    await cloud.admin.write("PATCH", path, {"spec": {"release": GOOD}})
    assert "upgrades.enabled" in await pool_says(cloud, "off", "ReleaseInstalled", "TurnedOff")
    await cloud.admin.write("PATCH", path, {"spec": {"release": None}})


@pytest.mark.long
async def test_a_release_takes_turns_with_settings_and_one_that_is_rolled_back_goes_no_further(cloud):
    with pytest.raises(RuntimeError, match="must be pinned by digest"):
        await install_chart(cloud, VALUES | {"upgrades": {"enabled": True, "release": "upgrade:0.3.0"}})
    await install_chart(cloud, VALUES | {"upgrades": {"enabled": True}})
    a, b, by_hand = [await add_simulated_hub(cloud, f"up-{each}", "up") for each in "abc"]
    state, path, config_map = {a: {}, b: {}}, f"{POOLS}/up", f"{OWN}/configmaps/pool-up"

    async def report(hub, **changes):
        state[hub] |= changes
        await hub.report(**state[hub])

    async def claim_of(hub):
        async def handed_over():
            for pod in (await cloud.admin.read(f"{OWN}/pods?labelSelector={PULL_FOR}"))["items"]:
                status = {"status": App(cloud, "")._pull_status(pod, "")}
                await cloud.admin.call("PATCH", f"{OWN}/pods/{pod['metadata']['name']}/status", status)
            pods = (await cloud.admin.read(f"{OWN}/pods?labelSelector={HAND_OVER}"))["items"]
            for pod in [each for each in pods if "deletionTimestamp" in each["metadata"]]:
                await cloud.admin.call("DELETE", f"{OWN}/pods/{pod['metadata']['name']}?gracePeriodSeconds=0")
            claims = [json.loads(each["spec"]["containers"][0]["env"][0]["value"]) for each in pods]
            return next((each for each in claims if each["attempt"] not in answered), None)

        claim = await eventually(handed_over, "a bundle to be handed over")
        answered.add(claim["attempt"])
        assert claim["node"] == hub.name
        return claim

    async def answer(hub, claim, outcome, runs="", **more):
        upgrade = UpgradeStatus(claim["image"], claim["attempt"], outcome, claim["retry"], "it says why")
        await report(hub, installation=Installation("0.2.0-1", as_time(1), runs, upgrade), **more)

    answered = set()
    await by_hand.report()
    for hub in (a, b):
        await report(hub, installation=Installation("0.2.0-0", as_time(1)))
    await report(b, settings=SettingsStatus("earlier", APPLYING))
    await when_there(cloud, path)
    await cloud.admin.write("PATCH", path, {"spec": {"release": GOOD}})
    first = asyncio.get_running_loop().create_task(claim_of(a))
    await when_there(cloud, path, lambda it: "up-b is applying settings" in json.dumps(it["status"]["conditions"][-1]))
    assert not first.done()
    await report(b, settings=None)
    claim = await first

    await cloud.admin.write("PATCH", path, {"spec": {"settings": {"log-level": "debug"}}})
    assert await pool_says(cloud, "up", "SettingsApplied", "WaitingForNodes") == "waiting for the upgrade of up-a"
    rollout = SettingsRollout.of(await when_there(cloud, config_map, SettingsRollout.of))
    assert rollout.turn == ""
    for hub in (a, b):
        await report(hub, settings=SettingsStatus(rollout.revision, APPLIED))
    await by_hand.report(settings=SettingsStatus(rollout.revision, APPLIED))

    await answer(a, claim, releases.INTERRUPTED)
    await answer(a, await claim_of(a), releases.INSTALLED, GOOD)
    await answer(b, await claim_of(b), releases.INSTALLED, GOOD)
    assert "up-c" in await pool_says(cloud, "up", "ReleaseInstalled", "NotFromBundle")

    await cloud.admin.write("PATCH", path, {"spec": {"release": BAD}})
    await answer(a, await claim_of(a), releases.ROLLED_BACK, GOOD)
    assert "rolled back: it says why" in await pool_says(cloud, "up", "ReleaseInstalled", "Stopped")
    await cloud.admin.write("PATCH", path, {"metadata": {"annotations": {RETRY: "once more"}}})
    await answer(a, await claim_of(a), releases.ROLLED_BACK, GOOD)
    await cloud.admin.write("PATCH", path, {"spec": {"release": GOOD}})
    await cloud.admin.write("DELETE", "/api/v1/nodes/up-c")
    await pool_says(cloud, "up", "ReleaseInstalled", "Installed")
    assert len(answered) == 5


@pytest.mark.long
async def test_the_policies_know_new_daemon_sets_after_the_chart_was_removed_and_installed_again(cloud):
    await cloud.manager.process.stop()
    (await helm("uninstall", "yurthub", "--wait", *helm_target(cloud))).checked()
    labelled = {
        "metadata": {"name": "p", "labels": {PULL_FOR: "x"}},
        "spec": {"containers": [{"name": "c", "image": "c"}]},
    }

    async def has_no_policy():
        return (await cloud.admin.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", labelled)).status == 201

    await eventually(has_no_policy, "the apiserver to drop the policies")
    await install_chart(cloud, VALUES)
    cloud.manager = await start_manager(cloud)
    app = await App(cloud, "again").start(["a1"])
    await app.set_image("app:2")
    await app.until("it is the turn of again-a1")
    await app.until("Complete: 1 of 1")
