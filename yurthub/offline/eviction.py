"""Which collections have to go. Pure: no I/O and no clock."""

from __future__ import annotations

from collections.abc import Collection as Many
from collections.abc import Container, Iterable, Mapping

from yurthub.offline.keys import HUB, NODE, Key, Kind
from yurthub.offline.tables import Collection

MOST_COLLECTIONS = 20_000
_NEVER = (Kind.TOKENS, Kind.STATE)
_SPARE = 0.9


def for_room(sizes: Mapping[Collection, int], watched: Container[Key], limit: int) -> list[Key]:
    """Pods' entries go before the node's, so that no pod can push out what kubelet needs."""
    chosen = [each.key for each, size in sizes.items() if size > limit and each.key.kind not in _NEVER]
    left = {each: size for each, size in sizes.items() if size <= limit}
    size, count = sum(left.values()), len(left)
    if size <= limit and count <= MOST_COLLECTIONS:
        return chosen
    by_size = size > limit

    def rank(collection: Collection) -> tuple[bool, bool, float]:
        ours = collection.key.owner in (NODE, HUB)
        # What kubelet reads only when it starts is old, but it is small.
        return ours, collection.key in watched, -left[collection] if ours and by_size else collection.used

    for collection in sorted((each for each in left if each.key.kind not in _NEVER), key=rank):
        # Some room is made to spare, so that this is not done at each write; but not at the node's cost.
        share = 1 if collection.key.owner in (NODE, HUB) else _SPARE
        if size <= limit * share and count <= MOST_COLLECTIONS * share:
            break
        chosen.append(collection.key)
        size, count = size - left[collection], count - 1
    return chosen


def unused(collections: Many[Collection], watched: Container[Key], since: float, pods: Iterable[bytes]) -> list[Key]:
    """Those not asked for after `since`, except what is asked for only at a start. `pods` are the node's, as stored."""
    active = {each.key.owner for each in collections if each.used > since or each.key in watched}
    pod_bytes = b"\0".join(pods)

    def needed_to_start(collection: Collection) -> bool:
        key = collection.key
        if key.kind is Kind.DOCUMENT and not key.resource:
            return key.owner in active
        if key.owner != NODE or (key.kind is Kind.LIST and not key.namespace):
            return False
        if key.kind is Kind.OBJECT and not key.namespace:
            return bool(collection.held)  # its Node, CSINode and volumes
        # kubelet stops watching an immutable Secret, and gets a claim once. A pod has the name of each in it.
        names = [key.name] if key.name else [term.partition("metadata.name=")[2] for term in key.selectors]
        return any(name and name.encode() in pod_bytes for name in names)

    return [
        each.key
        for each in collections
        if each.used <= since and each.key not in watched and each.key.kind not in _NEVER and not needed_to_start(each)
    ]
