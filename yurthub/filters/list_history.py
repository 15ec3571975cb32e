"""Remembers which filtered results clients may still hold. It is kept on disk, since clients outlive the hub."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping

import msgspec

from kubewire.api.resources import Resource
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import CacheStore, StoredObject

_ALTERED, _LISTED = (Key(Kind.STATE, HUB, name=name) for name in ("filtered namespaces", "filtered lists"))
MOST_LISTS = 1000
UNKNOWN = "unknown"


def signature_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]


class ListHistory:
    """Records under which filter inputs each client listed, and in which namespaces a component got changed objects.

    The first decides whether a proxied watch may resume. The second says which objects a mirror must send again after
    the hub restarts.
    """

    def __init__(self, store: CacheStore) -> None:
        self._store = store
        saved = store.collections.get(_ALTERED)
        self._altered = {tuple(name.split("\n")) for name in saved.held} if saved else set()
        self._earlier: dict[tuple[str, str], list[str]] = {}
        for component, resource, namespace in self._altered:
            self._earlier.setdefault((component, resource), []).append(namespace)

    def note_altered(self, component: str, resource: Resource, namespace: str) -> None:
        if (row := (component, str(resource), namespace)) not in self._altered:
            self._altered.add(row)
            self._save({"\n".join(row): StoredObject(1, "", b"")})

    def forget_altered(self, resource: Resource, is_empty: Callable[[str], bool]) -> None:
        """Forgets the namespaces that have no objects of the resource, since there is nothing to send again in them."""
        name = str(resource)
        if gone := {row for row in self._altered if row[1] == name and is_empty(row[2])}:
            self._altered -= gone
            self._save(dict.fromkeys(map("\n".join, gone)))

    def _save(self, change: Mapping[str, StoredObject | None]) -> None:
        if saved := self._store.collections.get(_ALTERED):
            self._store.update(saved, 0, change)
        else:
            self._store.replace(_ALTERED, b"", 0, {"\n".join(each): StoredObject(1, "", b"") for each in self._altered})

    def altered(self, component: str, resource: Resource) -> list[str]:
        """Returns the namespaces in which that component has been shown changed objects, in any run of the hub."""
        reader = (component, str(resource))
        return [row[2] for row in self._altered if row[:2] == reader]

    def altered_in_earlier_run(self, component: str, resource: Resource) -> list[str]:
        """Returns the namespaces in which an earlier run of the hub showed that component changed objects."""
        return self._earlier.get((component, str(resource)), [])

    def note_list(self, client: str, signature: str, version: int) -> None:
        """Records that the client listed at `version`, under the filters with that signature.

        The first list under a signature is the one that is kept, because another client that looks the same may hold
        that older list.
        """
        if _LISTED not in self._store.collections:
            self._store.replace(_LISTED, b"", 0, {})
        lists = self._store.collections[_LISTED]
        earlier = lists.held.get(client)
        if (earlier.uid != signature or version < earlier.version) if earlier else signature:
            crowded = {next(iter(lists.held)): None} if len(lists.held) >= MOST_LISTS else {}
            self._store.update(lists, 0, {**crowded, client: StoredObject(version, signature, b"")})

    def may_resume(self, client: str, signature: str, version: int) -> bool:
        """Whether a client at that resourceVersion holds objects that were filtered under this signature.

        The empty signature stands for no filters.
        """
        lists = self._store.collections.get(_LISTED)
        listed = lists.held.get(client) if lists else None
        return (listed.uid == signature and listed.version <= version) if listed else not signature
