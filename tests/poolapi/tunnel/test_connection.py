"""Two ends of a tunnel on virtual time, over a model of a link whose queue has no limit."""

import asyncio
import contextlib
import functools
import socket
from types import SimpleNamespace

import hpack
import pytest

from kubewire.client.dial import Channel, Endpoint, Traffic
from kubewire.errors import LinkError
from kubewire.runtime.tasks import TaskOwner, now
from poolapi.tunnel import connection as protocol
from poolapi.tunnel.connection import RefusedError, TunnelConnection
from poolapi.tunnel.splice import SocketEnd, splice
from tests.support.virtual_time import run_on_virtual_time

ECHO, SOURCE, DEAF, REFUSES = 1, 2, 3, 4


def on_virtual_time(test):
    return functools.wraps(test)(lambda **arguments: run_on_virtual_time(test(**arguments)))


class Wire:
    """One direction of the link. It stands in for a StreamWriter and its transport."""

    def __init__(self, bits_a_second, round_trip):
        self.reader, self.transport, self.rate, self.delay = (
            asyncio.StreamReader(),
            self,
            bits_a_second / 8,
            round_trip / 2,
        )
        self.free_at = self.longest_queue = self.carried = 0
        self.closed = self.drops = False
        self.pieces = []

    def write(self, data):
        self.longest_queue = max(self.longest_queue, self.free_at - now())
        self.free_at, self.carried = max(self.free_at, now()) + len(data) / self.rate, self.carried + len(data)
        if not self.drops:
            self.pieces.append(data)
            asyncio.get_running_loop().call_at(self.free_at + self.delay, self._arrive)

    def _arrive(self):
        self.reader.feed_data(data) if (data := self.pieces.pop(0)) else self.reader.feed_eof()

    def abort(self):
        if not self.closed:
            self.write(b"")
        self.closed = True

    def is_closing(self):
        return self.closed

    async def drain(self):
        pass

    def get_extra_info(self, _):
        return None


async def serve(stream):
    if stream.port == REFUSES:
        raise RefusedError(502, "kubelet\r\nX-Header: is \N{SNOWMAN}")
    stream.accept()
    with contextlib.suppress(LinkError):
        while stream.port == SOURCE:
            await stream.write(bytes(65536))
        while stream.port == ECHO and (data := await stream.read()):
            await stream.write(data)
        if stream.port == ECHO:
            await stream.write(b"end")
            stream.write_eof()
        else:
            await stream.until_broken()


@contextlib.asynccontextmanager
async def tunnel(bits_a_second=10e6, round_trip=0.05, serve=serve, hubs_limit=8):
    up, down, tasks = Wire(bits_a_second, round_trip), Wire(bits_a_second, round_trip), TaskOwner()
    gateway = TunnelConnection(Channel(up.reader, down, Endpoint("hub", 1), Traffic()), 8)
    hub = TunnelConnection(Channel(down.reader, up, Endpoint("gateway", 1), Traffic()), hubs_limit, serve)
    hub.keep_alive = 150
    running = [tasks.spawn(each.run()) for each in (gateway, hub)]
    try:
        yield SimpleNamespace(gateway=gateway, hub=hub, up=up, down=down, tasks=tasks, running=running)
    finally:
        await tasks.close()
    assert [each.exception() for each in running if not each.cancelled() and each.exception()] == []


async def read_for(stream, seconds):
    size, deadline = 0, now() + seconds
    while now() < deadline:
        size += len(await stream.read())
    return size


async def read_all(end):
    received = b""
    while data := await end.read():
        received += data
    return received


@pytest.mark.parametrize(("rate", "round_trip"), [(10e6, 0.002), (10e6, 0.05), (10e6, 0.6), (1e6, 0.1), (256e3, 0.3)])
@on_virtual_time
async def test_a_copy_fills_the_link_but_not_its_queue(rate, round_trip):
    async with tunnel(rate, round_trip) as link:
        stream = await link.gateway.open("a", SOURCE)
        await read_for(stream, 3 + 25 * round_trip)
        link.up.longest_queue = 0
        assert await read_for(stream, 12) * 8 / 12 > 0.9 * rate
        assert link.up.longest_queue < 0.1 + 0.75 * round_trip + 16384 * 8 / rate


@on_virtual_time
async def test_the_window_follows_a_path_that_becomes_longer_and_a_link_that_becomes_slower():
    async with tunnel(4e6, 0.02) as link:
        stream = await link.gateway.open("a", SOURCE)
        await read_for(stream, 3)
        link.up.delay = link.down.delay = 0.15
        await read_for(stream, 25)
        assert await read_for(stream, 5) * 8 / 5 > 0.9 * 4e6
        link.up.rate /= 8
        await read_for(stream, 15)
        link.up.longest_queue = 0
        await read_for(stream, 5)
        assert link.up.longest_queue < 0.6


