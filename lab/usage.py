"""Reads a process's CPU time and memory from the kernel, and raises this process's limit on open files."""

from __future__ import annotations

import contextlib
import re
import resource
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time of the living threads. It reads schedstat, since /proc/PID/stat counts only in 10 ms."""
    total = 0
    for thread in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            total += int(thread.read_text().split()[0])
    return total / 1e9


def memory(pid: int) -> float:
    """Returns the resident memory in megabytes (10^6 bytes), shared libraries included."""
    return _megabytes(pid, "VmRSS")


def peak_memory(pid: int) -> float:
    return _megabytes(pid, "VmHWM")


def bytes_written(pid: int) -> int:
    """Returns what the process has had written to a disk, in whole pages."""
    return int(re.findall(r"^write_bytes: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.MULTILINE)[0])


def _megabytes(pid: int, name: str) -> float:
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
