"""When a connection that only waits for events is pinged, and how soon its death is noticed. On virtual time."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from kubewire.client.dial import Endpoint, Traffic
from kubewire.client.messages import Request
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import LinkError
from kubewire.pki.tls import client_context
from kubewire.runtime.tasks import TaskOwner, now
from lab.cluster import Cluster
from lab.relay import Relay
from tests.robustness.http2_server import Connection
from tests.support.virtual_time import run_on_virtual_time

PING = 17
WATCH, UNANSWERED = Request("GET", "/watch"), Request("POST", "/slow")


@asynccontextmanager
async def quiet_server(folder, *, renewing):
    """Yields a session, and its link to a server that never ends a reply. Renewals come as late as kubelet's can."""

    async def answer(stream):
        if stream.headers[":path"] != UNANSWERED.target:
            stream.start(200)
        await asyncio.Future()

    async def renew():
        while True:
            traffic.vouched_at = now()
            await asyncio.sleep(10.4)

    async with AsyncExitStack() as stack:
        tasks, traffic, tls = TaskOwner(), Traffic(), Cluster(folder, stack).server_tls()
        tls.set_alpn_protocols(["h2"])
        server = await asyncio.start_server(
            lambda *streams: tasks.spawn(Connection(*streams, answer).serve()), "127.0.0.1", 0, ssl=tls
        )
        stack.callback(server.close)
        await (link := Relay(server.sockets[0].getsockname()[1])).restore()
        route = Route([Endpoint("127.0.0.1", link.port)], lambda: client_context(None, None, verify=False))
        session = Session(route, Timeouts(), traffic)
        for closing in (tasks.close, link.cut, session.close):
            stack.push_async_callback(closing)
        renewals = tasks.spawn(renew()) if renewing else None
        yield SimpleNamespace(session=session, link=link, traffic=traffic, renewals=renewals, tasks=tasks)


@pytest.mark.parametrize(("renewing", "pings"), [(False, 60), (True, 10)])
def test_renewals_take_the_place_of_most_pings(tmp_path, renewing, pings):
    async def run():
        async with quiet_server(tmp_path, renewing=renewing) as it:
            with await it.session.send(WATCH):
                before = it.traffic.sent
                await asyncio.sleep(602)
                return it.traffic.sent - before

    assert run_on_virtual_time(run()) == pings * PING


@pytest.mark.parametrize(("dead", "seconds"), [("the link", 17), ("a connection in use", 17), ("a quiet one", 61)])
def test_what_is_dead_is_noticed(tmp_path, dead, seconds):
    async def run():
        async with quiet_server(tmp_path, renewing=True) as it:
            with await it.session.send(WATCH) as watch:
                began = now()
                it.link.stall()
                if dead == "the link":
                    it.renewals.cancel()
                with pytest.raises(LinkError, match="no answer to a PING"):
                    await (it.session.send(Request("POST", "/")) if dead == "a connection in use" else watch.read())
                return now() - began

    assert 16 <= run_on_virtual_time(run()) < seconds + 0.1


def test_a_request_is_not_left_waiting_because_other_bytes_came_after_it(tmp_path):
    async def run():
        async with quiet_server(tmp_path, renewing=True) as it:
            waiting = it.tasks.spawn(it.session.send(UNANSWERED))
            await asyncio.sleep(1)
            with await it.session.send(WATCH):
                began = now()
                it.link.stall()
                with pytest.raises(LinkError, match="no answer to a PING"):
                    await waiting
                return now() - began

    assert run_on_virtual_time(run()) < 17.1


@pytest.mark.parametrize("timeout", [12, 35, 50])
def test_a_proxy_that_drops_idle_connections_does_so_only_twice(tmp_path, timeout):
    async def run():
        async with quiet_server(tmp_path, renewing=True) as it:
            for _ in range(4):
                with await it.session.send(WATCH):
                    began = now()
                    while now() < began + 600 and now() - it.traffic.last_received_at < timeout:
                        await asyncio.sleep(1)
                    if now() >= began + 600:
                        break
                    await it.link.reset()
                    await asyncio.sleep(0.1)
            return it.link.connections

    assert run_on_virtual_time(run()) == 3


def test_resets_of_connections_that_had_survived_longer_silences_bring_no_more_pings(tmp_path):
    async def run():
        async with quiet_server(tmp_path, renewing=True) as it:
            for _ in range(2):
                with await it.session.send(WATCH):
                    await asyncio.sleep(40)
                    with await it.session.send(WATCH):
                        await asyncio.sleep(20)
                        await it.link.reset()
                        await asyncio.sleep(0.1)
            with await it.session.send(WATCH):
                before = it.traffic.sent
                await asyncio.sleep(602)
                return it.traffic.sent - before

    assert run_on_virtual_time(run()) == 10 * PING
