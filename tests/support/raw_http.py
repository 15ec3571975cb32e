"""HTTP written by hand, for requests that a client library would not send."""

import asyncio
import contextlib


@contextlib.asynccontextmanager
async def connection(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def head(method, target, headers=()):
    lines = [f"{method} {target} HTTP/1.1", "Host: hub", *(f"{name}: {value}" for name, value in dict(headers).items())]
    return "\r\n".join([*lines, "", ""]).encode()


async def read_head(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    return int(first.split()[1]), {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}


async def exchange(port, request):
    """The status and the body, which must have a Content-Length."""
    async with connection(port) as (reader, writer):
        writer.write(request)
        status, headers = await read_head(reader)
        return status, await reader.readexactly(int(headers["content-length"]))
