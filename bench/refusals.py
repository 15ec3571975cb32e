"""Measures what a pod costs the link that retries a dead token ten times a second. It takes about a minute."""

from __future__ import annotations

import asyncio
import sys
from collections import Counter
from pathlib import Path

from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.processes import eventually
from lab.rollout import SLICES_PATH
from lab.script import ProgressLog
from lab.site import Hub, start_site
from lab.traffic import packet_overhead

_TRIES, _GAP_SECONDS, _MOST = 200, 0.1, 50_000
_ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"
_TOKEN_BYTES = 1200
"""That of a pod on a kubeadm cluster. The lab's own are shorter, so they get a long audience."""


async def _dead_token(hub: Hub) -> str:
    """Returns a real token whose service account has been deleted."""
    admin = hub.cluster.admin
    await admin.write("POST", _ACCOUNTS, {"metadata": {"name": hub.name}})
    audiences = ["https://kubernetes.default.svc", "x" * (_TOKEN_BYTES // 2)]
    issued = await admin.write("POST", f"{_ACCOUNTS}/{hub.name}/token", {"spec": {"audiences": audiences}})
    await admin.write("DELETE", f"{_ACCOUNTS}/{hub.name}")
    token: str = issued["status"]["token"]

    async def is_dead() -> bool:
        return (await hub.cluster.client(None).get("/version", {"Authorization": f"Bearer {token}"})).status == 401

    await eventually(is_dead, "the apiserver to refuse the token")
    return token


async def _retry(hub: Hub, what: str, target: str, counted: Counter[Hub]) -> Row:
    headers, statuses = {"Authorization": f"Bearer {await _dead_token(hub)}"}, Counter[int]()
    await eventually(hub.reaches_cloud, "the link to be up")
    before = counted[hub]
    for _ in range(_TRIES):
        reply, _ = await asyncio.gather(hub.api.get(target, headers), asyncio.sleep(_GAP_SECONDS))
        statuses[reply.status] += 1
    used = counted[hub] - before
    figure = f"{used / 1e3:.0f} KB, and {statuses[401]} of {_TRIES} got 401"
    return Row(f"20 s of retries, {what}", figure, f"{_MOST // 1000} KB", used <= _MOST and statuses[401] == _TRIES)


async def _measure(folder: Path, log: ProgressLog) -> list[Row]:
    counted = Counter[Hub]()
    async with start_cluster(folder) as cluster, start_site(cluster, "refusals") as site:

        async def start(short: str) -> Hub:
            hub = await site.make_hub(short)
            hub.link.tap = lambda: lambda _up, data: counted.update({hub: len(data) + packet_overhead(len(data))})
            await hub.start()
            return hub

        log.say("Retrying a dead token")
        cases = {"passed on": "/api/v1/namespaces/default/configmaps", "of a pool-scope resource": SLICES_PATH}
        hubs = [await start(each) for each in "ab"]
        return await asyncio.gather(*(_retry(it, *case, counted) for it, case in zip(hubs, cases.items(), strict=True)))


if __name__ == "__main__":
    sys.exit(run_part(_measure))
