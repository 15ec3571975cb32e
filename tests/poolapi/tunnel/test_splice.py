import asyncio
import socket
import threading

import pytest
import uvloop

from poolapi.tunnel.splice import SocketEnd


def test_names_that_dns_is_slow_to_answer_hold_up_no_other_connection(monkeypatch):
    released, asked, real = threading.Event(), [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host.endswith(".slow"):
            asked.append(host)
            released.wait()
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return real("127.0.0.1", *arguments, **options)

    async def run():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            slow = asyncio.gather(*(SocketEnd.connect(f"{each % 8}.slow", port, 60) for each in range(200)))
            try:
                await asyncio.sleep(0)
                for host in ("127.0.0.1", "webhook.example"):
                    (await SocketEnd.connect(host, port, 30)).close()
            finally:
                released.set()
            with pytest.raises(socket.gaierror):
                await slow
        with pytest.raises(ConnectionRefusedError):
            await SocketEnd.connect("127.0.0.1", port, 30)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    uvloop.run(run())
    assert len(asked) == 8
