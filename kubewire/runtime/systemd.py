"""A service's side of systemd's protocols: readiness, the watchdog, inherited sockets and the journal.

Under any other supervisor, or none, all of it does nothing.
"""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import sys
from contextlib import suppress
from functools import cache

_FIRST_DESCRIPTOR = 3
_FEEDS_PER_PERIOD = 4


def notify(*assignments: str) -> None:
    """Sends a message to systemd, as sd_notify(3) does. It never blocks, and drops a message that cannot be sent."""
    address = os.environ.get("NOTIFY_SOCKET", "")
    if not address.startswith(("/", "@")):
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        sender.sendto("\n".join(assignments).encode(), "\0" + address[1:] if address[0] == "@" else address)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else 0


def watchdog_seconds() -> float:
    """Returns the watchdog's period, or 0 if no watchdog expects this process."""
    return _number("WATCHDOG_USEC") / 1e6 if _number("WATCHDOG_PID") in (0, os.getpid()) else 0


async def feed_watchdog(period: float) -> None:
    """Pings systemd's watchdog from the event loop. A thread would go on pinging while the loop hangs."""
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(period / _FEEDS_PER_PERIOD)


@cache
def _inherited() -> list[socket.socket]:
    count = _number("LISTEN_FDS") if _number("LISTEN_PID") == os.getpid() else 0
    found = []
    for descriptor in range(_FIRST_DESCRIPTOR, _FIRST_DESCRIPTOR + count):
        with suppress(OSError):  # a unit can also pass files
            os.set_inheritable(descriptor, False)
            found.append(socket.socket(fileno=descriptor))
    return found


def inherited_listeners(port: int) -> dict[str, socket.socket]:
    """The TCP sockets on this port that a socket unit passed, by address. They must stay open: use a duplicate."""
    return {
        str(ipaddress.ip_address(each.getsockname()[0])): each
        for each in _inherited()
        if each.family in (socket.AF_INET, socket.AF_INET6)
        and each.type == socket.SOCK_STREAM
        and each.getsockname()[1] == port
    }


def inherited_unix_listener(path: str) -> socket.socket | None:
    """The Unix socket at this path that a socket unit passed. It must stay open: use a duplicate."""
    return next((each for each in _inherited() if each.family == socket.AF_UNIX and each.getsockname() == path), None)


def logs_to_journal() -> bool:
    """Whether standard error is connected to the journal.

    That JOURNAL_STREAM is set does not show it: programs whose output goes elsewhere inherit the variable too.
    """
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
