"""Defines the cache's stored format. These functions block, so the hub calls them from the database's thread."""

from __future__ import annotations

import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from yurthub.diskcache.encryption import Cipher, Keyring
from yurthub.diskcache.keys import Key

FILE = "cache.db"
FORMAT = 1
_OBJECT_OVERHEAD = 200
TABLES = """
    CREATE TABLE collections (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, version INTEGER NOT NULL, count INTEGER NOT NULL,
        used INTEGER NOT NULL, seal TEXT NOT NULL, about BLOB NOT NULL, row_sum INTEGER NOT NULL
    );
    CREATE TABLE objects (
        collection INTEGER NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL, uid TEXT NOT NULL,
        size INTEGER NOT NULL, checksum INTEGER NOT NULL, row_sum INTEGER NOT NULL, body BLOB NOT NULL,
        UNIQUE (collection, name)
    );
    CREATE TABLE clock (seconds_online INTEGER NOT NULL);
    INSERT INTO clock VALUES (0)
"""


class DamagedError(Exception):
    """One collection on disk differs from what was written. The rest of the file may be intact."""


class ObjectRow(msgspec.Struct, frozen=True, order=True, gc=False):
    """The index's record of a stored object, without its body. There are too many for the collector to visit."""

    version: int
    uid: str
    size: int
    checksum: int
    """The body's CRC-32. 0 if it is encrypted: the cipher checks it, and a checksum would leak information."""


@dataclass(slots=True, eq=False)
class Collection:
    """One cache entry: a set of named objects at one resourceVersion. Only the objects' index is in memory."""

    key: Key
    about: bytes = b""
    """Metadata that the code which stored the collection needs to use it again, such as a list's `Layout`."""
    version: int = 0
    used: float = 0
    """When it was last asked for, in seconds that the hub has been online."""
    held: dict[str, ObjectRow] = field(default_factory=dict)
    written: bool = False
    """Whether its object is the reply to a write that no read has returned since. This flag is not saved."""


@dataclass(frozen=True, slots=True)
class Index:
    """Everything in the file except the objects' bodies, as `read_index` loads it."""

    clock: float
    collections: list[Collection]
    seals: dict[Key, str]
    incomplete: list[Key]
    """The collections with damaged or missing rows, which must not be served as if they were shorter lists."""


@dataclass(frozen=True, slots=True)
class Change:
    """The update that one save makes to one collection on disk."""

    key: Key
    about: bytes
    version: int
    count: int
    used: float
    anew: bool
    """Whether to delete what the file has under this key first."""
    objects: dict[str, tuple[ObjectRow, bytes] | None]


def weight(held: ObjectRow | None) -> int:
    return held.size + _OBJECT_OVERHEAD if held else 0


def size_of(collection: Collection) -> int:
    """Returns roughly how many bytes the collection takes in the file."""
    return len(collection.about) + sum(map(weight, collection.held.values()))


def describe_object(version: int, uid: str, body: bytes, sealed: bool) -> ObjectRow:
    return ObjectRow(version, uid, len(body), 0 if sealed else zlib.crc32(body))


def _text(key: Key) -> str:
    return msgspec.json.encode(key).decode()


def _place(key_text: str, name: str) -> bytes:
    return f"{key_text}\0{name}".encode()


def _row_sum(*columns: object) -> int:
    """Returns a checksum of a row. SQLite checks its own structure, but not what the columns hold."""
    return zlib.crc32(msgspec.msgpack.encode(columns))


def read_index(sql: sqlite3.Connection) -> Index:
    found, counts, seals = {}, {}, {}
    sql.text_factory = lambda text: text.decode(errors="replace")  # the checksums then reveal the damage
    try:
        for row, text, version, count, used, seal, about, row_sum in sql.execute("SELECT * FROM collections"):
            key, sound = msgspec.json.decode(text, type=Key), row_sum == _row_sum(text, version, count, about)
            if not sound and (_text(key) != text or "\ufffd" in text):
                raise KeyError(row)  # a row with a damaged key could not be deleted later
            found[row], seals[key] = Collection(key, about, version, float(used)), seal
            counts[key] = count if sound else -1
        select = "SELECT collection, row_sum, name, version, uid, size, checksum FROM objects"
        for row, row_sum, name, *held in sql.execute(select):
            if row_sum == _row_sum(name, *held):
                found[row].held[name] = ObjectRow(*held)
        (clock,) = sql.execute("SELECT seconds_online FROM clock").fetchone()
        whole = [each for each in found.values() if len(each.held) == counts[each.key]]
        return Index(float(clock), whole, seals, list(counts.keys() - {each.key for each in whole}))
    except (msgspec.DecodeError, KeyError, TypeError, ValueError):
        raise sqlite3.DatabaseError("its index of collections is not valid") from None


