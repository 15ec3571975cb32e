"""Slow, idle and large clients hold a bounded amount together, and the oldest of them make room."""

import asyncio
import contextlib
import gc
import json
import resource
import ssl
import weakref

import pytest
import uvloop

from kubewire import limits
from kubewire.limits import Capacity, find_capacity
from kubewire.pki.authority import Authority
from kubewire.pki.pem import KeyPair, Pem, key_pem
from kubewire.pki.tls import server_context
from kubewire.server import web
from kubewire.server.listener import Body, listen
from kubewire.server.memory_budget import CLIENT_MEMORY, ClientMemoryBudget
from lab.processes import eventually, free_port
from tests.support.raw_http import connection, exchange, head, read_head


def test_a_client_that_grows_keeps_its_place_and_one_that_was_released_is_safe():
    crowd, gone = ClientMemoryBudget(10), []
    first, second, third = (lambda name=name: gone.append(name) for name in "abc")
    for client, size in ((first, 3), (second, 3), (third, 3), (second, 4)):
        crowd.hold(client, size)
    crowd.release(first)
    crowd.hold(third, 6)
    assert (gone, crowd.size) == ([], 10)
    crowd.hold(second, 5)
    assert (gone, crowd.size) == (["b"], 6)


@pytest.mark.parametrize(
    ("membership", "files", "rlimit", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "5000\n"}, -1, Capacity(5000)),
        ("0::/", {"memory.max": "6000\n"}, 7000, Capacity(6000)),
        ("5:cpu:/x\n4:memory:/not/mounted", {"memory/memory.limit_in_bytes": "4000\n"}, -1, Capacity(4000)),
        ("0::/", {}, 3000, Capacity(3000, counts_untouched=True)),
    ],
)
def test_the_tightest_cap_on_memory_is_found(tmp_path, monkeypatch, membership, files, rlimit, expected):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (rlimit, -1))
    in_cgroups = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in {"proc/self/cgroup": membership, **in_cgroups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert find_capacity(tmp_path) == expected


@contextlib.asynccontextmanager
async def server(monkeypatch, room, tls=None):
    """Its port, and the event at which its watches end."""
    port, end, before = free_port(), asyncio.Event(), CLIENT_MEMORY.size
    monkeypatch.setattr(CLIENT_MEMORY, "limit", before + room)

    async def handle(request):
        if request.path == "/early":
            return web.Response(text="ok")
        await Body(request, limits.REQUEST_BODY).whole()
        if request.path == "/":
            return web.Response(text="ok")
        if request.path == "/overtaken":
            await (reply := web.StreamResponse(headers={"Content-Length": "2"})).prepare(request)
            await reply.write(b"ok")
            await eventually(lambda: request.protocol._messages, "the next request")
            return reply
        await (reply := web.StreamResponse()).prepare(request)
        while request.path == "/endless":
            await reply.write(bytes(100_000))
        await end.wait()
        await reply.write(b"event")
        return reply

    async with listen(handle, "127.0.0.1", port, flag="--port", tls=tls, on_stop=end.set):
        yield port, end
    await eventually(lambda: CLIENT_MEMORY.size <= before, "all that was held to be released")


async def until_closed(reader):
    with contextlib.suppress(ConnectionError):
        while await reader.read(limits.MIB):
            pass


HOLDERS = {
    "idle": (b"", 2 * limits.CONNECTION),
    "an unfinished head": (head("GET", "/", {"X": "a" * 30_000})[:-2], 200_000),
    "an unfinished body": (head("POST", "/", {"Content-Length": 200_000}) + bytes(100_000), 600_000),
    "a reply that is not read": (head("GET", "/endless"), 2_000_000),
}


@pytest.mark.parametrize("kind", HOLDERS)
async def test_the_oldest_holder_is_closed_and_an_older_watch_is_not(kind, monkeypatch):
    data, room = HOLDERS[kind]
    async with server(monkeypatch, room) as (port, end), contextlib.AsyncExitStack() as stack:
        watch, asking = await stack.enter_async_context(connection(port))
        asking.write(head("GET", "/watch"))
        await read_head(watch)
        dismissed, readers = CLIENT_MEMORY._dismissed, []
        for _ in range(5):
            size, count = CLIENT_MEMORY.size, CLIENT_MEMORY._dismissed
            reader, writer = await stack.enter_async_context(connection(port))
            writer.write(data)
            readers.append(reader)
            await eventually(
                lambda: CLIENT_MEMORY.size > size + room // 4 or CLIENT_MEMORY._dismissed > count,  # noqa: B023
                "it to count",
            )
        assert CLIENT_MEMORY._dismissed > dismissed
        await until_closed(readers[0])
        assert await exchange(port, head("GET", "/")) == (200, b"ok")
        end.set()
        await watch.readuntil(b"event")


@pytest.mark.parametrize("path", ["/", "/early", "/overtaken"])
async def test_a_watch_is_not_charged_for_the_request_before_it(path, monkeypatch):
    body, before = bytes(50_000), CLIENT_MEMORY.size
    async with server(monkeypatch, limits.CLIENT_MEMORY) as (port, _), connection(port) as (reader, writer):
        writer.write(head("PUT", path, {"Content-Length": len(body)}) + (b"" if path == "/early" else body))
        await reader.readuntil(b"\r\n\r\nok")
        if path == "/early":
            writer.write(body)
            await eventually(lambda: CLIENT_MEMORY.size > before + 2 * len(body), "the unwanted body to arrive")
        writer.write(head("GET", "/watch"))
        await read_head(reader)
        assert CLIENT_MEMORY.size <= before


async def test_a_large_request_counts_after_it_has_waited_behind_another(monkeypatch):
    body, before = bytes(50_000), CLIENT_MEMORY.size
    async with server(monkeypatch, limits.CLIENT_MEMORY) as (port, _), connection(port) as (reader, writer):
        writer.write(head("GET", "/overtaken"))
        await reader.readuntil(b"\r\n\r\nok")
        writer.write(head("PUT", "/watch", {"Content-Length": len(body)}) + body)
        await read_head(reader)
        assert CLIENT_MEMORY.size > before + 2 * len(body)


async def test_a_connection_that_cannot_finish_closing_is_dismissed(monkeypatch):
    port, closing = free_port(), asyncio.Future()

    async def handle(request):
        request.transport.write(bytes(16 * limits.MIB))  # more than the sockets take
        closing.set_result(request.transport.get_extra_info("socket"))
        request.protocol.force_close()  # as aiohttp does when a connection has been idle for too long
        return web.Response()

    async with listen(handle, "127.0.0.1", port, flag="--port"), connection(port) as (_, writer):
        writer.write(head("GET", "/"))
        unflushed = await closing
        monkeypatch.setattr(CLIENT_MEMORY, "limit", CLIENT_MEMORY.size)
        async with connection(port):
            await eventually(lambda: unflushed.fileno() == -1, "its socket to be closed")


async def test_a_head_is_refused_before_it_has_ended(monkeypatch):
    async with server(monkeypatch, limits.CLIENT_MEMORY) as (port, _):
        start = head("GET", "/", {f"X{each}": "a" * 30_000 for each in range(7)})
        status, body = await exchange(port, start[: limits.REQUEST_LINE + limits.HEADERS_TOTAL + limits.KIB + 1])
        assert (status, json.loads(body)["code"]) == (431, 431)


def tls_contexts():
    own = Authority.create("server", life=None)
    tls = server_context([Pem("ca", own.pem)], KeyPair(Pem("certificate", own.pem), Pem("key", key_pem(own.key))))
    tls.verify_mode = ssl.CERT_NONE
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    return tls, client


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
async def test_a_tls_client_that_does_not_read_counts_before_much_is_kept_for_it(run):
    (tls, client), port, kept = tls_contexts(), free_port(), []

    async def handle(request):
        while not request.protocol.writing_paused:
            request.transport.write(bytes(16 * limits.KIB))
        kept.append(request.transport.get_write_buffer_size())
        await asyncio.Future()

    async def ask():
        async with listen(handle, "127.0.0.1", port, flag="--port", tls=tls):
            _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=client)
            writer.write(head("GET", "/"))
            await eventually(lambda: kept, "the reply to stall")
            writer.transport.abort()

    await asyncio.to_thread(run, ask())
    assert kept[0] < 128 * limits.KIB


