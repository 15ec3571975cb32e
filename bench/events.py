"""Measures the journal of Events under a flood, and what its delivery costs Lease renewals on a thin link.

Two hubs run side by side, each behind its own link of 256 kbit/s with a round trip of 50 ms, and both lose that link.
One is then sent 100,000 Events: nine in ten by one pod's account, and the rest by the node, each about another object.
When the links return, each hub renews two Leases for three minutes, so both see the same load on the machine:

- kubelet's, every 2 s plus up to 4%. That is kubelet's rule at five times its rate, for more samples.
- an application's, at random moments 1 s apart on average, which the hub cannot foresee.

The first 5 s are left out, since they hold the handshakes. The backlog must outlast the measurement.
"""

from __future__ import annotations

import asyncio
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench.report import Row, run_part
from lab.cluster import Cluster, start_cluster
from lab.processes import eventually
from lab.script import ProgressLog
from lab.site import Hub, start_site
from lab.usage import memory, peak_memory

_EVENTS, _WRITERS = 100_000, 16
_BITS_PER_SECOND, _ROUND_TRIP = 256_000, 0.05
_SECONDS, _WARM_UP = 180, 5
_JOURNAL_MIB, _LOG_MIB, _ADDED_MB = 32, 1, 15
# One Event of this size takes the link for about 35 ms, and a renewal that cannot be foreseen may queue behind one.
_KUBELET_MS, _APPLICATION_MS = 10, 50
_EVENTS_PATH = "/api/v1/namespaces/default/events"


def _event(number: int) -> dict[str, Any]:
    pod = {"kind": "Pod", "apiVersion": "v1", "namespace": "default", "name": f"till-{number}", "uid": f"{number:036}"}
    times = {"firstTimestamp": "2026-01-02T03:04:05Z", "lastTimestamp": "2026-01-02T03:04:05Z", "count": 1}
    message = f"Back-off restarting failed container web in pod till-{number}_default({number:036})"
    source = {"source": {"component": "bench", "host": "shop-a"}, "reason": "BackOff", "type": "Warning"}
    return {"metadata": {"name": f"till.{number:016x}"}, "involvedObject": pod, "message": message} | source | times


async def _account(cluster: Cluster) -> dict[str, str]:
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    await cluster.admin.write("POST", accounts, {"metadata": {"name": "app"}})
    binding = ("clusterrolebinding", "app", "--clusterrole=cluster-admin", "--serviceaccount=default:app")
    (await cluster.kubectl("create", *binding)).checked()
    issued = await cluster.admin.write("POST", f"{accounts}/app/token", {"spec": {}})
    return {"Authorization": f"Bearer {issued['status']['token']}"}


async def _flood(hub: Hub, account: dict[str, str]) -> list[Row]:
    numbers, statuses, largest = iter(range(_EVENTS)), Counter[int](), dict[str, float]()
    before, began = memory(hub.process.pid), time.monotonic()

    async def write(numbers: Iterator[int]) -> None:
        for number in numbers:
            reply = await hub.api.call("POST", _EVENTS_PATH, _event(number), account if number % 10 else {})
            statuses[reply.status] += 1
            for name in ("events.db", "events.db-wal"):
                largest[name] = max(largest.get(name, 0), (hub.folder / "cache" / name).stat().st_size / 2**20)

    await asyncio.gather(*(write(numbers) for _ in range(_WRITERS)))
    took, added = time.monotonic() - began, peak_memory(hub.process.pid) - before
    events, file, log = (await hub.status())["events"], largest["events.db"], largest["events.db-wal"]
    accounted = events["waiting"] + sum(events["dropped"].values())
    return [
        Row("Flood: answered 202; 503; seconds", f"{statuses[202]:,}; {statuses[503]:,}; {took:.0f}"),
        Row("Flood: waiting; displaced", f"{events['waiting']:,}; {events['dropped']['displaced']:,}"),
        Row("Flood: waiting or counted as dropped", f"{accounted:,}", f"{_EVENTS:,}", accounted == _EVENTS),
        Row("Flood: events.db at its largest (MiB)", f"{file:.1f}", f"at most {_JOURNAL_MIB}", file <= _JOURNAL_MIB),
        Row("Flood: its write-ahead log (MiB)", f"{log:.2f}", f"at most {_LOG_MIB}", log <= _LOG_MIB),
        Row("Flood: memory added at the peak (MB)", f"{added:.1f}", f"under {_ADDED_MB}", added < _ADDED_MB),
    ]


