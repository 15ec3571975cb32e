"""Renews a node's Lease with the requests that kubelet makes."""

import contextlib
import time

from kubewire.codec import protobuf
from lab.api import PROTOBUF
from lab.processes import eventually

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
KUBELET = {"User-Agent": "kubelet/v1.34.3 (linux/amd64)", "Accept": f"{PROTOBUF},application/json"}


def parse_lease(body):
    return protobuf.parse("Lease", protobuf.parse("Envelope", body[4:]).raw)


class Renewer:
    """Like kubelet, it sends back the last reply with a new time, and reads the Lease again after a failure."""

    def __init__(self, api, node):
        self.api, self.node, self.path, self.latest = api, node, f"{LEASES}/{node}", None
        self.renewed = 0

    async def create(self):
        spec = {"holderIdentity": self.node, "leaseDurationSeconds": 40, "renewTime": "2026-01-01T00:00:00.000000Z"}
        (await self.api.call("POST", LEASES, {"metadata": {"name": self.node}, "spec": spec}, KUBELET)).checked()
        return self

    async def body(self, at=None, change=lambda lease: None):
        self.latest = self.latest or (await self.api.get(self.path, KUBELET)).checked().body
        envelope, lease = protobuf.parse("Envelope", self.latest[4:]), parse_lease(self.latest)
        seconds, microseconds = divmod(at or time.time_ns() // 1000, 10**6)
        lease.spec.renewTime.seconds, lease.spec.renewTime.nanos = seconds, microseconds * 1000
        change(lease)
        envelope.raw = lease.SerializeToString()
        return self.latest[:4] + envelope.SerializeToString()

    async def put(self, body, query="timeout=10s"):
        self.latest = None
        reply = await self.api.call("PUT", f"{self.path}?{query}", body, KUBELET | {"Content-Type": PROTOBUF})
        self.latest = reply.body if reply.status == 200 and "dryRun" not in query else None
        self.renewed += self.latest is not None
        return reply

    async def renew(self):
        return await self.put(await self.body())


async def renews_through_gateway(hub, renewer):
    """Renews once, and returns whether the gateway wrote that."""

    def direct():
        wanted = (f"system:node:{hub.name}", "update", "leases")
        return sum((each.user, each.verb, each.resource) == wanted for each in hub.cluster.audited())

    before = direct()
    (await renewer.renew()).checked()
    return direct() == before


async def lets_gateway_read(hub):
    """Gives the gateway a moment to read the Lease after a direct renewal. kubelet gives it ten seconds."""

    async def holds_it():
        return (await hub.status())["nodeLease"]["throughGateway"]

    with contextlib.suppress(TimeoutError):
        await eventually(holds_it, "the gateway to hold the Lease", 2)


async def until_through_gateway(hub, renewer):
    async def is_used():
        if renewer.renewed:
            await lets_gateway_read(hub)
        return await renews_through_gateway(hub, renewer)

    await eventually(is_used, "a renewal to go through the gateway")
