"""Measures the memory that a hub spends on twelve clients that open a watch of 20 MB of ConfigMaps and read nothing.

`python -m bench.stalled [FOLDER]` measures the programs in that folder, by default those beside this Python.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from pathlib import Path

from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.script import ProgressLog
from lab.site import Hub, start_site
from lab.stalling import stalled_watch
from lab.usage import memory, peak_memory

_WATCHERS, _MAPS, _MAP_SIZE, _MOST_MB = 12, 40, 500_000, 60
_SECONDS = 15
_PATH = "/api/v1/namespaces/default/configmaps"
_STREAMED = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
_WATCHES = {"plain": "watch=1&resourceVersion=0", "sendInitialEvents": _STREAMED}


async def _added(hub: Hub, query: str, tokens: list[str]) -> tuple[float, float]:
    """Returns the megabytes that the stalled watches added to the hub, at the end and at the peak."""
    before = memory(hub.process.pid)
    async with contextlib.AsyncExitStack() as stack:
        for token in tokens:
            headers = {"Authorization": f"Bearer {token}"}
            last = await stack.enter_async_context(stalled_watch(hub.proxy_port, f"{_PATH}?{query}", headers))
        await asyncio.sleep(_SECONDS)
        added = memory(hub.process.pid) - before, peak_memory(hub.process.pid) - before
        await last.readexactly(_MAP_SIZE)  # a watch that had nothing to send would prove nothing
    return added


async def _measure(folder: Path, _log: ProgressLog) -> list[Row]:
    if not (etcd := os.environ.get("YURTHUB_TEST_ETCD")):
        return [Row("sendInitialEvents needs etcd 3.5 or later in YURTHUB_TEST_ETCD", "not measured", met=False)]
    programs, rows = Path(sys.argv[1]) if sys.argv[1:] else None, list[Row]()
    async with start_cluster(folder, etcd=Path(etcd)) as cluster, start_site(cluster, "stalled", programs) as site:
        admin, accounts, tokens = cluster.admin, "/api/v1/namespaces/default/serviceaccounts", []
        for number in range(_MAPS):
            data = {"a": os.urandom(_MAP_SIZE // 2).hex()}
            await admin.write("POST", _PATH, {"metadata": {"name": f"map-{number}"}, "data": data})
        for number in range(_WATCHERS):
            await admin.write("POST", accounts, {"metadata": {"name": f"reader-{number}"}})
            issued = await admin.write("POST", f"{accounts}/reader-{number}/token", {"spec": {}})
            tokens.append(issued["status"]["token"])
        binding = ("clusterrolebinding", "readers", "--clusterrole=cluster-admin", "--group=system:serviceaccounts")
        (await cluster.kubectl("create", *binding)).checked()
        for name, query in _WATCHES.items():
            for callers, used in (("one account", tokens[:1] * _WATCHERS), ("twelve accounts", tokens)):
                hub = await site.add_hub(f"h{len(rows)}")
                await hub.api.read("/version")
                at_end, peak = await _added(hub, query, used)
                await hub.process.kill()
                figure = f"{peak:.0f} ({at_end:.0f} after {_SECONDS} s)"
                rows.append(
                    Row(f"Added at the peak, {name}, {callers} (MB)", figure, f"under {_MOST_MB}", peak < _MOST_MB)
                )
    return rows


if __name__ == "__main__":
    sys.exit(run_part(_measure))