async def _renewals(hub: Hub, namespace: str, headers: dict[str, str], pause: Callable[[], float]) -> list[float]:
    """Returns how many milliseconds each renewal took. A renewal that fails ends the benchmark."""
    leases, taken = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases", list[float]()
    lease = await hub.cluster.admin.write("POST", leases, {"metadata": {"name": hub.name}, "spec": {}})
    start = due = time.monotonic()
    while (began := time.monotonic()) < start + _SECONDS:
        lease["metadata"].pop("managedFields", None)
        lease["spec"] = {"holderIdentity": hub.name, "leaseTransitions": len(taken), "leaseDurationSeconds": 40}
        lease["spec"]["renewTime"] = (
            f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime())}.{int(began * 1e6) % 10**6:06}Z"
        )
        lease = (await hub.api.call("PUT", f"{leases}/{hub.name}", lease, headers)).checked().json
        if began > start + _WARM_UP:
            taken.append(1000 * (time.monotonic() - began))
        due = began + pause()
        await asyncio.sleep(due - time.monotonic())
    return taken


def _compared(whose: str, loaded: list[float], idle: list[float], allowed: int) -> Iterator[Row]:
    for name, figure in (("median", statistics.median), ("p95", lambda each: statistics.quantiles(each, n=20)[-1])):
        ours, theirs = figure(loaded), figure(idle)
        measure = f"{whose} Lease, {name}, with; without the backlog (ms)"
        yield Row(measure, f"{ours:.0f}; {theirs:.0f}", f"at most {allowed} more", ours - theirs <= allowed)
    yield Row(f"{whose} Lease, slowest (ms)", f"{max(loaded):.0f} of {len(loaded)}; {max(idle):.0f} of {len(idle)}")


async def _measure(folder: Path, _log: ProgressLog) -> list[Row]:
    async with start_cluster(folder) as cluster, start_site(cluster, "shop") as site:
        hubs, account = [await site.add_hub(short) for short in "ab"], await _account(cluster)
        loaded, chance = hubs[0], random.Random(1)
        for hub in hubs:
            (await hub.api.get("/version", account)).checked()
            await hub.link.cut()
        print(f"Writing {_EVENTS:,} Events offline", flush=True)
        rows = await _flood(loaded, account)
        for hub in hubs:
            hub.link.round_trip = _ROUND_TRIP
            await hub.link.restore()
            hub.link.throttle(_BITS_PER_SECOND)
        for hub in hubs:
            await eventually(hub.reaches_cloud, "the link to be healthy")
        print(f"Renewing Leases for {_SECONDS} s", flush=True)
        carried = [hub.link.bytes for hub in hubs]
        taken = await asyncio.gather(
            *(_renewals(hub, "kube-node-lease", {}, lambda: 2 * chance.uniform(1, 1.04)) for hub in hubs),
            *(_renewals(hub, "default", account, lambda: chance.expovariate(1)) for hub in hubs),
        )
        events = (await loaded.status())["events"]
        delivered, more = events["delivered"], hubs[0].link.bytes - carried[0] - (hubs[1].link.bytes - carried[1])
        busy = bool(delivered > _SECONDS and events["waiting"])
        return [
            *rows,
            Row("Delivered; still waiting", f"{delivered:,}; {events['waiting']:,}", f"over {_SECONDS}; some", busy),
            Row("Events a second; link bytes for each", f"{delivered / _SECONDS:.1f}; {more / max(delivered, 1):,.0f}"),
            *_compared("kubelet's", taken[0], taken[1], _KUBELET_MS),
            *_compared("An application's", taken[2], taken[3], _APPLICATION_MS),
        ]


if __name__ == "__main__":
    sys.exit(run_part(_measure))
