"""Measures the tunnel on a kubeadm cluster: `kubectl cp` on a 10 Mbit/s link, Lease renewals meanwhile, and idle bytes.

`python -m bench.tunnel [MINUTES]` counts the idle bytes for ten minutes, or that many. It needs `make release` first.
"""

from __future__ import annotations

import asyncio
import json
import os
import statistics
import sys
import time
from collections.abc import Awaitable
from pathlib import Path

from bench.report import Row, run_part
from kubewire.version import VERSION
from lab.kubeadm import KubeadmCluster, KubeadmNode, Router, images, missing, registry, start_kubeadm_cluster
from lab.processes import eventually
from lab.script import ProgressLog

_RATE, _LEAST_SHARE = 10_000_000, 0.8
_QUEUE = "1s"
_FILE_BYTES = 25_000_000
_MOST_ADDED_SECONDS = 0.25
_MOST_IDLE = 0.2
_PORT = 30279
_BUNDLE = f"yurthub-{VERSION}-linux-amd64"
_RENEWS = """
import asyncio, pathlib, time
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import load_kubeconfig

async def renew():
    client = ApiClient.from_files(lambda: load_kubeconfig(pathlib.Path("/etc/yurthub/kubelet.conf")), "bench")
    lease = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/till"
    while not pathlib.Path("/run/stop").exists():
        began, patch = time.time(), {"spec": {"renewTime": time.strftime("%FT%T.000000Z", time.gmtime())}}
        await client.call("PATCH", lease, patch)
        print(began, time.time() - began)
        await asyncio.sleep(0.25)
    await client.close()

asyncio.run(renew())
"""


async def _give_pods_a_network(node: KubeadmNode, subnet: str) -> None:
    bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": subnet}}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    await node.machine.write("/etc/cni/net.d/10-pods.conflist", json.dumps(network))


async def _set_up(cluster: KubeadmCluster, release: Path) -> tuple[Router, KubeadmNode]:
    await _give_pods_a_network(cluster.cloud, "10.244.0.0/24")
    router = await cluster.add_site()
    till = await cluster.add_machine("till", router, 10)
    await _give_pods_a_network(till, "10.244.1.0/24")
    await cluster.join(till)
    await cluster.sh(f"""
        skopeo copy --all oci-archive:{release}/yurthub-{VERSION}-image.tar docker://{registry.HOST}/yurthub:{VERSION}
        helm install yurthub {release}/yurthub-{VERSION}.tgz -n yurthub-system --create-namespace --wait \\
          --set image.repository={registry.HOST}/yurthub,tunnel.enabled=true
        kubectl run till --image {images.TOOLS} && kubectl wait pod till --for condition=Ready --timeout 2m
        head -c {_FILE_BYTES} /dev/urandom > large
    """)
    for node, command in ((till, "yurthub install"), (cluster.cloud, "pool-coordinator egress install")):
        node.copy(release / f"{_BUNDLE}.tar.gz")
        await node.sh(f"tar xzf {_BUNDLE}.tar.gz; {_BUNDLE}/bin/{command}")

    async def is_reached() -> bool:
        return not (await cluster.run("kubectl exec till -- true")).code

    await eventually(is_reached, "the tunnel", 180, longest_pause=1)
    for interface in ("switch", "eth0"):
        limit = ("tbf", "rate", _RATE, "burst", "16kb", "latency", _QUEUE)
        await router.run("tc", "qdisc", "replace", "dev", interface, "root", *limit)
    return router, till


async def _timed(work: Awaitable[object]) -> tuple[float, float]:
    began = time.time()
    await work
    return began, time.time()


