"""Measures what HEAD adds to an earlier commit's memory and idle link bytes, with the chart's defaults.

`python -m bench.against COMMIT [MINUTES]` runs a pool of three hubs and two coordinators of each, side by side. They
have no kubelets, whose traffic would hide a small difference.
"""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench.report import Row, run_part
from coordinator.manager.manifests import decoded
from kubewire.runtime.files import replace_file
from lab.cluster import start_cluster
from lab.joining import start_signers
from lab.manager import NAMESPACE, install_chart, invite_to, register, start_manager
from lab.processes import Daemon, eventually, free_port, run
from lab.released import unpack_release
from lab.script import ProgressLog
from lab.site import Site, start_site
from lab.usage import memory

_MOST_ADDED = 0.2
_SETTLE_SECONDS = 60
_NODES = "abc"


async def _open(site: Site) -> list[Daemon]:
    """Starts hubs that join by a token, and coordinators with the manager's certificate. Returns the coordinators."""
    cluster, secret = site.cluster, f"/api/v1/namespaces/{NAMESPACE}/secrets/pool-{site.pool}"
    for short in _NODES:
        await register(cluster, site.node_name(short), site.pool)

    async def files() -> dict[str, bytes]:
        return decoded((await cluster.admin.get(secret)).json)

    for name, content in (await eventually(files, "the manager's Secret")).items():
        replace_file(site.pki / "coordinator" / name, content)
    standby = site.make_coordinator(port := free_port(), "--data-dir", site.folder / "standby")
    await asyncio.gather(site.start_coordinator(), standby.start())
    servers, join = f"{site.coordinator_url},https://127.0.0.1:{port}", (await invite_to(cluster, site.pool)).flags
    for short in _NODES:
        await site.add_hub(short, "--coordinator-server-addr", servers, join=join)
    await site.leader()
    return [site.coordinator, standby]


def _memory(what: str, programs: Sequence[Sequence[Daemon]], share: int) -> Row:
    earlier, own = (sum(memory(it.pid) for it in each) / share for each in programs)
    return Row(f"Memory of {what}", f"{earlier:.1f} to {own:.1f} MB")


async def measure(folder: Path, log: ProgressLog, commit: str, minutes: float) -> list[Row]:
    # Both are unpacked, since a program that has to compile its source takes more memory.
    old, new = await unpack_release(folder / "earlier", commit), await unpack_release(folder / "head", "HEAD")
    async with (
        start_cluster(folder) as cluster,
        start_site(cluster, "old", old) as earlier,
        start_site(cluster, "new", new) as own,
    ):
        await asyncio.gather(start_signers(cluster), install_chart(cluster), *map(_compile, (old, new)))
        await start_manager(cluster)
        sites = earlier, own
        coordinators = await asyncio.gather(*map(_open, sites))
        await asyncio.sleep(_SETTLE_SECONDS)
        log.say(f"Counting for {minutes:g} minutes")
        began, before = time.monotonic(), [each.link_bytes for each in sites]
        await asyncio.sleep(minutes * 60)
        scale = 86400 / (time.monotonic() - began) / 1e6 / len(_NODES)
        was, now = ((each.link_bytes - count) * scale for each, count in zip(sites, before, strict=True))
        hubs = [[hub.process for hub in each.hubs] for each in sites]
        await asyncio.gather(*(each.leader() for each in sites))
        target = f"{_MOST_ADDED} MB more"
        return [
            Row("Link bytes of an idle hub", f"{was:.2f} to {now:.2f} MB a day", target, now - was <= _MOST_ADDED),
            _memory("a hub", hubs, len(_NODES)),
            _memory("a coordinator", coordinators, 2),
            _memory("the site", [[*one, *other] for one, other in zip(hubs, coordinators, strict=True)], 1),
        ]


async def _compile(commands: Path) -> None:
    (await run(sys.executable, "-m", "compileall", "-q", commands.parent)).checked()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("name the commit to compare HEAD with")
    sys.exit(run_part(lambda folder, log: measure(folder, log, sys.argv[1], float([*sys.argv, "10"][2]))))
