"""A blob's file together with the hash of what it holds so far."""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable
from functools import partial

from kubewire.runtime.tasks import now
from yurthub.images.files import PIECE, OpenFile

_SYNC_SECONDS = 10.0


class Partial:
    """Hashes a file, and appends to it. Only one call may be under way at a time."""

    def __init__(self, file: OpenFile, on_progress: Callable[[], None]) -> None:
        self.file, self._on_progress = file, on_progress
        self._hash = hashlib.sha256()
        self.size = 0
        """How many bytes are in the file and in the hash."""

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    async def load(self) -> None:
        """Hashes what the file already holds. Raises OSError."""

        def hash_some(descriptor: int) -> int:
            size = 0
            while size < 16 * PIECE and (piece := os.pread(descriptor, PIECE, self.size + size)):
                self._hash.update(piece)
                size += len(piece)
            return size

        while size := await self.file.use(hash_some):
            self.size += size
            self._on_progress()

    async def extend(self, chunks: AsyncIterator[bytes], *, durably: bool) -> None:
        """Appends the chunks, and receives the next while one is written. Raises OSError, or what `chunks` raises.

        `durably` is for bytes that have crossed the link: a power cut then loses only the last few seconds.
        """
        waiting: list[bytes] = []
        writing: asyncio.Future[int] | None = None
        waiting_size, synced_at = 0, now()

        def start_writing() -> asyncio.Future[int]:
            nonlocal waiting, waiting_size, synced_at
            sync = durably and now() - synced_at > _SYNC_SECONDS
            started = self.file.use(partial(self._write, waiting, sync))
            started.add_done_callback(self._written)
            waiting, waiting_size, synced_at = [], 0, now() if sync else synced_at
            return started

        async def finish() -> None:
            if writing:
                await writing
            await start_writing()

        try:
            async for chunk in chunks:
                waiting.append(chunk)
                waiting_size += len(chunk)
                if not writing or writing.done() or waiting_size >= 2 * PIECE:
                    if writing:
                        await writing
                    writing = start_writing()
        except Exception:
            await finish()
            raise
        await finish()

    def _write(self, chunks: list[bytes], sync: bool, descriptor: int) -> int:
        rest = memoryview(content := b"".join(chunks))
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        self._hash.update(content)
        if sync:
            os.fdatasync(descriptor)
        return len(content)

    def _written(self, writing: asyncio.Future[int]) -> None:
        if not writing.cancelled() and not writing.exception() and writing.result():
            self.size += writing.result()
            self._on_progress()
