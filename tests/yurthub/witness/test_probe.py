import asyncio
import errno
import socket

import pytest

from lab.processes import free_port
from yurthub.witness import probe


async def test_one_address_that_accepts_is_enough_and_nothing_is_sent():
    received = asyncio.get_running_loop().create_future()

    async def accept(reader, writer):
        received.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(accept, "127.0.0.1", port := free_port()):
        assert await probe.accepts(["127.0.0.2", "127.0.0.1"], port)
        assert await received == b""
    assert not await probe.accepts(["127.0.0.2", "127.0.0.1"], port)


async def test_a_port_that_does_not_answer_is_not_accepting(monkeypatch):
    monkeypatch.setattr(probe, "PROBE_SECONDS", 0.1)
    # Linux drops each SYN while the backlog is full.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert not await probe.accepts(["127.0.0.1"], full.getsockname()[1])


async def test_a_fault_of_this_machine_says_nothing_of_the_other(monkeypatch):
    async def no_descriptor(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", no_descriptor)
    with pytest.raises(OSError, match="Too many open files"):
        await probe.accepts(["127.0.0.1"], free_port())
