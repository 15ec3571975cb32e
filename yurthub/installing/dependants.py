"""Pods that were told the hub's address as the apiserver's. They keep it until they start again."""

from __future__ import annotations

import contextlib
from pathlib import Path

from kubewire.documents import read_text
from kubewire.errors import ConfigError
from yurthub.installing import configuration, layout


def dependants() -> list[str]:
    """Each as its host name, which is the pod's unless it has the node's network, and a program in it."""
    try:
        address = configuration.settings_in(read_text(layout.CONFIG)).pods_address
    except ConfigError:
        return []
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            entries = (process / "environ").read_text(errors="replace").split("\0")
            variables = dict(each.partition("=")[::2] for each in entries)
            if address and variables.get("KUBERNETES_SERVICE_HOST") == address:
                program = (process / "comm").read_text(errors="replace").strip()
                found.add(f"{variables.get('HOSTNAME', '?')[:63]} ({program})")
    return sorted(found)
