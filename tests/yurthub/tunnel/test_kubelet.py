import asyncio
import contextlib
import socket

import pytest

from kubewire.runtime.tasks import first_of
from poolapi.tunnel.splice import SocketEnd
from yurthub.tunnel.kubelet import LARGEST_PING, KubeletEnd


@contextlib.asynccontextmanager
async def connected(kind):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        end = await kind.connect("127.0.0.1", listener.getsockname()[1], 30)
        with contextlib.closing(end), listener.accept()[0] as kubelet:
            kubelet.setblocking(False)
            yield end, kubelet


@pytest.mark.parametrize(("kind", "is_whole"), [(KubeletEnd, True), (SocketEnd, False)])
async def test_a_ping_does_not_cut_off_output_that_is_still_in_a_closed_socket(kind, is_whole):
    sent = received = 0
    async with connected(kind) as (end, kubelet):
        with contextlib.suppress(BlockingIOError):
            while True:
                sent += kubelet.send(bytes(65536))
        kubelet.close()
        with contextlib.suppress(ConnectionError):
            await end.write(bytes(100))
            while data := await end.read():
                received += len(data)
    assert (received == sent) == is_whole


async def test_held_bytes_go_with_the_next_ones_or_once_the_output_has_been_read():
    loop = asyncio.get_running_loop()
    async with connected(KubeletEnd) as (end, kubelet):
        kubelet.send(b"output")
        await end.write(b"a")
        with pytest.raises(BlockingIOError):
            kubelet.recv(1)
        await end.write(b"b" * LARGEST_PING)
        assert await loop.sock_recv(kubelet, 1000) == b"a" + b"b" * LARGEST_PING

        async def arrives():
            assert await loop.sock_recv(kubelet, 1000) == b"c"

        await end.write(b"c")
        assert await end.read() == b"output"
        await first_of(end.read(), arrives())
