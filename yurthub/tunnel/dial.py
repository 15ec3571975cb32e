"""Dials the gateway as `kubewire.client.dial.dial` would, but with TCP's keepalive off.

Its probes would cost the link more than the tunnel's own pings do, and a proxy does not count them as activity.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import ssl

from kubewire.client.dial import DIAL_ERRORS, Channel, Endpoint, Traffic, reach
from kubewire.client.session import Timeouts
from kubewire.errors import LinkError, describe
from kubewire.pki.tls import check_expiry, disable_date_check, peer_expiry
from kubewire.runtime.clock import CLOCK


async def dial_gateway(endpoint: Endpoint, context: ssl.SSLContext, traffic: Traffic) -> Channel:
    """Raises LinkError."""
    with contextlib.ExitStack() as unless_connected:
        try:
            async with asyncio.timeout(Timeouts().dial):
                reader, writer = await reach(endpoint)
                unless_connected.callback(lambda: writer.transport.abort())
                if (connected := writer.get_extra_info("socket")) is None:
                    raise ConnectionResetError("the connection was closed")
                connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
                await writer.start_tls(disable_date_check(context), server_hostname=endpoint.server_name)
            channel = Channel(reader, writer, endpoint, traffic)
            check_expiry(peer_expiry(channel.tls), CLOCK.now())
        except DIAL_ERRORS as error:
            through = endpoint.hop.name if endpoint.hop else endpoint.proxy and f"the proxy {endpoint.proxy}"
            untrusted = isinstance(error, ssl.SSLCertVerificationError) and error.verify_message
            cause = f"its certificate is not trusted: {untrusted}" if untrusted else describe(error)
            raise LinkError(f"{endpoint}{f' through {through}' if through else ''}: {cause}", sent=False) from None
        unless_connected.pop_all()
        return channel
