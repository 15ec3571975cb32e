"""A reply of known length holds back its head until its body begins."""

import asyncio
import contextlib

import pytest
from multidict import CIMultiDict

from kubewire import limits
from kubewire.errors import LinkError, unavailable
from kubewire.server.listener import listen
from lab.processes import free_port
from tests.support.raw_http import connection, head, read_head
from yurthub.request.replies import PendingReply, deliver


@contextlib.asynccontextmanager
async def client_of(chunks, size, status=200):
    async def handle(request):
        answer = PendingReply(status, CIMultiDict({"Content-Length": str(size)}), chunks())
        return await deliver(request, answer, None, None)

    async with listen(handle, "127.0.0.1", port := free_port(), flag="--port"), connection(port) as streams:
        yield streams


@pytest.mark.parametrize(
    ("method", "status", "size", "pieces"),
    [
        ("HEAD", 200, 5, []),
        ("GET", 200, 0, []),
        ("GET", 304, 5, []),
        ("GET", 200, 5, [b"", b"ab", b"cde"]),
        ("GET", 200, 8 * limits.MIB, [bytes(4 * limits.MIB)] * 2),
    ],
)
async def test_it_is_whole_and_its_connection_serves_again(method, status, size, pieces, no_leaked_tasks):
    async def chunks():
        for piece in pieces:
            yield piece

    body = b"".join(pieces)
    async with client_of(chunks, size, status) as (reader, writer):
        for _ in range(2):
            writer.write(head(method, "/"))
            code, headers = await read_head(reader)
            assert (code, await reader.readexactly(len(body))) == (status, body)
            assert status == 304 or headers["content-length"] == str(size)


@pytest.mark.parametrize("pieces", [[], [b"ab"]])
async def test_a_link_that_fails_ends_the_connection(pieces):
    async def chunks():
        for piece in pieces:
            yield piece
        raise LinkError("gone")

    async with client_of(chunks, 5) as (reader, writer):
        writer.write(head("GET", "/"))
        with contextlib.suppress(ConnectionError):
            assert len((await reader.read()).partition(b"\r\n\r\n")[2]) < 5


async def test_an_error_before_the_body_replaces_the_head():
    async def chunks():
        raise unavailable("no")
        yield

    async with client_of(chunks, 5) as (reader, writer):
        writer.write(head("GET", "/"))
        code, headers = await read_head(reader)
        assert code == 503
        assert (await reader.readexactly(int(headers["content-length"]))).endswith(b"}\n")


async def test_a_client_that_leaves_ends_the_wait_for_the_body(no_leaked_tasks):
    waiting, ended = asyncio.Event(), asyncio.Event()

    async def chunks():
        waiting.set()
        try:
            yield await asyncio.Future()
        finally:
            ended.set()

    async with client_of(chunks, 5) as (_, writer):
        writer.write(head("GET", "/"))
        await waiting.wait()
        writer.transport.abort()
        await ended.wait()
