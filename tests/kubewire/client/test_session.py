"""A session whose route changes."""

import asyncio
import socket

import pytest

from kubewire.client.dial import Endpoint
from kubewire.client.messages import Request
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import LinkError
from kubewire.pki.tls import client_context


def route_to(listener):
    return Route([Endpoint(*listener.getsockname())], lambda: client_context(None, None, verify=False))


async def test_a_dial_that_hangs_on_the_old_route_is_made_again_on_the_new():
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        silent.setblocking(False)
        session = Session(route_to(silent), Timeouts(dial=3600))

        async def send():
            with pytest.raises(LinkError, match=f":{refusing.getsockname()[1]}: Connection refused"):
                await session.send(Request("GET", "/", []))

        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(send())
            with (await asyncio.get_running_loop().sock_accept(silent))[0]:
                session.reroute(route_to(refusing))
                await sending
        await session.close()
