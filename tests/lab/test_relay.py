"""The relay is what every figure rests on."""

import asyncio
import time

import pytest

from lab.processes import eventually, free_port
from lab.relay import Relay
from tests.support.raw_http import connection


@pytest.fixture
async def relay():
    async def echo_twice(reader, writer):
        while data := await reader.read(1000):
            writer.write(data * 2)
        writer.close()

    made = Relay(free_port())
    server = await asyncio.start_server(echo_twice, "127.0.0.1", made.target_port)
    await made.restore()
    yield made
    await made.cut()
    server.close()


async def test_it_counts_each_direction(relay):
    async with connection(relay.port) as (reader, writer):
        writer.write(bytes(5000))
        await reader.readexactly(10_000)
    assert (relay.bytes, relay.bytes_up, relay.connections) == (15_000, 5000, 1)


async def test_a_cut_ends_connections_and_refuses_new_ones(relay):
    async with connection(relay.port) as (reader, _):
        await eventually(lambda: relay.connections, "the connection")
        await relay.cut()
        assert await reader.read() == b""
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", relay.port)


async def test_a_stall_holds_bytes_back_and_loses_none(relay):
    relay.stall()
    async with connection(relay.port) as (reader, writer):
        writer.write(b"a")
        await eventually(lambda: relay.connections, "the connection")
        assert relay.bytes == 0
        await relay.restore()
        assert await reader.readexactly(2) == b"aa"


async def test_a_delay_holds_each_piece_and_not_those_behind_it(relay):
    relay.round_trip = 0.4
    relay.throttle(8e9)  # so that it is carried in pieces of 4 KiB, which one at a time would take ten minutes
    async with connection(relay.port) as (reader, writer), asyncio.timeout(60):
        began = time.monotonic()
        writer.write(bytes(4_000_000))
        await reader.readexactly(1)
        assert time.monotonic() - began >= 2 * 0.39, "one round trip to connect, and one for the first byte"
        await reader.readexactly(7_999_999)
