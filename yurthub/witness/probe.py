"""Finds out whether a node's kubelet accepts a TCP connection. Nothing is sent on it."""

from __future__ import annotations

import asyncio
import errno
from collections.abc import Sequence

PROBE_SECONDS = 2.0
_NOT_ACCEPTED = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ETIMEDOUT)


async def accepts(addresses: Sequence[str], port: int) -> bool:
    """Whether any of the addresses accepts a connection.

    Raises OSError if none does and this machine is to blame for one, as when it has no file descriptor left.
    """
    outcomes = await asyncio.gather(*(_connect(each, port) for each in addresses))
    if None in outcomes:
        return True
    for error in outcomes:
        if error and not isinstance(error, TimeoutError) and error.errno not in _NOT_ACCEPTED:
            raise error
    return False


async def _connect(address: str, port: int) -> OSError | None:
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, address, port)
    except OSError as error:
        return error
    transport.close()
    return None