@on_virtual_time
async def test_stalled_streams_hold_a_bounded_amount_and_stall_no_other():
    async with tunnel(100e6) as link:
        unread, unheard = await link.gateway.open("a", SOURCE), await link.gateway.open("a", DEAF)
        blocked = link.tasks.spawn(unheard.write(bytes(2 * protocol.STREAM_WINDOW)))
        await asyncio.sleep(60)
        assert (len(unread.received), blocked.done()) == (protocol.STREAM_WINDOW, False)
        echo = await link.gateway.open("a", ECHO)
        await echo.write(sent := bytes(range(256)) * 1000)
        echo.write_eof()
        assert await read_all(echo) == sent + b"end"
        blocked.cancel()


@pytest.mark.parametrize("hubs_limit", [8, 5])
@on_virtual_time
async def test_a_stream_over_either_ends_limit_is_refused_until_one_closes(hubs_limit):
    async with tunnel(hubs_limit=hubs_limit) as link:
        streams = [await link.gateway.open("a", DEAF) for _ in range(hubs_limit)]
        with pytest.raises(RefusedError, match=f"limit of {hubs_limit} connections"):
            await link.gateway.open("a", ECHO)
        streams[0].close()
        await link.gateway.open("a", ECHO)
        assert len(link.hub.streams) == len(link.gateway.streams) == hubs_limit


@on_virtual_time
async def test_a_refusal_is_one_line_that_fits_a_status_line():
    async with tunnel() as link:
        with pytest.raises(RefusedError) as raised:
            await link.gateway.open("a", REFUSES)
        assert (raised.value.code, str(raised.value)) == (502, "kubelet??X-Header: is ?")
        with pytest.raises(RefusedError, match="not one that this release knows"):
            await link.gateway.open("NOT_A_NAME", ECHO)
        assert link.gateway.streams == link.hub.streams == {}


@on_virtual_time
async def test_a_silent_link_refuses_a_new_stream_and_then_ends_the_open_ones():
    async with tunnel() as link:
        earlier = await link.gateway.open("a", ECHO)
        await asyncio.sleep(1)
        link.up.drops = link.down.drops = True
        began = now()
        with pytest.raises(RefusedError, match="stopped answering"):
            await link.gateway.open("a", ECHO)
        assert now() - began == pytest.approx(protocol.REFUSE_SECONDS, abs=0.01)
        with pytest.raises(LinkError, match="stopped answering"):
            await earlier.read()
        assert now() - began == pytest.approx(protocol.DEAD_SECONDS, abs=0.01)
        await link.hub.changed.until(lambda: link.hub.failure)
        assert not link.hub.peer_left


@on_virtual_time
async def test_an_idle_connection_sends_only_one_ends_pings():
    async with tunnel() as link:
        await asyncio.sleep(75)
        before = link.up.carried + link.down.carried
        await asyncio.sleep(24 * 150)
        assert (link.hub.idle_pings, link.up.carried + link.down.carried - before) == (24, 24 * 2 * 17)
        link.running[0].cancel()
        await link.running[1]
        assert (link.hub.peer_left, link.hub.failure) == (True, "it is stopping")


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n" * 3, bytes(9), b"\0\0\4\x08\0\0\0\0\0\0\0\0\0"])
@on_virtual_time
async def test_bytes_that_make_no_sense_end_the_connection(sent):
    async with tunnel() as link:
        stream = await link.gateway.open("a", ECHO)
        link.up.write(sent)
        with pytest.raises(LinkError, match=r"broke the protocol|stopped answering"):
            await stream.read()


@on_virtual_time
async def test_what_kubelet_sent_before_it_closed_arrives_although_a_write_to_it_fails():
    kubelet, hubs = socket.socketpair()

    async def to_kubelet(stream):
        stream.accept()
        await splice(stream, SocketEnd(hubs))

    kubelet.sendall(tail := b"x" * 150_000)
    async with tunnel(1e6, serve=to_kubelet) as link:
        stream = await link.gateway.open("a", ECHO)
        kubelet.close()
        await stream.write(b"a ping")
        assert await read_all(stream) == tail
        await link.hub.changed.until(lambda: not link.hub.streams)
    assert hubs.fileno() == -1


@on_virtual_time
async def test_a_hub_that_opens_a_stream_itself_loses_its_connection():
    wire = Wire(1e6, 0.01)
    cloud = TunnelConnection(Channel(reader := asyncio.StreamReader(), wire, Endpoint("hub", 1), Traffic()), 64)
    request = [(":method", "POST"), (":scheme", "https"), (":authority", "a:1"), (":path", "/v1/kubelet")]
    settings, headers, data = (4, 0, 0, b""), (1, 4, 2, hpack.Encoder().encode(request)), (0, 0, 2, bytes(8192))
    for kind, flags, stream, payload in (settings, headers, data):
        reader.feed_data(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)
    await cloud.run()
    assert (cloud.failure, cloud.streams) == ("it broke the protocol: only the cloud's end may open a stream", {})
