"""`make demo-failover`: with no cloud, a standby takes over from an active pod whose node has lost its power."""

from __future__ import annotations

import sys
import time
from pathlib import Path

from lab.failover import APP, LEASE_SECONDS, Pair, open_pair
from lab.node import Node, missing
from lab.processes import eventually
from lab.programs import program
from lab.script import ProgressLog, run_script

_BOUND = LEASE_SECONDS + 10


async def _fail_over(pair: Pair, active: Node, standby: Node, caller: Node, log: ProgressLog) -> bool:
    await active.hub.cache_saved()
    began = time.monotonic()
    await active.power_off()
    took = await pair.answers_from(standby, caller) - began
    log.say(f"  after {took:.1f} s the Service answers from {standby.name}; the bound is {_BOUND} s")
    return took <= _BOUND


async def _outage(pair: Pair, log: ProgressLog) -> bool:
    say, host = log.say, await pair.formed()
    other, caller = (each for each in pair.nodes if each is not host)
    say(f"  each node runs a coordinator and an etcd, and the hubs use the coordinator on {host.name}")
    say(f"Starting a pair on client-go's leader election. Its Lease default/{APP} lives in the site")
    await pair.start_pod(other)
    await pair.answers_from(other, caller)
    await pair.start_pod(host)
    say(f"  {caller.name} calls the Service, and {other.name} answers; {host.name} stands by")

    say("The link to the cloud is cut")
    for node in pair.nodes:
        await node.hub.link.cut()

    async def offline() -> bool:
        return not any([await each.hub.reaches_cloud() for each in pair.nodes])

    await eventually(offline, "the hubs to miss the cloud")
    await pair.answers_from(other, caller)
    say(f"  {other.name} still answers")

    say(f"{other.name}, the active one's node, loses its power")
    first = await _fail_over(pair, other, host, caller, log)
    say(f"{other.name} boots, still with no cloud")
    await other.power_on()
    await pair.formed()
    await pair.asks_for_the_lease(other)
    say("  its etcd votes again, and its pod stands by")

    say(f"{host.name}, which now runs both the active one and the coordinator in use, loses its power")
    second = await _fail_over(pair, host, other, caller, log)
    in_cloud = await pair.site.cluster.admin.get(f"/apis/coordination.k8s.io/v1/namespaces/default/leases/{APP}")
    say(f"The cloud has never seen the Lease: it answers {in_cloud.status}")
    return first and second and in_cloud.status == 404


async def _demo(folder: Path) -> bool:
    if lacking := missing():
        print("This demo runs real nodes, which need:", *lacking, sep="\n  ", file=sys.stderr)
        return False
    await program("kubelet")
    log = ProgressLog()
    log.say("Starting a cloud with the chart, and a site of three real nodes")
    async with open_pair(folder) as pair:
        held = await _outage(pair, log)
    log.say("Every process has been stopped")
    return held


if __name__ == "__main__":
    sys.exit(run_script(_demo))
