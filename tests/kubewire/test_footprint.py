import asyncio
import errno
from pathlib import Path
from types import SimpleNamespace

from kubewire import footprint
from kubewire.tasks import Owner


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
    tasks = Owner()
    giving, waiting = tasks.spawn(footprint.give_back()), tasks.spawn(trimmed_again.wait())
    done, _ = await asyncio.wait([giving, waiting], timeout=30, return_when=asyncio.FIRST_COMPLETED)
    await tasks.close()
    assert done == {waiting}
