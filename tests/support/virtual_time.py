"""An event loop whose clock jumps to the next timer whenever no task and no socket has anything to do.

Servers and clients in one process can then talk over loopback, with their real timeouts, at the speed of the CPU.
"""

import asyncio
import contextlib
import selectors
import socket


class _JumpingSelector(selectors.EpollSelector):
    time = 0.0

    def select(self, timeout=None):
        ready = super().select(0)
        for key, _ in ready:
            _acknowledge(key.fd)
        if not ready:
            assert timeout is not None, "every task waits, and no timer is set"
            self.time += timeout
        return ready


def _acknowledge(descriptor):
    """The kernel delays an ACK by real time, during which the sender could stall for minutes of ours."""
    with contextlib.suppress(OSError):
        borrowed = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, descriptor)
        try:
            borrowed.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        finally:
            borrowed.detach()


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.time

    def run_in_executor(self, executor, func, *args):
        """At once, because the clock would not wait for a thread."""
        done = self.create_future()
        try:
            done.set_result(func(*args))
        except Exception as error:
            done.set_exception(error)
        return done


def run_on_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(coroutine)
