"""A real kubelet, containerd, kube-proxy and CoreDNS work through the hub, and the lab can switch their node off."""

import asyncio
import contextlib
import functools
import sys
from pathlib import Path

import pytest

from lab.node import web_pod
from lab.node.lifecycle import move_beside
from lab.node.machine import ROOT_ID
from lab.processes import accepts_connections, eventually, run, spawn
from tests.support.accounts import EVERYTHING, make_account
from tests.support.local_callers import as_user, ask_with_no_token
from tests.support.needs import need_real_node

DEFAULT = "/api/v1/namespaces/default"
PODS = ("client", "server")
BOOT_ID = "/proc/sys/kernel/random/boot_id"


@pytest.fixture(scope="module")
def cloud(node_site):
    return node_site.cluster


@pytest.fixture(scope="module")
async def shop(cloud, node):
    """The node, with two pods and a Service in front of one."""
    server = web_pod("server", node.name, labels={"app": "till"}, readiness_probe=True)
    service = {"selector": {"app": "till"}, "ports": [{"port": 80, "targetPort": 8080}]}
    for resource, body in (
        ("configmaps", {"metadata": {"name": "prices"}, "data": {"tea": "3"}}),
        ("secrets", {"metadata": {"name": "safe"}, "stringData": {"code": "1234"}}),
        ("services", {"metadata": {"name": "till"}, "spec": service}),
        ("pods", server),
        ("pods", web_pod("client", node.name, config_map="prices", secret="safe")),
    ):
        await cloud.admin.write("POST", f"{DEFAULT}/{resource}", body)
    await running(node)
    return node


async def running(node):
    async def all_of_them():
        found = {each.pod: each for each in await node.containers() if each.running}
        return found.keys() == set(PODS) and found

    return await eventually(all_of_them, "the pods to run")


async def service_answer(node):
    async def answer():
        return (await node.exec("default", "client", "timeout", 1, "wget", "-qO-", "http://till")).out

    return await eventually(answer, "the Service to answer")


def processes_of(first_pid):
    """The names, by pid, of all that share this process's user namespace."""
    wanted, found = Path(f"/proc/{first_pid}/ns/user").readlink(), {}
    for each in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (each / "ns" / "user").readlink() == wanted:
                found[int(each.name)] = (each / "comm").read_text().strip()
    return found


