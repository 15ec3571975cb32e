"""Finds the pods that were given the hub's address as the apiserver's. They keep it until they restart."""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.runtime.documents import read_text
from yurthub.cli.install import configuration, layout


def dependants() -> list[str]:
    try:
        address = configuration.settings_in(read_text(layout.CONFIG)).pods_address
    except ConfigError:
        return []
    return pods_that_use(address, Path("/proc"), socket.gethostname()) if address else []


def pods_that_use(address: str, processes: Path, machine: str) -> list[str]:
    """Describes each pod whose processes have that KUBERNETES_SERVICE_HOST, by its host name and its programs.

    The host name is the pod's name, except with hostNetwork, where it is `machine`.
    """
    found: dict[str, set[str]] = {}
    for process in processes.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            entries = (process / "environ").read_text(errors="replace").split("\0")
            variables = dict(each.partition("=")[::2] for each in entries)
            if variables.get("KUBERNETES_SERVICE_HOST") == address:
                program = (process / "comm").read_text(errors="replace").strip()
                name = variables.get("HOSTNAME", "?")
                found.setdefault("those with hostNetwork" if name == machine else name[:63], set()).add(program)
    return [f"{name} ({', '.join(sorted(programs))})" for name, programs in sorted(found.items())]
