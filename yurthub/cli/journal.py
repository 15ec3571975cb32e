"""The journal of Events, for `yurthub cache` and the support bundle. It never shows an Event's content."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sqlite3
from collections import Counter
from pathlib import Path
from typing import Any

from kubewire.errors import ConfigError, blaming
from kubewire.runtime.database import open_to_read
from yurthub.diskcache.origin import EVENT_JOURNAL
from yurthub.site.events import tables

_DAMAGED = "(damaged)"


def authors(folder: Path) -> list[dict[str, Any]]:
    """Returns how many Events each author has waiting, and their size. Raises ConfigError."""
    path, counts, sizes = folder / EVENT_JOURNAL, Counter[str](), Counter[str]()
    if not _exists(path):
        return []
    with contextlib.closing(open_to_read(path, tables.FORMAT)) as sql, blaming(path, sqlite3.Error):
        for _, row in tables.rows(sql):
            counts[author := row.author if row else _DAMAGED] += 1
            sizes[author] += row.size if row else 0
    return [{"author": author, "events": counts[author], "bytes": sizes[author]} for author in sorted(counts)]


def faults(folder: Path) -> list[str]:
    try:
        damaged = [each["events"] for each in authors(folder) if each["author"] == _DAMAGED]
    except ConfigError as error:
        return [str(error)]
    return [f"{folder / EVENT_JOURNAL}: {count} of its Events are not what was written" for count in damaged]


def remove_unless_in_use(folder: Path) -> bool:
    """Deletes the journal, and returns False if a hub has it open. Raises ConfigError."""
    if not _exists(path := folder / EVENT_JOURNAL):
        return True
    with blaming(path, OSError), contextlib.ExitStack() as stack:
        try:
            fcntl.flock(stack.enter_context(open(f"{path}.lock")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        for suffix in ("", "-wal", "-shm"):
            Path(f"{path}{suffix}").unlink(missing_ok=True)
    return True


def _exists(path: Path) -> bool:
    """Raises ConfigError if the folder cannot be read, rather than report an empty journal."""
    with blaming(path.parent, OSError):
        return path.name in os.listdir(path.parent)
