"""Root looks inside a real node that has lost its link. The tests are one story, in order."""

import asyncio
import json
import stat
import tarfile

import pytest

from lab.autonomy import annotate
from lab.node import start_lan, start_node, web_pod
from lab.node.image import IMAGE
from lab.node.settings import CONTAINERD_SOCKET
from lab.processes import eventually, run, spawn
from lab.shop import DEFAULT, TOKEN

PRICES = {"metadata": {"name": "prices"}, "data": {"tea": "three pounds"}}
SAFE = {"metadata": {"name": "safe"}, "stringData": {"code": "open sesame"}}


def with_container(pod, **changes):
    pod["spec"]["containers"][0] |= changes
    return pod


@pytest.fixture(scope="module")
async def node(node_site):
    node, admin = await start_node(node_site, "a"), node_site.cluster.admin
    await admin.write("POST", f"{DEFAULT}/configmaps", PRICES)
    await admin.write("POST", f"{DEFAULT}/secrets", SAFE)
    once = web_pod("once", node.name)
    once["spec"]["restartPolicy"] = "Never"
    till = web_pod("till", node.name, config_map="prices", secret="safe", readiness_probe=True)
    till["spec"]["terminationGracePeriodSeconds"] = 30
    hook = {"exec": {"command": ["sh", "-c", "echo last words > /proc/1/fd/1"]}}
    for pod in (with_container(till, lifecycle={"preStop": hook}), once):
        await admin.write("POST", f"{DEFAULT}/pods", pod)
    await listed(node, till={"status": "Running", "ready": True}, once={"status": "Running"})
    await node.hub.cache_saved()
    await node.hub.link.cut()
    return node


def command(node, *words):
    """The lab's hub has its folder outside the node, so the command is told where the node's files are."""
    runtime = ("--runtime-endpoint", f"unix:///proc/{node.machine.pid}/root{CONTAINERD_SOCKET}")
    where = ("--pod-logs-dir", node.machine.var_log / "pods") if words[0] == "logs" else runtime
    hub = node.hub
    own = ("--kubeconfig", hub.kubeconfig, "--node-name", hub.name, "--serve-port", hub.serve_port)
    program = next(each for each in hub.process.command if str(each).endswith("/yurthub"))
    return (program, *words, "--root-dir", hub.folder, *where, *(own if words[0] == "doctor" else ()))


async def yurthub(node, *words):
    return await run(*command(node, *words))


async def listed(node, *flags, **wanted):
    async def so():
        found = {
            each["name"]: each for each in json.loads((await yurthub(node, "pods", "-o=json", *flags)).out)["pods"]
        }
        return all(name in found and about.items() <= found[name].items() for name, about in wanted.items()) and found

    return await eventually(so, f"pods to show {wanted}", 120)


async def findings(node):
    outcome = await yurthub(node, "doctor", "--offline-ready", "-o=json")
    found = json.loads(outcome.out)["findings"]
    assert outcome.code == any(each["verdict"] == "fault" for each in found)
    ignored = ("boot-time", "bypass")  # this hub has no port for pods
    wrong = [each for each in found if each["verdict"] in ("fault", "warning") and each["check"] not in ignored]
    return {f"{each['verdict']}: {each['message']}" for each in wrong}


async def running(node, pod):
    return next(each for each in await node.containers() if each.running and each.pod == pod)


async def test_pods_shows_what_is_so_now_and_not_what_the_cloud_last_knew(node):
    lines = [line.split() for line in (await yurthub(node, "pods")).checked().splitlines()]
    assert lines[0] == ["NAMESPACE", "NAME", "READY", "CONTAINERS", "STATUS", "RESTARTS", "ADDRESS"]
    assert lines[2] == ["default", "till", "yes", "1/1", "Running", "0", (await running(node, "till")).address]
    (await node.exec("default", "till", "rm", "/www/ready")).checked()
    await listed(node, till={"ready": False, "status": "Running"})


async def test_restart_runs_the_pre_stop_hook_and_brings_a_new_container_and_logs_has_both(node):
    before = await running(node, "till")
    follower = await spawn(*command(node, "logs", "-f", "till"), stdout=asyncio.subprocess.PIPE)
    try:
        assert await follower.stdout.readline() == b"till serves on 8080\n"
        assert "web is running again" in (await yurthub(node, "restart", "default/till")).checked()
        assert [await follower.stdout.readline() for _ in range(2)] == [b"last words\n", b"till serves on 8080\n"]
    finally:
        follower.kill()
        await follower.wait()
    after = await running(node, "till")
    assert (after.pod_uid, after.address, after.id == before.id) == (before.pod_uid, before.address, False)
    await listed(node, till={"restarts": 1, "ready": True})
    assert (await yurthub(node, "logs", "-p", "till", "--tail=1")).checked() == "last words\n"


async def test_restart_refuses_what_would_not_come_back(node):
    before = await running(node, "once")
    for pod, said in (("once", "has the restartPolicy Never. Nothing was stopped"), ("til", "did you mean till?")):
        outcome = await yurthub(node, "restart", pod)
        assert (outcome.code, said in outcome.err) == (2, True)
    assert await running(node, "once") == before


async def test_doctor_names_what_would_not_survive_a_reboot(node):
    assert await findings(node) == {
        f"fault: no DNS pod answers in the site ({node.name})",
        "warning: pod default/once has the restartPolicy Never",
        "warning: the cloud would evict this node's pods, and they would end when the link returns",
    }


