"""Removes a cluster's old history from the offline cache, and fetches again what no client would ask for."""

from __future__ import annotations

from collections.abc import Iterable

from yurthub.offline.keys import NODE, Key, Kind
from yurthub.offline.tables import Collection


def lost_keys(collections: Iterable[Collection], *, rebuilt: bool, shared_up_to: int) -> list[Key]:
    def is_lost(collection: Collection) -> bool:
        key = collection.key
        if shared_up_to:
            newer = any(each.version > shared_up_to for each in collection.held.values())
            return newer and key.kind in (Kind.LIST, Kind.OBJECT) and key.owner != NODE
        # kubelet keeps a token for most of an hour. That of a pod which the restore has lost goes with the pod.
        for_a_pod = key.kind is Kind.GRANT and key.owner == NODE and collection.held[""].uid
        return key.kind not in (Kind.STATE, Kind.TOKENS) and (rebuilt or not for_a_pod)

    return [each.key for each in collections if is_lost(each)]
