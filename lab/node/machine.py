"""Simulates a node's computer: a disk that persists, and namespaces that last for one boot."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path

from lab.processes import Outcome, run, spawn
from lab.relay import tcp_socket

ROOT_ID = 2_000_000_000
"""The real user id of the node's root. It is above the ranges of useradd and systemd, so that it owns nothing."""
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_libc = ctypes.CDLL(None, use_errno=True)


class Machine:
    """Boots and halts a set of Linux namespaces, and runs commands in them."""

    def __init__(self, folder: Path, hostname: str) -> None:
        self._hostname = hostname
        self.config, self.var_lib, self.var_log = folder / "config", folder / "var-lib", folder / "var-log"
        self._network = folder / "network"
        self._init: asyncio.subprocess.Process | None = None
        self.pid = 0
        """The pid of the machine's first process, or 0 while it is off."""
        for each in (self.config, self.var_lib, self.var_log):
            each.mkdir(parents=True)
            os.chown(each, ROOT_ID, ROOT_ID)

    def write_config(self, name: str, content: bytes, mode: int = 0o644) -> None:
        """Writes a file that the node sees in /opt/config."""
        path = self.config / name
        path.parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)
        path.write_bytes(content)
        path.chmod(mode)

    async def boot(self, folders: Mapping[str, Path]) -> None:
        """Creates the namespaces. Each of `folders` is mounted at its key, which is under /opt."""
        if self._init:
            raise RuntimeError(f"{self._hostname} is already on")
        self.write_config("boot_id", f"{uuid.uuid4()}\n".encode())
        shown = {**folders, "/opt/config": self.config, "/var/lib": self.var_lib, "/var/log": self.var_log}
        paths = [path for target, source in shown.items() for path in (source, target)]
        script, pipe = Path(__file__).with_name("init.py"), asyncio.subprocess.PIPE
        init = self._init = await spawn(
            sys.executable, "-IS", script, self._hostname, *paths, stdin=pipe, stdout=pipe, stderr=pipe
        )
        assert init.stdin
        await _next_line(init)
        for ids in ("uid_map", "gid_map"):
            Path(f"/proc/{init.pid}/{ids}").write_text(f"0 {ROOT_ID} 65536")
        init.stdin.write(b"\n")
        self.pid = int(await _next_line(init))
        self._network.symlink_to(f"/proc/{self.pid}/ns/net")

    async def halt(self) -> None:
        """Kills everything at once, and returns when all of it is gone."""
        init, pid, self._init, self.pid = self._init, self.pid, None, 0
        self._network.unlink(missing_ok=True)
        if init:
            assert init.stdin
            if pid and init.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            init.stdin.close()
            await init.wait()

    def inside(self) -> list[object]:
        """Returns a command prefix that runs a command as the node's root, until this boot ends."""
        if not self.pid:
            raise RuntimeError(f"{self._hostname} is off")
        enter = ("nsenter", "--target", self.pid, "--user", "--mount", "--net", "--pid", "--uts", "--ipc")
        # nsenter forks, and its child must not survive it.
        return [*enter, "/usr/bin/env", "-i", f"PATH={PATH}", "setpriv", "--pdeathsig", "KILL"]

    def beside(self) -> list[object]:
        """Returns a command prefix that shares only the node's network and boot id, as of the command's start."""
        script = 'mount --no-mtab --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
        return ["nsenter", f"--net={self._network}", "unshare", "--mount", "sh", "-c", script, self.config / "boot_id"]

    async def run(self, *command: object, stdin: str = "", timeout: float = 120) -> Outcome:
        return await run(*self.inside(), *command, stdin=stdin, timeout=timeout)

    def socket(self) -> socket.socket:
        """Returns a socket in the node's network namespace, which the socket keeps alive until it is closed."""
        with open("/proc/thread-self/ns/net") as home, self._network.open() as there:
            _join(there.fileno())
            try:
                return tcp_socket()
            finally:
                _join(home.fileno())


def _join(namespace: int) -> None:
    if _libc.setns(namespace, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


async def _next_line(init: asyncio.subprocess.Process) -> bytes:
    assert init.stdout
    assert init.stderr
    if line := await init.stdout.readline():
        return line
    raise RuntimeError(f"could not make a node's namespaces:\n{(await init.stderr.read()).decode()}")