async def test_handshakes_that_never_begin_make_room_for_one_that_does(monkeypatch):
    tls, client = tls_contexts()
    async with server(monkeypatch, 3 * limits.TLS_CONNECTION, tls) as (port, _), contextlib.AsyncExitStack() as stack:
        silent = [await stack.enter_async_context(connection(port)) for _ in range(5)]
        await until_closed(silent[0][0])
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=client)
        writer.write(head("GET", "/"))
        assert (await read_head(reader))[0] == 200
        writer.transport.abort()


async def test_what_large_clients_leave_in_cycles_is_collected():
    class Request:
        def dismiss(self):
            pass

    crowd, request = ClientMemoryBudget(4 * limits.MIB), Request()
    request.itself, left = request, weakref.ref(request)
    gc.disable()
    try:
        crowd.hold(request.dismiss, 3 * limits.MIB)
        crowd.release(request.dismiss)
        del request
        await eventually(lambda: left() is None, "the cycle to be collected")
    finally:
        gc.enable()


def test_resting_clients_are_spared_until_they_hold_half():
    crowd, gone = ClientMemoryBudget(10), []
    first, second, third, fourth = (lambda name=name: gone.append(name) for name in "abcd")
    crowd.hold(first, 3, resting=True)
    crowd.hold(second, 5)
    crowd.hold(third, 5)
    assert gone == ["b"]
    crowd.hold(fourth, 3, resting=True)
    assert (gone, crowd.size) == (["b", "a"], 8)
