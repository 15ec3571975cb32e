"""Lists the hub's ports, and finds other processes that listen on them."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.runtime import flags
from yurthub.cli.install import layout, units
from yurthub.cli.node import connections
from yurthub.config import Settings


@dataclass(frozen=True)
class Port:
    """An address and port that the hub listens on, with the flag that sets it."""

    flag: str
    address: str
    number: int

    def __str__(self) -> str:
        return flags.authority(self.address, self.number)


def _address(host: str, flag: str) -> str:
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    raise ConfigError(f"{flag}: a socket unit needs an IP address, and {host!r} is a name")


def of_hub(settings: Settings) -> list[Port]:
    """Returns the ports that a hub with these settings listens on. Raises ConfigError."""
    proxy = _address(settings.bind_proxy_address, "--bind-proxy-address")
    found = [
        Port("--serve-port", _address(settings.bind_address, "--bind-address"), settings.serve_port),
        Port("--proxy-port", proxy, settings.proxy_port),
    ]
    if settings.proxy_secure_port:
        for address in filter(None, (flags.reachable(proxy), settings.pods_address)):
            found.append(Port("--proxy-secure-port", address, settings.proxy_secure_port))
    return list(dict.fromkeys(found))


def _listeners(port: Port) -> Iterator[str]:
    """Yields the listening sockets that conflict with that port, as /proc/PID/fd names them."""
    wanted = ipaddress.ip_address(port.address)
    for each in connections.sockets():
        address, number = each.local
        if (
            each.listens
            and number == port.number
            and (address == wanted or address.is_unspecified or wanted.is_unspecified)
        ):
            yield each.name


def _processes_with(listener: str) -> set[int]:
    return {pid for pid in connections.processes() if listener in connections.open_files(pid)}


def processes_on(port: Port) -> set[int]:
    return {pid for listener in _listeners(port) for pid in _processes_with(listener)}


def processes_of_units() -> set[int]:
    """Returns the pids that may hold the hub's ports: the hub, and systemd (pid 1) if the socket unit is active."""
    return {units.main_pid(layout.SERVICE), int(units.is_active(layout.SOCKET))} - {0}


def conflict(port: Port, own_processes: Collection[int]) -> str:
    """Returns a sentence that names a foreign process on that port, or "" if there is none."""
    for listener in _listeners(port):
        pids = _processes_with(listener)
        if pids.isdisjoint(own_processes):
            return f"{port} ({port.flag}) is in use by {_name(max(pids)) if pids else 'a process that cannot be seen'}"
    return ""


def _name(pid: int) -> str:
    try:
        return f"{Path(f'/proc/{pid}/comm').read_text(errors='replace').strip()} (pid {pid})"
    except OSError:
        return f"pid {pid}"
