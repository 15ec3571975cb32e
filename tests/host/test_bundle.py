"""The pages on installing and upgrading, followed with the real bundle, on the chart's RBAC alone."""

import asyncio
import json
import re
import sys

import pytest

import lab.host
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import WORKLOAD_CONTROLLERS, install_chart, register_neighbour, start_manager
from lab.node import product, settings
from lab.node.image import IMAGE
from lab.processes import eventually
from lab.rollout import SLICES
from lab.site import start_site
from poolapi.contract import POOL_LABEL
from release.bundle import SOURCE
from tests.support.hosts import (
    THROUGH_THE_HUB,
    fingerprint,
    kubelet_arguments,
    running_release,
    start_pod,
    status,
    succeeds,
)
from tests.support.needs import need
from yurthub.cli.install.bundle import write_manifest

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]


@pytest.fixture
async def managed_site(tmp_path):
    lacking = lab.host.missing()
    need(not lacking, "; ".join(lacking))
    async with start_cluster(tmp_path / "cluster") as cluster, start_site(cluster, "shop") as site:
        await start_signers(cluster, *WORKLOAD_CONTROLLERS)
        await cluster.start_scheduler()
        await install_chart(cluster, product.chart_values(IMAGE))
        await start_manager(cluster)  # its pods find no node in the cloud
        yield site


async def download_two_releases(host):
    """As old/ and new/. Returns the old one's release."""
    command = (sys.executable, "-m", "release.bundle", "--out", host.downloads)
    assert await (await asyncio.create_subprocess_exec(*command, cwd=SOURCE)).wait() == 0
    script = (
        "sha256sum --check *.sha256; for to in old new; do mkdir $to; tar xzf *.gz -C $to --strip-components 1; done"
    )
    assert await (await asyncio.create_subprocess_exec("sh", "-ec", script, cwd=host.downloads)).wait() == 0
    old = json.loads((host.downloads / "old" / "manifest.json").read_text())
    write_manifest(host.downloads / "new", "99.0", old["machine"])
    return old["release"]


async def leads_its_pool(host):
    async def leads():
        found = await status(host)
        return (found["role"], found["health"], found["podsPort"]["serving"]) == ("leader", "healthy", True)

    await eventually(leads, "the hub to lead the pool and serve pods", timeout=240)


async def run_unit(host, name, command):
    await host.machine.write(f"/run/systemd/system/{name}.service", f"[Service]\nExecStart={command}\n")
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("start", name)


async def kube_proxy_reads_from_the_hub(cluster, host):
    """With the token and CA that its pod would mount, and a kubeconfig whose own server does not answer."""
    account = ("--serviceaccount", "default:default", "--clusterrole", "system:node-proxier")
    (await cluster.kubectl("create", "clusterrolebinding", "proxier", *account)).checked()
    token = (await cluster.kubectl("create", "token", "default")).checked().strip()
    written = cluster.kubeconfig(host.downloads / "proxy.conf", "https://127.0.0.1:6443", {"token": token})
    host.machine.write_config("kubeconfig", written.read_bytes())
    host.machine.write_config("kube-proxy.json", settings.kube_proxy(host.name).encode())
    flags = "--config /opt/config/kube-proxy.json --master=https://169.254.2.1:10268"
    await run_unit(host, "kube-proxy", f"/opt/kubernetes/bin/kube-proxy {flags}")

    async def watches():
        return (await status(host))["resources"].get(SLICES, {}).get("watchers")

    await eventually(watches, "kube-proxy to watch the hub's mirror")
    await host.machine.systemctl("stop", "kube-proxy")


async def nfd_agent_labels_through_the_hub(cluster, host):
    options = "OPTIONS=--kubeconfig /etc/yurthub/kubelet.conf --builtin-labels --cluster-rules=false\n"
    await host.machine.write("/etc/nfd-agent/discover.env", options)
    await succeeds(host, "cp", "/opt/yurthub/current/systemd/nfd-agent-discover.service", "/run/systemd/system")
    await host.machine.systemctl("start", "nfd-agent-discover")

    async def labelled():
        return "feature.node.kubernetes.io/" in str(
            (await cluster.admin.read(f"/api/v1/nodes/{host.name}"))["metadata"]
        )

    await eventually(labelled, "nfd-agent to label the node")


async def test_the_bundle_installs_upgrades_rolls_back_and_uninstalls_with_no_pod_restarted(managed_site):
    cluster, host = managed_site.cluster, await lab.host.start_host(managed_site, "till")
    old_release = await download_two_releases(host)
    await host.join()
    await start_pod(cluster, host, "before")
    (await cluster.kubectl("label", "node", host.name, f"{POOL_LABEL}=shop")).checked()
    await register_neighbour(cluster, "shop")
    files, containers = await fingerprint(host), set(await host.runtime.containers())

    await succeeds(host, "/opt/downloads/old/bin/yurthub", "install", "--nodepool-name", "shop", "--enable-coordinator")
    assert THROUGH_THE_HUB in await kubelet_arguments(host)
    await leads_its_pool(host)
    findings = json.loads(await succeeds(host, "yurthub", "doctor", "-o", "json"))["findings"]
    assert {each["verdict"] for each in findings} == {"ok"}
    assert [each["check"] for each in findings].count("certificates") == 4  # node, pods' port, pool and CA
    kubelet = await host.machine.show("kubelet", "MainPID")
    to_the_cloud = await succeeds(host, "ss", "-Htnp", f"dport = {host.link.port}")
    assert set(re.findall(r"pid=(\d+)", to_the_cloud)) == {await host.machine.show("yurthub", "MainPID")}
    await kube_proxy_reads_from_the_hub(cluster, host)
    await nfd_agent_labels_through_the_hub(cluster, host)
    await start_pod(cluster, host, "installed")
    containers |= set(await host.runtime.containers())

    assert "Restarting nfd-agent-discover.service" in await succeeds(host, "/opt/downloads/new/bin/yurthub", "install")
    assert await running_release(host) == "99.0"
    await leads_its_pool(host)
    await succeeds(host, "yurthub", "install", "--rollback")
    assert await running_release(host) == old_release
    await leads_its_pool(host)
    await start_pod(cluster, host, "rolled-back")
    assert await host.machine.show("kubelet", "MainPID") == kubelet
    assert "Traceback" not in await host.journal("yurthub")

    assert "stop that first" in (await host.run("yurthub", "uninstall")).err
    await succeeds(host, "sh", "-ec", "systemctl stop nfd-agent-discover; rm -r /etc/nfd-agent")
    said = await succeeds(host, "yurthub", "uninstall")
    assert (f"default/{host.name}-rolled-back" in said, f"{host.name}-before" in said) == (True, False)
    await start_pod(cluster, host, "uninstalled")
    now = set(await host.runtime.containers())
    assert containers <= now
    assert [each.running for each in now] == [True] * 5  # the four, and the pool's coordinator
    assert await fingerprint(host) == files
