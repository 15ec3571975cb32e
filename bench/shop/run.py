"""Measures one contender. `python -m bench.shop` runs this once for each: CONTENDER FOLDER IDLE_MINUTES PART..."""

from __future__ import annotations

import asyncio
import sys
import time
from pathlib import Path

from bench.shop import clients, figures, openyurt, our_hubs
from bench.shop.contenders import ETCD, FLANNEL, OPENYURT, Contender, named_program
from bench.shop.parts import Day
from bench.shop.site import APPLICATION, Site, price_list, start_site, until
from bench.shop.workload import SETTLING_SECONDS, Part
from lab.processes import run
from lab.script import ProgressLog, run_script
from release.bundle import SOURCE

_ORDER = (Part.RELEASE, Part.CONFIGURATION, Part.ENDPOINTS, Part.NODES, Part.IDLE)
"""From the part that what remains of the start disturbs least, to the one that it would disturb most."""
_QUIET_SECONDS, _QUIET_BYTES = 10, 100_000


async def _install(site: Site, contender: Contender) -> None:
    if contender is Contender.DIRECT:
        await site.start_dns()
    elif contender is Contender.OPENYURT:
        program = named_program(OPENYURT)
        assert program
        await openyurt.install(site, program)
    else:
        await our_hubs.install(site, gateway=contender is Contender.GATEWAY)


async def _check(site: Site, contender: Contender) -> None:
    """Fails unless the contender is the one that its column names."""
    if contender is Contender.DIRECT:
        return
    await clients.use_hubs(site)
    if contender is Contender.OPENYURT:
        await openyurt.check(site)
    else:
        await our_hubs.check(site, gateway=contender is Contender.GATEWAY)


async def _settle(site: Site) -> None:
    async def is_quiet() -> bool:
        before = await site.meter.read()
        await asyncio.sleep(_QUIET_SECONDS)
        return (await site.meter.read() - before).total() < _QUIET_BYTES

    await until(is_quiet, "the link to fall quiet")


async def _open_shop(site: Site, contender: Contender) -> None:
    filtered = contender is not Contender.DIRECT
    await _install(site, contender)
    await site.start_application()
    await site.all_run("kube-proxy", "coredns", APPLICATION)
    # With no hub, this keeps a Service's traffic in the site. kube-proxy still reads every slice.
    await site.endpoints.create("Cluster" if filtered else "Local")
    await clients.have_endpoints(site, site.endpoints.services[-1], filtered)
    await clients.have_prices(site, price_list())
    await _check(site, contender)


async def measure(folder: Path, contender: Contender, out: Path, idle_minutes: float, parts: list[Part]) -> bool:
    log, etcd, flannel = ProgressLog(), named_program(ETCD), named_program(FLANNEL)
    assert etcd
    commit = (await run("git", "-C", SOURCE, "describe", "--always", "--dirty")).out.strip() or "unknown"
    folder.chmod(0o755)
    log.say(f"{contender.label}: setting up a cluster")
    async with start_site(folder, etcd, flannel) as site:
        log.say(f"{contender.label}: setting up the site")
        await _open_shop(site, contender)
        day = Day(site, contender is not Contender.DIRECT, idle_minutes)
        settled = time.monotonic() + SETTLING_SECONDS - _QUIET_SECONDS
        for part in sorted(parts, key=_ORDER.index):
            if part is Part.IDLE:
                await asyncio.sleep(settled - time.monotonic())
            await _settle(site)
            sample = await day.measure(part)
            await _check(site, contender)
            figures.save(out, contender, part, figures.Measured(sample, commit, bool(flannel)))
            log.say(f"{contender.label}: {part} took {sample.total:,} bytes in {sample.seconds:.0f} s")
    return True


if __name__ == "__main__":
    name, out, minutes, *chosen = sys.argv[1:]
    sys.exit(run_script(lambda it: measure(it, Contender(name), Path(out), float(minutes), list(map(Part, chosen)))))
