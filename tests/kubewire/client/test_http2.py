"""A session with HTTP/2 servers that behave oddly."""

import asyncio
import contextlib
import dataclasses
import ssl
from datetime import timedelta

import h2.config
import h2.connection
import h2.events
import h2.settings
import pytest
from cryptography import x509

from kubewire.client.dial import Endpoint
from kubewire.client.messages import Request
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import LinkError
from kubewire.pki.authority import Authority
from kubewire.pki.tls import client_context
from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually

MOST_STREAMS = h2.settings.SettingCodes.MAX_CONCURRENT_STREAMS
GET = Request("GET", "/", [])
ORIGIN = b"\0\0\0\x0c\0\0\0\0\0"
GOAWAY_AFTER_STREAM_1 = b"\0\0\x0b\x07\0\0\0\0\0" + b"\0\0\0\1" + b"\0\0\0\0" + b"bye"


class Server:
    """Begins a 200 for each request, and leaves its body to the test."""

    def __init__(self, most_streams):
        self.most_streams, self.greets, self.after_greeting, self.connections = most_streams, True, b"", []

    async def serve(self, reader, writer):
        state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        state.local_settings = h2.settings.Settings(False, {MOST_STREAMS: self.most_streams})
        state.initiate_connection()
        self.connections.append((state, writer))
        assert len(self.connections) < 50, "a dial loop"
        if not self.greets:
            await asyncio.Future()
        writer.write(state.data_to_send() + self.after_greeting)
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                for event in state.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        state.send_headers(event.stream_id, [(":status", "200")])
                writer.write(state.data_to_send())


@pytest.fixture
async def start(tmp_path):
    """Gives a session, and its servers by how many streams each allows."""
    issued = Authority.create("ca").issue(x509.Name.from_rfc4514_string("CN=a"), [], timedelta(days=1), serves=True)
    (tmp_path / "pem").write_bytes(b"".join(issued))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pem")
    tls.set_alpn_protocols(["h2"])
    tasks, stack = TaskOwner(), contextlib.AsyncExitStack()

    async def listen(server):
        def accept(reader, writer):
            tasks.spawn(server.serve(reader, writer)).add_done_callback(lambda _: writer.transport.abort())

        stack.callback((listener := await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls)).close)
        return Endpoint(*listener.sockets[0].getsockname())

    async def start(*limits, patience=3600):
        servers = [Server(each) for each in limits]
        route = Route([await listen(each) for each in servers], lambda: client_context(None, None, verify=False))
        stack.push_async_callback((session := Session(route, Timeouts(dial=patience))).close)
        return session, *servers

    async with stack:
        stack.push_async_callback(tasks.close)
        yield start


async def test_a_server_that_allows_no_streams_for_a_while_is_waited_for_on_one_connection(start):
    session, server = await start(0)
    async with asyncio.TaskGroup() as tasks:
        sending = [tasks.create_task(session.send(GET)) for _ in range(5)]
        await eventually(lambda: session.ping(30), "a connection")
        for _ in range(5):
            assert await session.ping(30)
        state, writer = server.connections[0]
        state.update_settings({MOST_STREAMS: 100})
        writer.write(state.data_to_send())
    assert ([each.result().status for each in sending], len(server.connections)) == ([200] * 5, 1)


async def test_a_server_that_never_allows_a_stream_is_named_and_left_for_the_next(start):
    session, closed, _ = await start(0, 100, patience=2)
    with pytest.raises(LinkError, match="it allows no requests") as failure:
        await session.send(GET)
    assert ((await session.send(GET)).status, failure.value.sent, len(closed.connections)) == (200, False, 1)


async def test_dialling_ends_when_one_connection_is_full_and_each_new_one_is_sent_away(start):
    session, server = await start(1)
    await session.send(GET)
    server.after_greeting = GOAWAY_AFTER_STREAM_1
    with pytest.raises(LinkError, match="it keeps closing new connections"):
        await session.send(GET)
    assert len(server.connections) == 4


async def test_full_connections_get_as_many_more_as_the_requests_need(start):
    session, server = await start(1)
    replies = await asyncio.gather(*(session.send(GET) for _ in range(8)))
    assert ([each.status for each in replies], len(server.connections)) == ([200] * 8, 8)


async def test_a_request_outlasts_a_change_of_certificate_while_its_connection_is_being_greeted(start):
    session, server = await start(100)
    server.greets = False
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(session.send(GET))
        await eventually(lambda: server.connections and session.local_host, "a connection")
        server.greets = True
        session.reroute(dataclasses.replace(session.route))
    assert sending.result().status == 200


@pytest.mark.parametrize("piece", [1, 7, 1000])
async def test_a_reply_goes_on_after_goaway_and_unknown_frames_however_the_bytes_are_cut(start, piece):
    session, server = await start(100)
    reply = await session.send(GET)
    state, writer = server.connections[0]
    state.send_data(1, b"before ")
    sent = state.data_to_send() + ORIGIN + GOAWAY_AFTER_STREAM_1
    state.send_data(1, b"after", end_stream=True)
    sent += state.data_to_send()
    for position in range(0, len(sent), piece):
        writer.write(sent[position : position + piece])
        await asyncio.sleep(0)
    assert (await reply.read(), session.connected) == (b"before after", False)
