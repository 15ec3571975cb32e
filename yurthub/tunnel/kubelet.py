"""The hub's connection to kubelet, which keeps the apiserver's pings from cutting off the end of a long output.

When a command has finished, the runtime closes its socket at once. On a slow link, megabytes of the output are then
still in the kernel's buffers. If the apiserver's next ping reaches that socket, the kernel resets it and drops them,
and `kubectl cp` fails with "unexpected EOF".
"""

from __future__ import annotations

import asyncio
import contextlib
import socket

from poolapi.tunnel.splice import SocketEnd

LARGEST_PING = 128
"""An SPDY ping, as up to four TLS records. The apiserver sends no other until that one has been answered."""
_DRAINED_SECONDS = 0.05


class KubeletEnd(SocketEnd):
    """Holds back as few bytes as a ping has, for as long as kubelet's output is waiting for the link.

    Anything more releases them. So a keystroke during such output waits at most for the next ping, and its echo would
    have waited behind that output anyway.
    """

    _held = b""

    def _has_output(self) -> bool:
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        return True

    def _release(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._held = self._held[self.socket.send(self._held) :]

    async def read(self) -> bytes:
        while self._held and not self._has_output():
            await asyncio.sleep(_DRAINED_SECONDS)
            if self._held and not self._has_output():
                self._release()
        return await super().read()

    async def write(self, data: bytes) -> None:
        data, self._held = self._held + data, b""
        if len(data) <= LARGEST_PING and self._has_output():
            self._held = data
        else:
            await super().write(data)

    def write_eof(self) -> None:
        if self._held:
            self._release()
        super().write_eof()