@pytest.mark.long
async def test_the_bundle_has_what_support_needs_and_no_secret(node, tmp_path):
    path, join_token = tmp_path / "support.tar.gz", "abcdef.0123456789abcdef"
    words = [
        each for each in command(node, "doctor", "--bundle", path, "--checks=cache") if each != node.hub.kubeconfig
    ]
    words[words.index("--kubeconfig")] = f"--join-token={join_token}"
    words += ["--server-addr", node.hub.link.url, "--discovery-token-unsafe-skip-ca-verification"]
    assert f"Wrote {path}" in (await run(*words, env={"PATH": str(tmp_path)})).err
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with tarfile.open(path) as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    parsed = {name: json.loads(text) for name, text in files.items() if name.endswith(".json")}
    assert (parsed["status.json"]["node"], parsed["settings.json"]["join-token"]) == (node.name, "REDACTED")
    assert [each["name"] for each in parsed["pods.json"]["pods"]] == ["once", "till"]
    assert "/v1/secrets" in files["cache.json"]
    assert "yurthub_cache_" in files["metrics.txt"]
    assert "kubelet.log" in files["missing.txt"]
    token = (await node.exec("default", "till", "cat", TOKEN)).checked()
    secrets = (token[-40:], join_token[7:], "open sesame", "b3BlbiBzZXNhbWU", "three pounds", "PRIVATE KEY")
    assert [each for each in secrets if each in "".join(files.values())] == []
    assert "is there already" in (await run(*words)).err


@pytest.mark.long
async def test_with_the_hub_down_pods_and_logs_still_answer(node):
    await node.hub.process.stop()
    outcome = await yurthub(node, "pods")
    assert (outcome.code, outcome.out.split()[14:19]) == (1, ["default", "till", "?", "1/1", "Running"])
    assert "readiness is not known: no hub is running" in outcome.err
    assert (await yurthub(node, "logs", "till")).checked() == "till serves on 8080\n"
    assert (await yurthub(node, "pods", "--pool")).code == 2
    await node.hub.start()


@pytest.mark.long
async def test_doctor_is_right_about_which_pods_a_reboot_loses(node_site, node):
    admin = node_site.cluster.admin
    await node.hub.link.restore()
    await annotate(node_site.cluster, node.name, "72h")
    await admin.write("DELETE", f"{DEFAULT}/pods/once")
    volume = {"capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/var/log"}}
    volume["claimRef"] = {"namespace": "default", "name": "books"}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}, "volumeName": "disk"}
    await admin.write("POST", f"{DEFAULT}/persistentvolumeclaims", {"metadata": {"name": "books"}, "spec": claim})
    keeper = web_pod("keeper", node.name)
    keeper["spec"]["volumes"].append({"name": "books", "persistentVolumeClaim": {"claimName": "books"}})
    with_container(keeper, volumeMounts=[{"name": "books", "mountPath": "/books"}])
    optional = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "none", "key": "a", "optional": True}}}
    for pod in (
        keeper,
        with_container(web_pod("puller", node.name), imagePullPolicy="Always"),
        with_container(web_pod("absent", node.name), image="lab.invalid/absent:1"),
        with_container(web_pod("lacking", node.name), envFrom=[{"configMapRef": {"name": "none"}}]),
        with_container(web_pod("dns", node.name, labels={"k8s-app": "kube-dns"}), env=[optional]),
    ):
        await admin.write("POST", f"{DEFAULT}/pods", pod)
    expected = {
        f"fault: pod default/puller: container web always pulls its image {IMAGE}",
        "fault: pod default/absent: the image lab.invalid/absent:1 of container web is not on the node",
        "fault: pod default/lacking: its ConfigMap none does not exist",
        "fault: pod default/keeper: the volume of its claim books was never cached",
    }

    async def names(wanted):
        found = await findings(node)
        print(found ^ wanted)
        return found == wanted

    await eventually(lambda: names(expected), "doctor to name just these", 120)

    await node.hub.link.cut()
    cache = (command(node, "pods")[0], "cache")
    entries = json.loads((await run(*cache, "list", "-o=json", "--root-dir", node.hub.folder)).checked())["entries"]
    lost = [each["id"] for each in entries if "safe" in each["selection"] or "Pod/till" in each["selection"]]
    (await run(*cache, "prune", "--force", *lost, "--root-dir", node.hub.folder)).checked()
    expected |= {
        f"fault: pod default/till: its {what} was never cached" for what in ("Secret safe", "token for the apiserver")
    }
    await eventually(lambda: names(expected), "doctor to name the till")
    assert "its Secret safe was never cached" in (await yurthub(node, "restart", "till")).err

    await node.hub.cache_saved()
    await node.power_off()
    await node.power_on()
    found = await listed(node, dns={"status": "Running", "ready": True})
    assert [name for name, each in found.items() if each["status"] == "Running"] == ["dns"]


@pytest.mark.long
async def test_pods_of_the_pool_shows_the_other_nodes_offline_and_says_when_one_is_silent(node_site):
    lan = await start_lan(node_site)
    await lan.start_coordinator("b", "c")
    nodes = b, c = await asyncio.gather(*(start_node(node_site, each, lan=lan, pooled=True) for each in "bc"))
    await node_site.cluster.admin.write("POST", f"{DEFAULT}/pods", web_pod("far", c.name, readiness_probe=True))
    await listed(b, "--pool", far={"node": c.name, "ready": True})
    for each in nodes:
        await each.hub.link.cut()
    (await c.exec("default", "far", "rm", "/www/ready")).checked()
    await listed(b, "--pool", far={"ready": False, "address": (await running(c, "far")).address})
    await c.power_off()
    await listed(b, "--pool", far={"ready": None, "note": "its node is silent"})
    assert (await yurthub(b, "pods", "--pool")).checked().split()[6:10] == [c.name, "default", "far", "?"]
