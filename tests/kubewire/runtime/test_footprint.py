import asyncio
import errno
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from kubewire.runtime import footprint
from kubewire.runtime.tasks import TaskOwner


async def test_giving_back_outlasts_a_lack_of_file_descriptors(monkeypatch):
    failures, trims, trimmed_again = iter(range(3)), [], asyncio.Event()

    def read_bytes(_path):
        if next(failures, None) is not None:
            raise OSError(errno.EMFILE, "Too many open files")
        return b"9000 5000"

    def trim(_pad):
        trims.append(None)
        if len(trims) > 2:
            trimmed_again.set()

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    monkeypatch.setattr(footprint, "_libc", SimpleNamespace(malloc_trim=trim))
    monkeypatch.setattr(footprint, "_TRIM_SECONDS", 0)
    tasks = TaskOwner()
    giving, waiting = tasks.spawn(footprint.give_back()), tasks.spawn(trimmed_again.wait())
    done, _ = await asyncio.wait([giving, waiting], timeout=30, return_when=asyncio.FIRST_COMPLETED)
    await tasks.close()
    assert done == {waiting}


QUIET_DAEMON = """
import contextlib, gc, signal, weakref
from kubewire.runtime import footprint, program

class Connection:
    pass

@contextlib.asynccontextmanager
async def service(_essentials):
    dead = Connection()
    dead.itself = dead
    gc.collect()  # it lived long enough to join the oldest generation
    weakref.finalize(dead, signal.raise_signal, signal.SIGTERM)
    del dead
    yield

gc.disable()  # as when too few objects are made
footprint._COLLECT_SECONDS = 0.01
raise SystemExit(program.run_daemon(service))
"""


def test_a_quiet_daemon_frees_old_garbage():
    assert subprocess.run([sys.executable, "-c", QUIET_DAEMON], timeout=60, check=False).returncode == 0
