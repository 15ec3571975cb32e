"""Keeps the small things that an offline pull needs on every node that has asked: records and manifests."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from kubewire import limits
from kubewire.errors import describe
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.files import replace_file
from kubewire.runtime.recent import remember
from yurthub.images import eviction
from yurthub.images.eviction import Held
from yurthub.images.files import in_thread
from yurthub.images.names import digest_of
from yurthub.images.records import FORMAT, Repository
from yurthub.images.store import InUse, file_in, remove, scan

MOST_BYTES = 64 * limits.MIB
_BLOCK = 4 * limits.KIB
_IN_MEMORY = 32


def record_id(repository: str) -> str:
    """Returns the digest by which a repository's record is named on disk, and is counted as in use."""
    return digest_of(repository.encode())


class Catalog:
    """The folders `repositories/` and `manifests/`. A file that is damaged, or of another format, counts as absent."""

    def __init__(self, folder: Path, in_use: InUse) -> None:
        self._repositories, self._manifests, self._in_use = folder / "repositories", folder / "manifests", in_use
        self._held: dict[Path, Held] = {}
        self._recent: dict[str, Repository] = {}
        self._changing = asyncio.Lock()
        self.problem = ""

    async def open(self) -> None:
        """Raises OSError."""
        found = await in_thread(lambda: scan(self._repositories) | scan(self._manifests))
        self._held = {path: each._replace(size=max(each.size, _BLOCK)) for path, each in found.items()}

    async def record(self, repository: str) -> Repository:
        if repository not in self._recent:
            found = Repository(FORMAT, repository)
            with contextlib.suppress(OSError, msgspec.DecodeError, ValueError):
                content = await in_thread(file_in(self._repositories, record_id(repository)).read_bytes)
                stored = msgspec.json.decode(content, type=Repository)
                found = stored if (stored.format, stored.name) == (FORMAT, repository) else found
            return remember(self._recent, repository, self._recent.get(repository, found), _IN_MEMORY)
        return self._recent[repository]

    async def update(self, repository: str, change: Callable[[Repository], Repository]) -> Repository:
        """The record is on disk when this returns. If that fails the old one goes, since it may allow more."""
        async with self._changing:
            if (changed := change(record := await self.record(repository))) != record:
                remember(self._recent, repository, changed, _IN_MEMORY)
                await self._write(self._repositories, record_id(repository), msgspec.json.encode(changed))
            return changed

    async def manifest(self, digest: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if digest_of(content := await in_thread(file_in(self._manifests, digest).read_bytes)) == digest:
                return content
        return None

    async def put_manifest(self, content: bytes) -> None:
        async with self._changing:
            await self._write(self._manifests, digest_of(content), content)

    async def trim(self) -> None:
        if (excess := sum(each.size for each in self._held.values()) - MOST_BYTES) > 0:
            in_use = await self._in_use()
            async with self._changing:
                doomed = set(eviction.victims(self._held.values(), excess + MOST_BYTES // 8, in_use))
                paths = [path for path, each in self._held.items() if each in doomed]
                self._held = {path: each for path, each in self._held.items() if each not in doomed}
                await in_thread(remove, paths)
                self._recent.clear()

    async def _write(self, folder: Path, digest: str, content: bytes) -> None:
        path = file_in(folder, digest)
        self._held[path] = Held(digest, max(len(content), _BLOCK), CLOCK.now())
        writing = in_thread(replace_file, path, content)
        try:
            try:
                await asyncio.shield(writing)
            except asyncio.CancelledError:
                await writing  # the next writer must not meet this one's draft
                raise
            self.problem = ""
        except OSError as error:
            self.problem = f"images cannot be recorded for an outage: {folder}: {describe(error)}"
            await in_thread(remove, [path])
