"""Reads the `memory.*` features."""

from __future__ import annotations

import re

from nfd_agent.api.quantities import binary_quantity
from nfd_agent.features.host import Host, truth

_HUGE_PAGES = "sys/kernel/mm/hugepages"


def numa(host: Host) -> dict[str, str] | None:
    nodes = host.names("sys/bus/node/devices") or host.names("sys/devices/system/node")
    count = sum(bool(re.fullmatch(r"node[0-9]+", name)) for name in nodes)
    return {"is_numa": truth(count > 1), "node_count": str(count)} if count else None


def swap(host: Host) -> dict[str, str] | None:
    table = host.text("proc/swaps")
    return None if table is None else {"enabled": truth(table.splitlines()[1:])}


def huge_pages(host: Host) -> dict[str, str]:
    counts = {}
    for name in host.names(_HUGE_PAGES):
        size = re.fullmatch(r"hugepages-([0-9]+)kB", name)
        if size and (count := host.text(f"{_HUGE_PAGES}/{name}/nr_hugepages")):
            counts[f"hugepages-{binary_quantity(int(size[1]) * 1024)}"] = count
    return {"enabled": truth(set(counts.values()) - {"0"})} | counts


def non_volatile(host: Host) -> list[dict[str, str]]:
    folder = "sys/bus/nd/devices"
    return [{"name": name} | _readable(host, f"{folder}/{name}") for name in host.names(folder)]


def _readable(host: Host, device: str) -> dict[str, str]:
    try:
        return host.values(device, "devtype", "mode")
    except OSError:
        return host.values(device, "devtype")  # a device that is not enabled has no mode to tell
