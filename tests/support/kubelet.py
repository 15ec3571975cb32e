"""A server where the real apiserver expects a kubelet, as the far end of exec and log streams."""

import asyncio
import contextlib

from kubewire.runtime.tasks import TaskOwner
from lab.processes import free_port

LOG_LINE = b"x" * 65535 + b"\n"
LONGEST_LOG = 1024 * 1024 * 1024


class StreamServer:
    """Echoes whatever follows an upgrade, and writes a log for as long as it is read."""

    def __init__(self):
        self.log_blocked = asyncio.Event()
        self.open_streams = 0
        self.tasks = TaskOwner()

    async def serve(self, reader, writer):
        self.open_streams += 1
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            await (self._echo(reader, writer) if b"/exec/" in head else self._log(writer))
        except (OSError, EOFError):
            pass
        finally:
            self.open_streams -= 1
            writer.transport.abort()

    async def _echo(self, reader, writer):
        writer.write(b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n")
        writer.write(b"X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n")
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()

    async def _log(self, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nConnection: close\r\n\r\n")
        for _ in range(LONGEST_LOG // len(LOG_LINE)):
            writer.write(LOG_LINE)
            try:
                await asyncio.wait_for(writer.drain(), 1)
            except TimeoutError:
                self.log_blocked.set()
                await writer.drain()


@contextlib.asynccontextmanager
async def pod_with_streams(cluster, namespace):
    """Yields the path of a pod on a node whose kubelet is a StreamServer, and that server."""
    tls, port, server = cluster.server_tls(), free_port(), StreamServer()

    def accept(reader, writer):
        server.tasks.spawn(server.serve(reader, writer))

    listener = await asyncio.start_server(accept, "127.0.0.1", port, ssl=tls)
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    await cluster.admin.write("POST", "/api/v1/nodes", {"metadata": {"name": namespace}, "status": status})
    await cluster.admin.write(
        "POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "default"}}
    )
    spec = {"nodeName": namespace, "containers": [{"name": "main", "image": "none"}]}
    await cluster.admin.write(
        "POST", f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": "pod"}, "spec": spec}
    )
    try:
        yield f"/api/v1/namespaces/{namespace}/pods/pod", server
    finally:
        listener.close()
        await server.tasks.close()
