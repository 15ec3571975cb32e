"""Measures the delay that a proxy adds to a GET which it passes on, and the CPU that it spends on it.

`python -m bench.gets [--peer NAME=COMMAND]`. The apiserver and all proxies take turns, so they meet the same noise.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from bench import load
from bench.contenders import ALONE, Contender, parse_peers
from bench.report import Row, run_part
from lab.cluster import start_cluster
from lab.script import ProgressLog
from lab.usage import cpu_seconds

_ROUNDS, _GETS = 5, 500
_MOST_TIMES = 2


async def _measure(peers: Sequence[Contender], folder: Path, _log: ProgressLog) -> list[Row]:
    contenders = [ALONE, *peers]
    async with start_cluster(folder) as cluster, AsyncExitStack() as stack:
        await load.allow_proxied(cluster)
        servers = [
            (await stack.enter_async_context(each.nodes(cluster, 1, linked=False))).servers[0] for each in contenders
        ]
        cloud, apis = cluster.client(cluster.node_identity("direct")), [each.api for each in servers]
        await load.added_to_get(cloud, apis, _GETS)  # to warm up
        before = [cpu_seconds(each.process.pid) for each in servers]
        rounds = [await load.added_to_get(cloud, apis, _GETS) for _ in range(_ROUNDS)]
        spent = [cpu_seconds(each.process.pid) - it for each, it in zip(servers, before, strict=True)]
    rows = []
    for place, contender in enumerate(contenders):
        added = [each[place] * 1e3 for each in rounds]
        figure = f"{statistics.median(added):.2f} ({min(added):.2f} to {max(added):.2f})"
        rows.append(Row(f"{contender.name}: delay added to a GET, p50 (ms)", figure))
        rows.append(Row("  CPU for each (ms)", f"{spent[place] / _ROUNDS / _GETS * 1e3:.2f}"))
        if contender is not ALONE:
            times = statistics.median(each[0] / each[place] for each in rounds)
            rows.append(
                Row("  a hub's delay against it", f"{times:.2f} x", f"{_MOST_TIMES} x", 0 < times <= _MOST_TIMES)
            )
    return rows


if __name__ == "__main__":
    sys.exit(run_part(partial(_measure, parse_peers(__doc__))))
