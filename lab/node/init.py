"""Makes a node's namespaces and becomes their first process: `init.py HOSTNAME [SOURCE TARGET]...`.

It prints an empty line, waits for one that says its ids are mapped, and prints the first process's pid.
That process ends with its standard input, and the kernel then kills all that runs on the node.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys

_MOUNTS, _UTS, _IPC, _USER, _PID, _NET = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_NOSUID_NODEV_NOEXEC, _BIND, _RECURSIVE, _PRIVATE, _SHARED = 0xE, 0x1000, 0x4000, 0x40000, 0x100000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _check(
        _libc.mount(source.encode(), target.encode(), kind.encode(), ctypes.c_ulong(flags), options.encode()), target
    )


def _attach_folders(folders: dict[str, str]) -> None:
    """Mounts the shared folders. This runs as the real root, since the node's root may not be able to reach them."""
    _check(_libc.unshare(_MOUNTS), "unshare")
    _mount("", "/", flags=_RECURSIVE | _PRIVATE)
    # Opened first: a source may lie under something that is about to be covered.
    opened = {target: os.open(source, os.O_PATH) for target, source in folders.items()}
    _mount("tmpfs", "/opt", "tmpfs")
    for target, descriptor in opened.items():
        if target == "/usr":  # its files are added to the real ones, read-only
            _mount("overlay", target, "overlay", options=f"lowerdir=/proc/self/fd/{descriptor}:/usr")
            continue
        os.makedirs(target, exist_ok=True)
        _mount(f"/proc/self/fd/{descriptor}", target, flags=_BIND)


def _boot(hostname: str) -> None:
    _mount("proc", "/proc", "proc", _NOSUID_NODEV_NOEXEC)
    _mount("/opt/config/boot_id", "/proc/sys/kernel/random/boot_id", flags=_BIND)
    for volatile in ("/run", "/tmp"):
        _mount("tmpfs", volatile, "tmpfs")
    _mount("", "/", flags=_RECURSIVE | _SHARED)
    socket.sethostname(hostname)


def main(hostname: str, *paths: str) -> None:
    os.umask(0o022)
    _attach_folders(dict(zip(paths[1::2], paths[::2], strict=True)))
    os.chdir("/")
    _check(_libc.unshare(_USER | _MOUNTS | _NET | _PID | _UTS | _IPC), "unshare")
    print(flush=True)
    os.read(0, 1)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    if os.fork():
        os.wait()
        return
    outer_pid = os.readlink("/proc/self")
    _boot(hostname)
    print(outer_pid, flush=True)
    # This outlasts the exec, and has the kernel reap orphans.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.execve("/bin/cat", ["init"], {})


if __name__ == "__main__":
    main(*sys.argv[1:])
