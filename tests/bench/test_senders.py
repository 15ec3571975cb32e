"""A limit counts as kept only if what is within it was served."""

import asyncio

import pytest

from bench.limits.senders import Port, head


@pytest.mark.parametrize(("room", "answer"), [(40, "429"), (0, "429 after only 0"), (20, "429 after only 20")])
async def test_a_server_that_refuses_early_has_not_kept_its_limit(room, answer):
    writers = []

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writers.append(writer)
        writer.write(b"HTTP/1.1 %d \r\n\r\n" % (200 if len(writers) <= room else 429))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        refusal = await Port(server.sockets[0].getsockname()[1]).fill(40, head("GET", "/"))
        for writer in writers:
            writer.close()
    assert refusal.answer == answer
