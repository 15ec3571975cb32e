"""A real kubelet lives on through its neighbour's link."""

import asyncio
import time
from datetime import datetime
from itertools import pairwise

import pytest

from lab import autonomy
from lab.cluster import start_cluster
from lab.node import start_lan, start_node, web_pod
from lab.processes import eventually
from lab.shop import DEFAULT
from tests.cluster.conftest import checked_site
from tests.support.needs import need_real_node

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

GRACE_SECONDS = 40
PATIENCE = 180
FIRST_NODE = "10.200.0.1"
LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"


async def test_a_kubelet_whose_link_is_cut_stays_ready_and_starts_a_pod_and_goes_not_ready_when_stopped(tmp_path):
    need_real_node()
    async with start_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        lan = await start_lan(site)
        await asyncio.gather(
            cluster.start_controllers("node-lifecycle-controller", flags=autonomy.controller_flags(GRACE_SECONDS)),
            cluster.start_scheduler(),
            site.issue_certificates("a", "b", hosts=(FIRST_NODE,)),
        )
        # Neither is given --relay-address, and the neighbour reaches the coordinator on loopback.
        embedded = f"--embed-coordinator=0.0.0.0:{site.coordinator_port}"
        neighbour = await start_node(site, "b", "--enable-relay", embedded, lan=lan, pooled=True)
        site.coordinator_url = f"https://{FIRST_NODE}:{site.coordinator_port}"
        cut = await start_node(site, "a", "--enable-relay", lan=lan, pooled=True)

        async def ready():
            conditions = (await cluster.admin.read(f"/api/v1/nodes/{cut.name}"))["status"]["conditions"]
            return next((each["status"], each["lastTransitionTime"]) for each in conditions if each["type"] == "Ready")

        async def renewed_at():
            lease = await cluster.admin.read(f"{LEASES}/{cut.name}")
            return datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp()

        async def relayed():
            status = await cut.hub.status()
            return status["cloud"]["healthy"] and status["relay"]["via"] == neighbour.name

        async def has_a_lease():
            return (await cluster.admin.get(f"{LEASES}/{cut.name}")).status == 200

        await eventually(has_a_lease, "kubelet's lease")
        addresses = [(await each.hub.status())["relay"]["address"] for each in (cut, neighbour)]
        assert addresses == [f"{cut.network.address}:10269", "*:10269"]
        before, renewals, began = await ready(), {await renewed_at()}, time.time()
        assert before[0] == "True"
        cut.hub.link.stall()  # slower to notice than a link that resets connections
        carried = cut.hub.link.bytes
        await eventually(relayed, "the relay", PATIENCE)
        print(f"relayed after {time.time() - began:.1f} s")

        pod = web_pod("newcomer", "")
        pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": cut.name}
        await cluster.admin.write("POST", f"{DEFAULT}/pods", pod)

        async def lives_on():
            renewals.add(await renewed_at())
            running = (await cluster.admin.read(f"{DEFAULT}/pods/newcomer"))["status"]["phase"] == "Running"
            return running and max(renewals) > began + GRACE_SECONDS + 10

        await eventually(lives_on, "the pod to run, and the lease to outlast the grace period", PATIENCE)
        times = sorted(renewals)
        print(f"at most {max(b - a for a, b in pairwise(times)):.1f} s between renewals")
        assert await ready() == before
        assert any(each.pod == "newcomer" and each.running for each in await cut.containers())

        await cut.programs["kubelet"].kill()
        stopped = time.time()

        async def given_up():
            return (await ready())[0] == "Unknown"

        await eventually(given_up, "the node to go NotReady", PATIENCE)
        print(f"NotReady {time.time() - stopped:.1f} s after kubelet was stopped")
        assert await relayed()
        assert cut.hub.link.bytes - carried < 65536  # what was in flight
