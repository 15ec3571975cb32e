"""Runs a sample of each part of the day, and counts the link from its first write until the site has all of it."""

from __future__ import annotations

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from bench.shop import clients, workload
from bench.shop.figures import Sample
from bench.shop.other_sites import NODES
from bench.shop.site import APPLICATION, CONFIG_MAP, Site, config_map, price_list
from bench.shop.workload import LEASE_SECONDS, SEED, STATUS_SECONDS, Part

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_TAIL_SECONDS = 2
"""For the last acknowledgements."""
_NODE_STATUS_SECONDS = 15
"""Within this, kubelet reports what has changed on its node, such as a new image."""
_LEAST_RENEWALS = 0.9


class Day:
    """Has a method for each part. Each returns the number of events in its sample."""

    def __init__(self, site: Site, filtered: bool, idle_minutes: float) -> None:
        self._site, self._filtered, self._idle_seconds = site, filtered, idle_minutes * 60

    async def measure(self, part: Part) -> Sample:
        site, restarts = self._site, await self._restarts()
        work: Callable[[], Awaitable[int]] = getattr(self, f"_{part}")
        if part is Part.NODES:
            await self._report_nodes(5)  # a stream's first events cost more than the 142,560th
            await asyncio.sleep(_TAIL_SECONDS)
        position, before, began = site.audit.position(), await site.meter.read(), time.monotonic()
        events = await work()
        await asyncio.sleep(_TAIL_SECONDS)
        counted, seconds = await site.meter.read() - before, time.monotonic() - began
        by_connection: Counter[str] = Counter()
        by_node: Counter[str] = Counter()
        for (connection, node), count in counted.items():
            by_connection[connection] += count
            by_node[node] += count
        sample = Sample(seconds, events, dict(by_connection), dict(by_node), site.audit.count(position))
        if restarted := await self._restarts() - restarts:
            raise RuntimeError(f"these restarted while the link was counted: {', '.join(restarted)}")
        if part is Part.NODES:
            await clients.lists_nodes(site)
        if part is Part.IDLE:  # the watches must still work
            await self._replace_pod(site.endpoints.services[0], site.nodes[-1].name)
        return sample

    async def _restarts(self) -> Counter[str]:
        pods = [(it["metadata"]["name"], it["status"].get("containerStatuses", ())) for it in await self._site.pods()]
        return Counter({name: sum(each["restartCount"] for each in containers) for name, containers in pods})

    async def _idle(self) -> int:
        site, ends = self._site, time.monotonic() + self._idle_seconds - _TAIL_SECONDS
        renewals: dict[str, set[str]] = {each.name: set() for each in site.nodes}
        reported = await self._last_reports()
        while (left := ends - time.monotonic()) > 0:
            for lease in (await site.admin.read(_LEASES))["items"]:
                renewals.get(lease["metadata"]["name"], set()).add(lease["spec"]["renewTime"])
            await asyncio.sleep(min(left, LEASE_SECONDS / 4))
        least = int(_LEAST_RENEWALS * self._idle_seconds / LEASE_SECONDS)
        if few := {name: len(times) for name, times in renewals.items() if len(times) < least}:
            raise RuntimeError(f"each Lease should have been renewed {least} times or more, but the cloud saw {few}")
        if self._idle_seconds >= 2 * STATUS_SECONDS and (silent := reported & await self._last_reports()):
            raise RuntimeError(f"the cloud has had no status from these nodes since: {sorted(silent)}")
        return 0

    async def _last_reports(self) -> set[tuple[str, str]]:
        nodes = [(it.name, await self._site.admin.read(f"{NODES}/{it.name}")) for it in self._site.nodes]
        conditions = [(name, each) for name, node in nodes for each in node["status"]["conditions"]]
        return {(name, each["lastHeartbeatTime"]) for name, each in conditions if each["type"] == "Ready"}

    async def _endpoints(self) -> int:
        """The site's own pod is the last, so the check of it also waits for all the updates before it."""
        site, source = self._site, random.Random(SEED)
        nodes = [*source.sample(site.others.names, workload.REPLACED_PODS - 1), source.choice(site.nodes).name]
        return sum([await self._replace_pod(source.choice(site.endpoints.services), each) for each in nodes])

    async def _replace_pod(self, service: str, node: str) -> int:
        updates = 0
        async for _ in self._site.endpoints.replace_pod(service, node):
            updates += 1
            await asyncio.sleep(workload.UPDATE_GAP_SECONDS)
            if node not in self._site.others.pod_ranges:
                await clients.have_endpoints(self._site, service, self._filtered)
        return updates

    async def _nodes(self) -> int:
        """flannel ignores a report, so the last event is one that it must act on."""
        others = self._site.others
        await self._report_nodes(workload.NODE_REPORTS - 1)
        await clients.have_neighbour(self._site, await others.change_mac(others.sample(1)[0]))
        return workload.NODE_REPORTS

    async def _report_nodes(self, count: int) -> None:
        """At the real rate. After a delay it does not catch up, so that reports never share a packet."""
        for name in self._site.others.sample(count):
            due = time.monotonic() + STATUS_SECONDS / workload.OTHER_NODES
            await self._site.others.report(name, time.time())
            await asyncio.sleep(max(due - time.monotonic(), workload.UPDATE_GAP_SECONDS))

    async def _configuration(self) -> int:
        lines, source = price_list(), random.Random(SEED)
        for number in source.sample(range(len(lines)), workload.EDITS):
            code, name, price, tax = lines[number].split(",")
            lines[number] = f"{code},{name},{(int(price) + 10) % 10**5:05},{tax}"
            await self._site.admin.write("PUT", CONFIG_MAP, config_map(lines))
            await clients.have_prices(self._site, lines)
        return workload.EDITS

    async def _release(self) -> int:
        site, content = self._site, random.Random(SEED).randbytes(workload.LAYER_BYTES)
        (file := site.cluster.folder / "release.bin").write_bytes(content)
        image = await site.cluster.images.push(f"{APPLICATION}:2", {"/release.bin": file})
        await site.cluster.sh(f"kubectl set image daemonset/{APPLICATION} {APPLICATION}={image}")
        await clients.have_file(site, "/release.bin", content)
        await site.all_run(APPLICATION)
        await asyncio.sleep(_NODE_STATUS_SECONDS)
        return 1
