"""Chooses which collections to evict. Pure: no I/O and no clock."""

from __future__ import annotations

from collections.abc import Collection as Many
from collections.abc import Container, Iterable, Mapping

from yurthub.diskcache.keys import HUB, NODE, Key, Kind
from yurthub.diskcache.tables import Collection

MOST_COLLECTIONS = 20_000
_NEVER = (Kind.TOKENS, Kind.STATE)
_SPARE = 0.9


def for_room(sizes: Mapping[Collection, int], watched: Container[Key], limit: int, pods: Iterable[bytes]) -> list[Key]:
    """Returns the keys to evict so that the cache fits its limits.

    Pods' entries go before the node's, so that no pod can push out what kubelet needs.
    """
    chosen = [each.key for each, size in sizes.items() if size > limit and each.key.kind not in _NEVER]
    left = {each: size for each, size in sizes.items() if size <= limit}
    size, count = sum(left.values()), len(left)
    if size <= limit and count <= MOST_COLLECTIONS:
        return chosen
    by_size, pod_bytes = size > limit, b"\0".join(pods)

    def rank(collection: Collection) -> tuple[bool, bool, float]:
        ours = collection.key.owner in (NODE, HUB)
        needed = collection.key in watched or _needed_to_start(collection, pod_bytes)
        return ours, needed, -left[collection] if ours and by_size else collection.used

    ranks = {each: rank(each) for each in left if each.key.kind not in _NEVER}
    for collection in sorted(ranks, key=ranks.__getitem__):
        # Evict a little extra, so that this does not run at each write; but not from what the node needs.
        share = 1 if all(ranks[collection][:2]) else _SPARE
        if size <= limit * share and count <= MOST_COLLECTIONS * share:
            break
        chosen.append(collection.key)
        size, count = size - left[collection], count - 1
    return chosen


def unused(collections: Many[Collection], watched: Container[Key], since: float, pods: Iterable[bytes]) -> list[Key]:
    """Returns the keys that have not been read after `since`, except those that programs read only at start-up.

    `pods` are the stored bodies of the node's pods.
    """
    active = {each.key.owner for each in collections if each.used > since or each.key in watched}
    pod_bytes = b"\0".join(pods)

    def kept(each: Collection) -> bool:
        if each.used > since or each.key in watched or each.key.kind in _NEVER:
            return True
        is_discovery = each.key.kind is Kind.DOCUMENT
        return (each.key.owner in active or (each.key.owner == NODE and not is_discovery)) and _needed_to_start(
            each, pod_bytes
        )

    return [each.key for each in collections if not kept(each)]


def _needed_to_start(collection: Collection, pod_bytes: bytes) -> bool:
    key = collection.key
    if key.kind is Kind.DOCUMENT and not key.resource:
        return True
    if (key.kind is Kind.LIST and not key.namespace) or (key.owner != NODE and key.kind is not Kind.OBJECT):
        return False
    if key.owner == NODE and key.kind is Kind.OBJECT and not key.namespace:
        return bool(collection.held)  # its Node, CSINode and volumes
    # kubelet stops watching an immutable Secret, and gets a PersistentVolumeClaim only once, as flannel does its own
    # pod. The name of each such object appears in a pod.
    names = [key.name] if key.name else [term.partition("metadata.name=")[2] for term in key.selectors]
    return any(name and name.encode() in pod_bytes for name in names)
