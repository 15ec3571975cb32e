"""The commands on the manual's pages of tasks, on a shop that was set up as its first page says."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kubewire.version import VERSION
from lab import released
from lab.etcd import start_etcd
from lab.fleet import definitions
from lab.kubeadm import registry
from lab.kubeadm.node import HOME
from lab.kubeadm.settings import APISERVER
from lab.processes import Daemon, accepts_connections, free_port, run
from tests.support.kubeadm import (
    READY,
    add_nodes,
    install_chart,
    install_hub,
    is_healthy,
    pods_ready,
    routed_cluster,
    saved,
    start_shop,
    status,
    until,
    web_pod,
)
from tests.support.manual import ROOT, commands, shown

PRODUCT = "*.toml *.md LICENSE kubewire poolapi coordinator yurthub nfd_agent systemd"
LIFTED = "node.clusternet.io/my-HA-feature"


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("tasks"), programs) as cluster:
        await install_chart(cluster, release)
        shop, tills, _ = await start_shop(cluster, release)
        await cluster.sh(f"ln -s {ROOT}/charts {ROOT}/docs .")
        yield SimpleNamespace(cluster=cluster, shop=shop, tills=tills, till=tills[0])


async def test_operate(lab):
    till = lab.till
    await until(lambda: is_healthy(till), "the hub to be healthy")
    assert await till.sh(*commands("operate", "Check a hub")) == "healthy\n"
    await till.sh(*commands("operate", "Change a setting"))
    assert (await status(till))["cache"]["limit"] == 2**30
    metrics = await till.sh(*commands("monitoring", "Scrape a site's hubs"))
    assert f'yurthub_build_info{{release="{VERSION}"}} 1' in metrics


async def test_the_commands_find_ports_that_the_configuration_has_moved(lab):
    till = lab.tills[1]
    assert (await till.sh("yurthub install --serve-port 10301 --proxy-port 10302 --log-level INFO")).endswith(READY)
    await until(lambda: is_healthy(till), "the hub to be healthy")
    assert (await status(till))["node"] == "till-2"
    assert "http://127.0.0.1:10302" in await till.sh("yurthub kubeconfig")


async def test_a_proxy(lab):
    till, settings = lab.till, lab.cluster.folder / "tinyproxy.conf"
    settings.write_text(f'Port 3128\nBasicAuth USER PASSWORD\nPidFile "{settings}.pid"\n')
    await lab.shop.run("tinyproxy", "-c", settings)
    try:
        # The router has no DNS, and its /etc/hosts is this computer's.
        await till.sh("yurthub install --server-addr 198.51.100.2:6443")
        await till.sh("echo HTTPS_PROXY=http://192.168.1.1:3128 > /etc/yurthub/environment")
        assert "wants a user and password" in (await till.run(*commands("troubleshoot", "Troubleshoot"))).out
        await till.sh("rm /etc/yurthub/environment")
        assert re.match("ok +proxy .*does not refuse", await till.sh(*commands("operate", "Use an HTTP proxy")))
    finally:
        await till.sh("rm -f /etc/yurthub/environment; systemctl restart yurthub")
        os.kill(int(settings.with_suffix(".conf.pid").read_text()), 9)


async def test_outages(lab):
    cluster, till = lab.cluster, lab.till
    says = {"name": "web", "command": ["sh", "-c", "echo open; trap exit TERM; sleep 1d & wait"]}
    await cluster.apply(web_pod("till", till, says))
    await pods_ready(cluster, till)
    (kept,) = {each["tolerationSeconds"] for each in (await cluster.get("pod till"))["spec"]["tolerations"]}
    assert kept == 72 * 3600
    await cluster.sh(*commands("outages", "Keep pods from eviction"))

    async def is_annotated():
        check = commands("outages", "Check that a node would survive a reboot")
        return "annotated for an outage of 72h" in await till.sh(*check)

    await until(is_annotated, "the annotation to reach the node's cache")
    await lab.shop.cut()
    assert await is_annotated()
    assert "No faults found" in await till.sh(*commands("outages", "Check your CNI"))
    assert re.search(r"default +till +yes +1/1 +Running", await till.sh(*commands("outages", "See what is running")))
    assert (await till.run("timeout 5 " + commands("outages", "Read logs")[0])).out == "open\n"
    assert "web is running again." in await till.sh(*commands("outages", "Restart a pod"))
    await lab.shop.mend()
    await till.run(*commands("troubleshoot", "Collect a support archive"))
    assert "findings" in await till.sh("tar tzf yurthub-support.tar.gz")


async def leader_of(tills):
    async def found():
        return next(iter([each for each in tills if (await status(each))["role"] == "leader"]), None)

    return await until(found, "a leader")


async def test_sharing_more_and_relaying(lab):
    in_cloud, on_node = commands("link", "Share more resources")
    await lab.cluster.sh(in_cloud)
    for till in lab.tills:
        await till.sh(on_node)
        await till.sh(*commands("link", "Relay through a neighbour"))

    async def shares_namespaces():  # which each node's DNS watches
        sources = [(await status(each))["resources"].get("/v1/namespaces", {}).get("source", "") for each in lab.tills]
        return sorted(sources) == ["cloud", "coordinator"]

    await until(shares_namespaces, "Namespaces to be shared")
    assert shown("link", "text")[0] in await lab.till.sh("yurthub status")


async def test_the_gateway(lab):
    cluster, (in_cloud, on_node) = lab.cluster, commands("link", "Send changes as deltas")
    names = "-subj /CN=gateway -addext subjectAltName=DNS:gateway.example.com"
    await cluster.sh(f"openssl req -x509 -newkey rsa:2048 -nodes -keyout gateway.key -out gateway.crt {names}")
    await cluster.sh(in_cloud)
    outside = {"spec": {"externalIPs": ["198.51.100.2"]}}  # in place of a load balancer
    await cluster.sh(f"kubectl -n yurthub-system patch service yurthub-gateway -p '{json.dumps(outside)}'")
    await cluster.sh("kubectl -n yurthub-system rollout status deployment yurthub-gateway")
    for till in lab.tills:
        await till.machine.write("/etc/yurthub/gateway-ca.crt", (cluster.folder / "gateway.crt").read_text())
        await till.sh(f"echo 198.51.100.2 gateway.example.com >> /etc/hosts; {on_node}")

    async def reads_deltas():
        return (await status(await leader_of(lab.tills)))["resources"]["/v1/services"]["source"] == "gateway"

    await until(reads_deltas, "the leader to read through the gateway")


async def test_a_node_joins_by_a_token_and_is_added_to_the_pool(lab, release):
    cluster, (label, members) = lab.cluster, commands("operate", "Add or remove a node")
    printed = await cluster.cloud.sh(*commands("certificates", "Joining"))
    third = await cluster.add_machine("till-3", lab.shop, 12)
    await third.kubeadm(printed)
    await cluster.sh(label)
    await pods_ready(cluster, third)
    token, pin = re.findall(r"--token (\S+) --discovery-token-ca-cert-hash (\S+)", printed)[0]
    await third.machine.write("/etc/token", token, "600")
    assert (
        await install_hub(third, release, f"--join-token-file /etc/token --discovery-token-ca-cert-hash {pin}")
    ).endswith(READY)
    server = (await status(third))["coordinator"]["server"]
    assert "till-3" in await third.sh(members.replace("https://192.168.1.10:10270", server))
    await third.power_off()
    await cluster.sh("kubectl delete node till-3")


async def test_a_node_with_the_last_release_is_upgraded_offline(lab, release, tmp_path):
    (await run("git", "clone", "--quiet", ROOT, tmp_path)).checked()
    (await run("git", "-C", tmp_path, "checkout", "--quiet", released.COMMIT)).checked()
    subprocess.run([sys.executable, "-m", "release.bundle"], cwd=tmp_path, check=True)  # noqa: ASYNC221
    router = await lab.cluster.add_site()
    (node,) = await add_nodes(lab.cluster, router, "earlier")
    node.copy(*(tmp_path / "dist").glob("*.tar.gz"))
    await node.sh("tar xzf *.tar.gz; */bin/yurthub install")
    await saved(node)
    await router.cut()
    assert "kubelet was not checked" in await install_hub(node, release)
    assert (await status(node))["release"] == VERSION
    await router.mend()
    await until(lambda: is_healthy(node), "the link")
    assert "yurthub 0.1.0-" in await node.sh("yurthub install --rollback")
    await node.power_off()
    await lab.cluster.sh("kubectl delete node earlier")


async def test_the_chart_names_a_network_policy_that_would_block_the_sites_dns(lab):
    def allowing(*apps):
        peers = [{"namespaceSelector": {}, "podSelector": {"matchLabels": {"k8s-app": each}}} for each in apps]
        about = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "dns"}}
        return about | {"spec": {"podSelector": {}, "egress": [{"to": peers}]}}

    upgrade = commands("upgrade", "Upgrade", NEW=VERSION)[0]
    await lab.cluster.apply(allowing("kube-dns"))
    assert "NetworkPolicy default/dns" in (await lab.cluster.run(upgrade)).err
    await lab.cluster.apply(allowing("kube-dns", "yurthub-dns"))
    await lab.cluster.sh(upgrade)


async def test_nfd_agent(lab):
    """One cluster is both the parent and the child. The rule asks for nothing, since the lab cannot load a module."""
    cluster, till = lab.cluster, lab.till
    await cluster.apply(*definitions())
    rule = re.sub(r"      matchFeatures:\n(?:       .*\n)+", "", shown("nfd-agent", "yaml")[0])
    subscribers = [{"clusterAffinity": {"matchLabels": {LIFTED: "true"}}}]
    application = {"apiVersion": "apps.clusternet.io/v1alpha1", "kind": "Subscription", "metadata": {"name": "app"}}
    (cluster.folder / "application.yaml").write_text(
        json.dumps(application | {"spec": {"subscribers": subscribers, "feeds": []}})
    )
    (cluster.folder / "ha.yaml").write_text(rule)
    # Only the nodes' /etc/hosts has the apiserver's name, so the parent is known to pods by its address.
    await cluster.sh(f"""
        sed s/{APISERVER}/198.51.100.2/ admin.conf | tee parent.kubeconfig > factory.kubeconfig
        kubectl wait crd --all --for condition=Established
    """)

    async def on_workstation(script):
        return await cluster.sh(f"PATH=$PATH:{os.path.dirname(sys.executable)}\n{script}")

    for block in commands("nfd-agent", "Install without Clusternet's controllers", REGISTRY=registry.HOST):
        await cluster.sh(block)
    try_rule, subscribe, clusters, match, why = commands("nfd-agent", "Place an application")
    assert LIFTED in await on_workstation(try_rule)
    await cluster.sh(subscribe)

    async def is_lifted():
        return f"{LIFTED}=true" in await on_workstation(clusters)

    await until(is_lifted, "the label to be lifted")
    assert re.search(r"factory +factory +yes", await on_workstation(match))
    assert LIFTED in await on_workstation(why)

    await cluster.sh("helm uninstall nfd -n nfd --wait")
    prune, unlift = commands("nfd-agent", "Remove the labels")[0].splitlines()
    await till.sh(f"/opt/yurthub/bin/{prune} --kubeconfig /etc/yurthub/kubelet.conf")
    assert LIFTED not in (await cluster.get("node till-1"))["metadata"]["labels"]
    await on_workstation(f"{unlift} {why.partition('--dry-run')[2]}")
    assert not await is_lifted()

    # Beside Clusternet, whose agent would have made this Secret.
    await cluster.sh("""
        kubectl create namespace clusternet-system
        kubectl -n clusternet-system create secret generic parent-cluster --from-literal namespace=factory \\
          --from-literal apiserver-advertise-url=https://198.51.100.2:6443 \\
          --from-literal token=$(kubectl -n factory create token nfd-aggregate) \\
          --from-file ca.crt=<(kubectl get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\\.crt}')
        kubectl -n clusternet-system label secret parent-cluster clusters.clusternet.io/cluster-id=factory
    """)
    await cluster.sh(*commands("nfd-agent", "Install beside Clusternet", REGISTRY=registry.HOST))
    await until(is_lifted, "the label to be lifted again")
    await cluster.sh("helm uninstall nfd -n nfd --wait")
    await till.sh(f"/opt/yurthub/bin/{prune} --kubeconfig /etc/yurthub/kubelet.conf")

    (units,) = commands("nfd-agent", "Install with systemd")
    for name in ("ha.yaml", "factory.kubeconfig"):
        till.copy(cluster.folder / name)
    await till.sh(f"ln -s /opt/yurthub/current/systemd .\n{units}")
    await until(
        lambda: cluster.sh(f"kubectl get nodes -o name -l {LIFTED},kubernetes.io/hostname=till-1"), "the unit's label"
    )


async def with_a_checkout(node, wheels):
    """Returns shell code that goes to a copy of the checkout, where pip finds packages without a network."""
    subprocess.run(["cp", "-r", wheels, node.machine.var_lib / "home" / "wheels"], check=True)  # noqa: ASYNC221
    await node.sh(f"mkdir checkout; cd /opt/product; cp -r {PRODUCT} ~/checkout")
    return f"cd checkout; export PIP_NO_INDEX=1 PIP_FIND_LINKS={HOME}/wheels PATH=/opt/yurthub/bin:$PATH\n"


async def test_a_pool_without_the_chart(lab, tmp_path):
    cluster = lab.cluster
    for each in lab.tills:
        await each.power_off()
    await cluster.sh("helm uninstall yurthub -n yurthub-system; kubectl delete node till-1 till-2")
    (cluster.folder / "till-1").rename(cluster.folder / "first-till-1")
    (till,) = await add_nodes(cluster, await cluster.add_site(), "till-1")
    locks = [flag for each in ("runtime", "build") for flag in ("-r", ROOT / "requirements" / f"{each}.txt")]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", tmp_path, *locks], check=True)  # noqa: ASYNC221
    tmp_path.chmod(0o755)
    there = await with_a_checkout(till, tmp_path)

    in_cloud, _, on_node = commands("manual-setup", "1. Install")[0].partition("\n")
    await cluster.sh(in_cloud)
    await till.sh(there + on_node)
    by_hand = await till.sh(f"{there}trap 'kill $(jobs -p)' EXIT\n" + commands("README", "yurthub")[1])
    assert "kube-dns" in by_hand
    await till.sh(
        there
        + commands("manual-setup", "2. Create the pool's certificates")[0]
        + "mkdir /etc/yurthub; cp -r pki /etc/yurthub"
    )
    await till.machine.write("/etc/yurthub/config.yaml", shown("manual-setup", "yaml")[0])
    await till.sh(there + commands("manual-setup", "3. Start the hubs")[0])
    assert "kube-dns" in await till.sh(there + commands("manual-setup", "4. Point clients at the hub")[0])
    await until(lambda: till.sh(f"{there}yurthub status | grep 'Role: *leader' || true"), "the hub to lead")


async def test_a_coordinator_on_etcd(tmp_path):
    programs = os.path.dirname(sys.executable)
    (
        await run(
            f"{programs}/pool-coordinator", "certs", "init", "--out", tmp_path, "--pool", "shop", "--host", "127.0.0.1"
        )
    ).checked()
    async with start_etcd(tmp_path / "etcd", 3, tls=True) as etcd:
        servers = {f"https://etcd-{number}:2379": url for number, url in enumerate(etcd.urls, 1)}
        files = {"etcd-ca.crt": "etcd/ca.pem", "etcd-client.crt": "etcd/cert.pem", "etcd-client.key": "etcd/key.pem"}
        (serve,) = commands("manual-setup", "Add coordinators", **servers, **files, **{"/etc/yurthub/pki": tmp_path})
        port = free_port()
        script = f"exec {programs}/{serve.strip()} --bind-address 127.0.0.1 --port {port}"
        coordinator = Daemon(tmp_path / "coordinator.log", "sh", "-c", script, ready=lambda: accepts_connections(port))
        await coordinator.start()
        asked = ("status", "--server", f"https://127.0.0.1:{port}", "--pki-dir", tmp_path / "coordinator")
        outcome = await run(f"{programs}/pool-coordinator", *asked)
        await coordinator.kill()
    assert "shop" in outcome.checked()
