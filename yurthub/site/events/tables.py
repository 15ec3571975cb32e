"""Defines the journal's stored format. These functions block, so the hub calls them from the database's thread."""

from __future__ import annotations

import hashlib
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from kubewire.api.resources import Resource
from kubewire.limits import KIB

FORMAT = 1
TABLES = """
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, author TEXT NOT NULL, source TEXT NOT NULL,
        pod TEXT NOT NULL, api_group TEXT NOT NULL, kept_at INTEGER NOT NULL, body BLOB NOT NULL,
        row_sum INTEGER NOT NULL
    )
"""
_LOG_BYTES = 256 * KIB
_ROW_OVERHEAD = 64


class Row(NamedTuple):
    """One Event in the journal. It has no token."""

    key: bytes
    """A hash of the author, and of the Event's API, namespace and name."""
    author: str
    """The owner, as the offline cache names it."""
    source: str
    """See `shares`. Except for the node, it is the UID of the pod to which the author's token was bound, if any."""
    pod: str
    """That pod's name."""
    api_group: str
    kept_at: int
    """When it was written, in the seconds online of `CacheStore.clock`."""
    body: bytes
    """The Event, as JSON."""

    @property
    def size(self) -> int:
        return len(self.body) + len(f"{self.author}{self.source}{self.pod}".encode()) + _ROW_OVERHEAD


def key_of(author: str, resource: Resource, namespace: str, name: str) -> bytes:
    return hashlib.sha256(msgspec.json.encode([author, str(resource), namespace, name])).digest()[:16]


def _row_sum(row: Row) -> int:
    return zlib.crc32(msgspec.msgpack.encode(row))


def _checked(columns: tuple[object, ...]) -> tuple[int, Row | None]:
    event, *values, row_sum = columns
    assert isinstance(event, int)
    row = Row._make(values)
    return event, row if row_sum == _row_sum(row) else None


def prepare(sql: sqlite3.Connection, limit: int) -> None:
    """Bounds the file to `limit` bytes, or to its present size if that is more, and keeps its write-ahead log small."""
    (page,) = sql.execute("PRAGMA page_size").fetchone()
    sql.execute(f"PRAGMA max_page_count = {min(max(limit // page, 1), 2**31 - 1)}")
    sql.execute(f"PRAGMA wal_autocheckpoint = {_LOG_BYTES // page}")
    sql.execute(f"PRAGMA journal_size_limit = {2 * _LOG_BYTES}")


def rows(sql: sqlite3.Connection) -> Iterator[tuple[int, Row | None]]:
    """Yields each row with its ID, oldest first, and None for one that is not what was written."""
    sql.text_factory = lambda text: text.decode(errors="replace")  # the checksum then reveals the damage
    return map(_checked, sql.execute("SELECT * FROM events ORDER BY id"))


def find(sql: sqlite3.Connection, column: str, value: bytes | int) -> tuple[int, Row | None] | None:
    """Looks a row up by its `id` or its `key`."""
    found = sql.execute(f"SELECT * FROM events WHERE {column} = ?", (value,)).fetchone()
    return _checked(found) if found else None


def write(sql: sqlite3.Connection, removed: Iterable[int], added: tuple[int, Row] | None) -> None:
    with sql:
        sql.executemany("DELETE FROM events WHERE id = ?", [(each,) for each in removed])
        if added:
            values = (added[0], *added[1], _row_sum(added[1]))
            sql.execute("INSERT OR REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)