def is_alive(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


async def test_the_node_becomes_ready_through_its_hub_and_has_no_other_way_out(cloud, node):
    status = (await cloud.admin.read(f"/api/v1/nodes/{node.name}"))["status"]
    assert {each["type"]: each["status"] for each in status["conditions"]}["Ready"] == "True"
    assert [each.user for each in cloud.audited() if (each.verb, each.resource) == ("create", "nodes")] == [
        f"system:node:{node.name}"
    ]
    assert node.hub.link.bytes > 0
    assert (await node.hub.command("status")).code == 0
    assert "refused" in (await node.run("busybox", "nc", "127.0.0.1", cloud.port)).err
    assert (await node.run("ip", "route", "show", "default")).checked() == ""


@contextlib.asynccontextmanager
async def host_network_pods(cloud, node, specs):
    """Yields, by name, a function that runs a command in that pod."""
    for number, (name, spec) in enumerate(specs.items()):
        pod = web_pod(name, node.name, port=9000 + number)
        pod["spec"] |= {"hostNetwork": True, **spec}
        pod["spec"]["containers"][0]["command"] = ["sleep", "600"]
        await cloud.admin.write("POST", f"{DEFAULT}/pods", pod)

    async def all_run():
        return specs.keys() <= {each.pod for each in await node.containers() if each.running}

    try:
        await eventually(all_run, "the pods to run")
        yield {name: functools.partial(node.exec, "default", name) for name in specs}
    finally:
        for name in specs:
            await cloud.admin.write("DELETE", f"{DEFAULT}/pods/{name}")


async def test_root_in_a_host_network_pod_is_not_the_node_and_root_on_the_host_is(cloud, node):
    hub, own_node = node.hub, f"/api/v1/nodes/{node.name}"

    async def statuses(place):
        return [
            (await ask_with_no_token(place, hub.proxy_port, own_node))[0],
            (await ask_with_no_token(place, hub.serve_port, "/pods"))[0],
            (await ask_with_no_token(place, hub.serve_port, "/v1/token", "POST"))[0],
        ]

    async with host_network_pods(cloud, node, {"network": {}, "network-and-pids": {"hostPID": True}}) as pods:
        assert await statuses(node.run) == [200, 200, 409]  # a hub with --kubeconfig takes no join token
        for in_pod in pods.values():
            assert (await in_pod("id", "-u")).checked() == "0\n"
            assert await statuses(in_pod) == [403, 403, 403]
        assert "system:anonymous" in (await ask_with_no_token(pods["network"], hub.proxy_port, own_node))[1]
        assert (await hub.status())["problems"] == []

        await hub.link.cut()
        try:
            assert (await ask_with_no_token(node.run, hub.proxy_port, own_node))[0] == 200
            assert (await ask_with_no_token(pods["network"], hub.proxy_port, own_node))[0] == 503
        finally:
            await hub.link.restore()
            await eventually(hub.reaches_cloud, "the link to return")


@pytest.mark.long
async def test_to_an_unprivileged_hub_root_is_the_node_and_a_pod_with_its_own_user_is_not(node_site, cloud, node):
    hub = await node_site.make_hub("b")
    hub.process.command[:0] = as_user(ROOT_ID + 1000)
    await move_beside(node_site, node.machine, hub)
    await hub.start()

    async def root_is_the_node():
        """Once earlier tests' pods have gone. The lab's share the host's cgroup, so this hub then refuses all."""
        return (await ask_with_no_token(functools.partial(run, *node.machine.beside()), *services))[0] == 200

    services = hub.proxy_port, "/api/v1/services"
    await eventually(root_is_the_node, "root to be the node")
    async with host_network_pods(cloud, node, {"same-user": {"securityContext": {"runAsUser": 1000}}}) as pods:
        assert (await ask_with_no_token(pods["same-user"], *services))[0] == 403
    await hub.process.stop()


async def test_a_pod_has_its_config_map_its_secret_and_a_real_token(cloud, shop):
    assert (await shop.exec("default", "client", "cat", "/config/tea", "/secret/code")).checked() == "31234"
    token = await shop.exec("default", "client", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
    review = await cloud.admin.write(
        "POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token.checked()}}
    )
    assert review["status"]["user"]["extra"]["authentication.kubernetes.io/pod-name"] == ["client"]


async def test_a_service_name_resolves_and_its_cluster_ip_answers(cloud, shop):
    assert await service_answer(shop) == "server\n"
    address = (await cloud.admin.read(f"{DEFAULT}/services/till"))["spec"]["clusterIP"]
    assert address in (await shop.exec("default", "client", "nslookup", "till.default.svc.cluster.local")).checked()
    assert address in (await shop.run("nft", "list", "ruleset")).checked()


async def test_kubectl_exec_and_logs_work_through_the_hub(node_site, cloud, shop):
    account = await make_account(cloud, "default", "operator", EVERYTHING)
    # kubectl sends no token to an http:// server, so the hub gets it from a relay that ends TLS.
    front = await node_site.link(shop.hub.proxy_port, cloud.server_tls())
    kubeconfig = cloud.kubeconfig(shop.folder / "operator.kubeconfig", front.url, {"token": account.token})

    async def logs():
        return (await cloud.kubectl("logs", "client", kubeconfig=kubeconfig)).out

    assert await eventually(logs, "the pod's log") == "client serves on 8080\n"
    echoed = await cloud.kubectl("exec", "-i", "client", "--", "cat", kubeconfig=kubeconfig, stdin="hello")
    assert echoed.checked() == "hello"
    as_node = await cloud.kubectl("exec", "client", "--", "true", kubeconfig=await shop.hub.client_kubeconfig())
    assert "forbidden" in as_node.err.lower()


@pytest.mark.parametrize("new_addresses", [False, True])
async def test_the_pods_come_back_after_a_power_cut(shop, new_addresses):
    before, boot = await running(shop), (await shop.run("cat", BOOT_ID)).checked()
    (await shop.run("touch", "/run/mark", "/var/lib/mark")).checked()
    await shop.power_off()
    await shop.power_on(new_addresses=new_addresses)
    after = await running(shop)
    for pod in PODS:
        assert after[pod].pod_uid == before[pod].pod_uid
        assert after[pod].id != before[pod].id
        assert after[pod].address
        assert (after[pod].address != before[pod].address) == new_addresses
    assert await service_answer(shop) == "server\n"
    assert (await shop.run("ls", "/run/mark", "/var/lib/mark")).out == "/var/lib/mark\n"
    hubs_boot = Path(f"/proc/{shop.hub.process.pid}/root{BOOT_ID}").read_text()
    assert hubs_boot == (await shop.run("cat", BOOT_ID)).checked() != boot


async def test_a_power_cut_leaves_nothing_and_the_node_starts_with_its_link_cut(shop):
    await running(shop)
    processes = processes_of(shop.machine.pid) | {shop.hub.process.pid: "hub"}
    assert {"kubelet", "containerd", "containerd-shim", "kube-proxy", "coredns"} <= set(processes.values())
    await shop.hub.link.cut()
    await shop.power_off()
    assert [name for pid, name in processes.items() if is_alive(pid)] == []
    assert str(shop.folder) not in Path("/proc/self/mountinfo").read_text()
    assert list(shop.machine.var_lib.glob("kubelet/pods/*/volumes/*secret/*")) != []
    assert list(shop.machine.var_lib.glob("kubelet/pods/*/volumes/*secret/*/*")) == []
    with pytest.raises(ConnectionRefusedError):
        await accepts_connections(shop.hub.proxy_port)

    await shop.power_on()
    assert "refused" in (await shop.run("busybox", "nc", "127.0.0.1", shop.hub.link.port)).err
    await shop.hub.process.kill()
    await shop.hub.process.start()
    assert not await shop.hub.reaches_cloud()
    await shop.hub.link.restore()
    await eventually(shop.hub.reaches_cloud, "the link to return")


LAB = """
import asyncio, pathlib, sys
from lab.node.machine import Machine

async def main():
    machine = Machine(pathlib.Path(sys.argv[1]), "doomed")
    await machine.boot({})
    await machine.run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 &")
    print(machine.pid, flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_a_node_dies_with_a_lab_that_is_killed(tmp_path):
    need_real_node()
    lab = await spawn(
        sys.executable, "-c", LAB, tmp_path, stdout=asyncio.subprocess.PIPE, cwd=Path(__file__).parents[2]
    )
    try:
        first_pid = int(await lab.stdout.readline())
        await eventually(lambda: "sleep" in processes_of(first_pid).values(), "a daemon on the node")
        processes = processes_of(first_pid)
    finally:
        lab.kill()
        await lab.wait()
    await eventually(lambda: not any(map(is_alive, processes)), "the node to die")