async def _copies(cluster: KubeadmCluster, till: KubeadmNode) -> list[Row]:
    """The plain download shows what a renewal meets when only TCP bounds what is in flight."""
    await till.machine.write("/run/renew.py", _RENEWS)
    cluster.cloud.copy(cluster.folder / "large")
    await cluster.cloud.sh("systemd-run busybox httpd -f -p 8080 -h $HOME")
    async with asyncio.TaskGroup() as tasks:
        renewing = tasks.create_task(till.sh(f"{_BUNDLE}/python/bin/python3 /run/renew.py"))
        await asyncio.sleep(5)
        quiet = await _timed(asyncio.sleep(15))
        copies = {
            "`kubectl cp` to the pod": await _timed(cluster.sh("kubectl cp large till:/tmp/large")),
            "`kubectl cp` from the pod": await _timed(cluster.sh("kubectl cp till:/tmp/large back")),
        }
        plain = await _timed(till.sh(f"busybox wget -qO /dev/null http://{cluster.cloud.addresses[0]}:8080/large"))
        await till.sh("touch /run/stop")
    await cluster.sh("cmp large back")
    renewals = [tuple(map(float, line.split())) for line in renewing.result().splitlines()]

    def during(span: tuple[float, float]) -> tuple[float, str]:
        took = [seconds for began, seconds in renewals if span[0] <= began <= span[1]]
        p95 = statistics.quantiles(took, n=20, method="inclusive")[-1]
        return p95, ", ".join(f"{each * 1000:.0f}" for each in (statistics.median(took), p95, max(took))) + " ms"

    usual, shown = during(quiet)
    rows = [Row("A Lease renewal on the quiet link: median, p95, slowest", shown)]
    for name, span in (copies | {"A plain download, for comparison": plain}).items():
        rate, (p95, shown), has_target = _FILE_BYTES * 8 / (span[1] - span[0]), during(span), name in copies
        least, most = _LEAST_SHARE * _RATE, usual + _MOST_ADDED_SECONDS
        rows += [
            Row(name, f"{rate / 1e6:.2f} Mbit/s", f"{least / 1e6:g} Mbit/s" * has_target, rate >= least * has_target),
            Row(
                "  a renewal meanwhile", shown, f"p95 {most * 1000:.0f} ms" * has_target, p95 <= most or not has_target
            ),
        ]
    return rows


async def _idle(cluster: KubeadmCluster, router: Router, minutes: float) -> list[Row]:
    """Counts the IP bytes that the router forwards to and from the gateway's port."""
    await asyncio.sleep(10)  # for the last stream to close
    await router.run(
        "nft", "; ".join(f"add rule inet router link tcp {it} {_PORT} counter" for it in ("sport", "dport"))
    )
    await asyncio.sleep(minutes * 60)
    listed = json.loads(await router.run("nft", "--json", "list chain inet router link"))["nftables"]
    counted = sum(each["rule"]["expr"][-1]["counter"]["bytes"] for each in listed if "rule" in each)
    daily, works = counted / minutes * 1440 / 1e6, not (await cluster.run("kubectl exec till -- true")).code
    return [
        Row("IP bytes of the idle tunnel", f"{daily:.3f} MB a day", f"{_MOST_IDLE} MB a day", 0 < daily <= _MOST_IDLE),
        Row("  it still worked", str(works), "True", works),
    ]


async def measure(folder: Path, log: ProgressLog, minutes: float = 10) -> list[Row]:
    release, etcd = Path(__file__).parent.parent / "dist", os.environ.get("YURTHUB_TEST_ETCD", "")
    lacking = missing() + ([] if etcd else ["etcd 3.5 in YURTHUB_TEST_ETCD"])
    if lacking := lacking + ([] if (release / f"yurthub-{VERSION}-image.tar").exists() else ["`make release`"]):
        return [Row("The tunnel", f"needs {'; '.join(lacking)}", met=False)]
    folder.chmod(0o755)
    log.say("Setting up a kubeadm cluster with one node behind NAT")
    async with start_kubeadm_cluster(folder, Path(etcd)) as cluster:
        router, till = await _set_up(cluster, release)
        log.say(f"Copying {_FILE_BYTES / 1e6:g} MB each way")
        rows = await _copies(cluster, till)
        log.say(f"Counting for {minutes:g} minutes")
        return rows + await _idle(cluster, router, minutes)


if __name__ == "__main__":
    sys.exit(run_part(lambda folder, log: measure(folder, log, *map(float, sys.argv[1:2]))))
