"""When a download gives up its connection for one with a larger window."""

import asyncio

from kubewire.client.dial import Traffic
from kubewire.client.messages import make_headers
from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually
from yurthub.images import window
from yurthub.images.connections import Connections
from yurthub.images.hosts import Tls

SENT = 8 * 2**20


async def test_a_fast_download_keeps_its_connection_until_it_has_read_what_has_crossed_the_link(monkeypatch):
    monkeypatch.setattr(window, "QUEUE_SECONDS", 0.01)
    monkeypatch.setattr(window, "next_window", lambda *_: window.LARGEST)
    writers, reasons, tasks = [], [], TaskOwner()

    async def send_half(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writers.append(writer)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (2 * SENT, bytes(SENT)))

    async with await asyncio.start_server(send_half, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        connections = Connections({}, Traffic(), lambda: False)
        reply, connection = await connections.send(
            connections.way(url, Tls(), "127.0.0.1"), "GET", url, make_headers({})
        )
        connection.way = connection.way._replace(scaled=False)
        with reply:
            await eventually(lambda: not connection.channel._writer.transport.is_reading(), "the buffers to fill")
            await eventually(lambda: connection.unread > window.FIRST, "bytes to wait in the kernel")
            tasks.spawn(connections.pace(connection, lambda: reasons.append("fast")))
            await eventually(lambda: connections.is_fast, "the link to count as fast")
            assert not reasons

            chunks, received = reply.chunks(), 0
            while received < SENT:
                received += len(await anext(chunks))
            await eventually(lambda: reasons, "the download to ask for another connection")
            await tasks.close()
        writers[0].close()
