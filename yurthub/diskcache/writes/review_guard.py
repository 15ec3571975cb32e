"""Keeps a review's yes from returning after a reboot, when a full disk did not let the no that followed it be saved.

The stored answers count only while an empty file lies beside the cache. A full disk still allows that to be deleted.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from kubewire.runtime.files import sync_folder
from yurthub.diskcache.store import CacheStore


class ReviewGuard:
    """Creates and deletes the file that vouches for the answers on disk."""

    def __init__(self, store: CacheStore) -> None:
        self._store, self._path = store, Path(f"{store.disk.path}.reviews")
        self.vouches = os.path.exists(self._path)
        self._wanted = self._withdrawn = False

    def wanted(self) -> None:
        """Call it after an answer has been put into the store."""
        self._wanted = True
        self.update()

    def withdrawn(self) -> None:
        """Call it after a yes has been replaced or dropped in the store."""
        self._withdrawn = True
        self.update()

    def update(self) -> None:
        """Makes the file agree with what has been saved. Call it often."""
        self._withdrawn = self._withdrawn and self._store.is_due(lambda key: key.is_review)
        with contextlib.suppress(OSError):
            if self._withdrawn and self.vouches and self._store.failing:
                self._path.unlink(missing_ok=True)
                self.vouches, self._wanted = False, True
                sync_folder(self._path.parent)
            elif self._wanted and not (self.vouches or self._withdrawn) and self._store.disk.writable:
                self._path.touch(0o600)
                self.vouches = True
                sync_folder(self._path.parent)
