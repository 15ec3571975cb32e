"""Keeps blobs on disk, within bounds.

`blobs/` has whole ones and `partial/` the first bytes of others, each named by its digest. A name proves nothing:
whoever reads a file checks it. containerd's own content store is a further place to read from, and is never changed.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
from collections.abc import Awaitable, Callable, Container, Iterable
from pathlib import Path

from kubewire.runtime.clock import CLOCK
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import now
from yurthub.config import Settings
from yurthub.images import eviction
from yurthub.images.eviction import Disk, Held
from yurthub.images.files import OpenFile, in_thread
from yurthub.images.names import is_digest

_PARTIAL_SECONDS = 7 * 86400
_COMPLAINT_SECONDS = 3600
_MOST_DAMAGED = 256

InUse = Callable[[], Awaitable[Container[str]]]
"""Returns the digests that the site's pods need."""


def file_in(folder: Path, digest: str) -> Path:
    return folder / digest.removeprefix("sha256:")


def scan(folder: Path) -> dict[Path, Held]:
    """Makes the folder if it is missing, and lists its files that are named by a digest. Raises OSError."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    named = {each: each.stat() for each in folder.iterdir() if is_digest(f"sha256:{each.name}")}
    return {path: Held(f"sha256:{path.name}", it.st_size, it.st_mtime) for path, it in named.items()}


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


class BlobStore:
    """The files of blobs, and the room that downloads have reserved."""

    def __init__(self, folder: Path, settings: Settings, containerds: Path | None, in_use: InUse) -> None:
        self._whole, self._partial, self._containerds = folder / "blobs", folder / "partial", containerds
        self._limit, self._min_free = settings.image_store_size, settings.image_store_min_free
        self._in_use, self._changing = in_use, asyncio.Lock()
        self._held: dict[Path, Held] = {}
        self._reserved: dict[str, int] = {}
        """By digest, the whole size of each download. Their files are not in `_held` meanwhile."""
        self._damaged: dict[Path, None] = {}
        """Files of containerd's that did not match their digests."""
        self.capacity = 0
        self._lacked_room_at = -math.inf

    async def open(self) -> None:
        """Raises OSError."""
        self._held = await in_thread(lambda: scan(self._whole) | scan(self._partial))
        await self._measure()

    @property
    def size(self) -> int:
        return sum(each.size for each in self._held.values()) + sum(self._reserved.values())

    @property
    def blobs(self) -> int:
        return sum(path.parent == self._whole for path in self._held)

    @property
    def problem(self) -> str:
        if now() - self._lacked_room_at > _COMPLAINT_SECONDS:
            return ""
        return f"a layer was not shared, for want of room in the store, which leaves {self._min_free}% of the disk free"

    async def open_whole(self, digest: str) -> OpenFile | None:
        own = file_in(self._whole, digest)
        others = [file_in(self._containerds, digest)] if self._containerds else []
        for path in (each for each in (own, *others) if each not in self._damaged):
            with contextlib.suppress(OSError):
                return await in_thread(OpenFile, path)
        return None

    async def open_partial(self, digest: str, *, create: bool = False) -> OpenFile:
        """Raises OSError."""
        if create:
            await in_thread(lambda: self._partial.mkdir(mode=0o700, parents=True, exist_ok=True))
        return await in_thread(lambda: OpenFile(file_in(self._partial, digest), create=create))

    async def touch(self, file: OpenFile) -> None:
        if held := self._held.get(file.path):
            self._held[file.path] = held = held._replace(used_at=CLOCK.now())
            with contextlib.suppress(OSError):
                await in_thread(os.utime, file.path, (held.used_at, held.used_at))

    async def discard(self, file: OpenFile) -> None:
        if file.path.parent == self._containerds:
            remember(self._damaged, file.path, None, _MOST_DAMAGED)
        else:
            self._held.pop(file.path, None)
            await in_thread(remove, [file.path])

    async def keep(self, digest: str, file: OpenFile, size: int) -> None:
        """Moves a download that has been checked to the whole blobs. Raises OSError."""
        await file.use(os.fdatasync)
        await in_thread(lambda: self._whole.mkdir(mode=0o700, exist_ok=True))
        await in_thread(file.path.replace, whole := file_in(self._whole, digest))
        self._held[whole] = Held(digest, size, CLOCK.now())
        self._reserved.pop(digest, None)

    async def reserve(self, digest: str, size: int, *, at_any_cost: bool) -> bool:
        """Makes room for a download, or drops nothing. Only `at_any_cost` drops what pods use. Raises OSError."""
        async with self._changing:
            if digest in self._reserved:
                return True
            own = file_in(self._partial, digest)
            await self._measure()
            others = {path: each for path, each in self._held.items() if path != own}
            excess = sum(each.size for each in others.values()) + sum(self._reserved.values()) + size - self.capacity
            if excess > 0:
                in_use = await self._in_use()
                chosen = eviction.victims(others.values(), excess, in_use)
                is_costly = any(each.digest in in_use for each in chosen)
                if sum(each.size for each in chosen) < excess or (is_costly and not at_any_cost):
                    self._lacked_room_at = now() if at_any_cost else self._lacked_room_at
                    return False
                await self._drop(chosen)
            self._held.pop(own, None)
            self._reserved[digest] = size
            return True

    def release(self, digest: str) -> None:
        """Ends a reservation. What the download has left behind stays, for a later one to resume from."""
        if self._reserved.pop(digest, None) is not None:
            with contextlib.suppress(OSError):
                path = file_in(self._partial, digest)
                self._held[path] = Held(digest, path.stat().st_size, CLOCK.now())

    async def trim(self) -> bool:
        """Gives back what no longer fits. Returns False if the downloads must end too. Raises OSError."""
        async with self._changing:
            headroom = await self._measure()
            partials = [each for path, each in self._held.items() if path.parent == self._partial]
            await self._drop([each for each in partials if each.used_at < CLOCK.now() - _PARTIAL_SECONDS])
            if self._held and self.size > self.capacity:
                in_use = await self._in_use()
                await self._drop(eviction.victims(self._held.values(), self.size - self.capacity, in_use))
            return self.size <= headroom

    async def _drop(self, chosen: Iterable[Held]) -> None:
        doomed = set(chosen)
        if paths := [path for path, each in self._held.items() if each in doomed]:
            for path in paths:
                del self._held[path]
            await in_thread(remove, paths)

    async def _measure(self) -> int:
        """Sets `capacity`, and returns the most that the disk alone would allow."""

        def look(downloading: list[Path]) -> tuple[Disk, int]:
            written = 0
            for path in downloading:
                with contextlib.suppress(FileNotFoundError):
                    written += path.stat().st_size
            found = os.statvfs(self._whole.parent.parent)
            return Disk(found.f_blocks * found.f_frsize, found.f_bavail * found.f_frsize), written

        disk, written = await in_thread(look, [file_in(self._partial, each) for each in self._reserved])
        used = written + sum(each.size for each in self._held.values())
        self.capacity = eviction.capacity(disk, used, self._limit, self._min_free)
        return eviction.headroom(disk, used, self._min_free)