def read_bodies(sql: sqlite3.Connection, keyring: Keyring | None, key: Key, names: list[str]) -> dict[str, bytes]:
    """Reads and verifies the named objects. Raises DamagedError. An encrypted collection needs the keyring."""
    text = _text(key)
    row, seal_id = sql.execute("SELECT id, seal FROM collections WHERE key = ?", (text,)).fetchone() or (0, "")
    seal, bodies = keyring and keyring.find(seal_id), {}
    for name in names:
        select = "SELECT checksum, body FROM objects WHERE collection = ? AND name = ?"
        checksum, body = sql.execute(select, (row, name)).fetchone() or (0, None)
        if not isinstance(body, bytes):
            raise DamagedError(f"{name or 'its object'} is missing")
        if key.sealed:
            body = seal.decrypt(body, _place(text, name)) if seal else None
        if body is None or (not key.sealed and zlib.crc32(body) != checksum):
            raise DamagedError(f"{name or 'its object'} is not what was written")
        bodies[name] = body
    return bodies


def write(sql: sqlite3.Connection, seal: Cipher, clock: float, dropped: Iterable[Key], changes: list[Change]) -> None:
    """Applies the drops and changes in one transaction, so that a crash leaves no collection half written."""
    with sql:
        for key in [*dropped, *(change.key for change in changes if change.anew)]:
            text = (_text(key),)
            sql.execute("DELETE FROM objects WHERE collection = (SELECT id FROM collections WHERE key = ?)", text)
            sql.execute("DELETE FROM collections WHERE key = ?", text)
        for change in changes:
            _write_change(sql, seal if change.key.sealed else None, change)
        sql.execute("UPDATE clock SET seconds_online = ?", (int(clock),))


def _write_change(sql: sqlite3.Connection, seal: Cipher | None, change: Change) -> None:
    text = _text(change.key)
    (row,) = sql.execute("SELECT id FROM collections WHERE key = ?", (text,)).fetchone() or (None,)
    row_sum = _row_sum(text, change.version, change.count, change.about)
    values = (change.version, change.count, int(change.used), seal.id if seal else "", change.about, row_sum)
    if row is None:
        row = sql.execute("INSERT INTO collections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (text, *values)).lastrowid
    else:
        update = (
            "UPDATE collections SET version = ?, count = ?, used = ?, seal = ?, about = ?, row_sum = ? WHERE id = ?"
        )
        sql.execute(update, (*values, row))
    for name, put in change.objects.items():
        if put is None:
            sql.execute("DELETE FROM objects WHERE collection = ? AND name = ?", (row, name))
        else:
            body = seal.encrypt(put[1], _place(text, name)) if seal else put[1]
            held = msgspec.structs.astuple(put[0])
            columns = (row, name, *held, _row_sum(name, *held), body)
            sql.execute("INSERT OR REPLACE INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?)", columns)


def reseal(sql: sqlite3.Connection, earlier: Cipher, current: Cipher) -> None:
    select = "SELECT objects.rowid, key, name, body FROM objects JOIN collections ON id = collection WHERE seal = ?"
    with sql:
        for row, text, name, sealed in sql.execute(select, (earlier.id,)).fetchall():
            if (body := earlier.decrypt(sealed, _place(text, name))) is not None:
                again = current.encrypt(body, _place(text, name))
                sql.execute("UPDATE objects SET body = ? WHERE rowid = ?", (again, row))
        sql.execute("UPDATE collections SET seal = ? WHERE seal = ?", (current.id, earlier.id))
    compact(sql)  # or free pages would keep data that the earlier key decrypts


def compact(sql: sqlite3.Connection) -> None:
    sql.execute("VACUUM")
    sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def faults(sql: sqlite3.Connection, keyring: Keyring) -> Iterator[tuple[Key | None, str]]:
    """Reads the whole file, and yields each fault with its collection's key, or None for the file as a whole."""
    yield from ((None, fault) for (fault,) in sql.execute("PRAGMA integrity_check(10)").fetchall() if fault != "ok")
    index = read_index(sql)
    yield from ((key, "its index is not what was written") for key in index.incomplete)
    for collection in index.collections:
        if collection.key.sealed and not keyring.find(index.seals[collection.key]):
            yield collection.key, "it is encrypted with another key"
            continue
        try:
            read_bodies(sql, keyring, collection.key, list(collection.held))
        except DamagedError as error:
            yield collection.key, str(error)
