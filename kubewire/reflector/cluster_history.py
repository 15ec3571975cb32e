"""Questions that tell a restored or rebuilt cluster from the one that was read before.

A restore from a backup forks the cluster's history: up to the backup's version both branches are the same, and after it
the same versions stand for different writes. A watch that resumes across the fork is accepted and silently wrong.

A *witness* is one version of one object that was read earlier. If the cluster still has it, the fork, if any, came
after it. If an apiserver's watch cache can still replay it, there has been no fork at all: a restore restarts the
apiservers, and a new watch cache begins empty.
"""

from __future__ import annotations

import enum
import re
from contextlib import aclosing
from dataclasses import dataclass

from kubewire.api.resources import SERVICES, Resource
from kubewire.client.rest import RestClient
from kubewire.errors import ApiError, suppress_codes
from kubewire.reflector import metadata

_NOT_FOR_US = (403, 404, 405)
_FLOOR = re.compile(r"\((\d{1,18})\)$")
_UNKNOWN_FLOOR = 10**18


@dataclass(frozen=True, slots=True)
class Witness:
    """One version of one object, as it was read earlier."""

    resource: Resource
    namespace: str
    name: str
    version: int
    uid: str = ""

    @property
    def path(self) -> str:
        return metadata.collection_path(self.resource, self.namespace)


class Finding(enum.Enum):
    """What the cluster says of a witness."""

    SHARED = enum.auto()
    """The cluster's history has the witness's write, and so all those before it."""
    LOST = enum.auto()
    """The cluster's history lacks that write: it was restored from an earlier backup."""
    UNKNOWN = enum.auto()
    """The object has changed or gone since, and that version has been compacted or may not be read."""


async def identify_cluster(cloud: RestClient) -> tuple[str, int]:
    """Returns the UID of the `kubernetes` Service, and the present version. This read needs etcd."""
    listing = await metadata.list_metadata(
        cloud, metadata.collection_path(SERVICES, "default"), **metadata.named("kubernetes")
    )
    return listing.items[0].uid if listing.items else "", listing.version


async def present_version(cloud: RestClient, path: str) -> int:
    """Returns the version of the etcd that holds the collection. Every finished write is at or below it."""
    return (await metadata.list_metadata(cloud, path, **metadata.NOTHING)).version


async def examine(cloud: RestClient, witness: Witness) -> Finding:
    """Finds out whether the cluster's history has the witness.

    It reads from etcd, through the apiserver, so a lagging watch cache cannot make a cluster look restored.
    """
    with suppress_codes(ApiError, *_NOT_FOR_US):
        version = (await metadata.get_metadata(cloud, witness.path, witness.name)).version
        if version <= witness.version:
            return Finding.SHARED if version == witness.version else Finding.LOST
    exact = {"resourceVersion": witness.version, "resourceVersionMatch": "Exact", **metadata.named(witness.name)}
    try:
        then = await metadata.list_metadata(cloud, witness.path, **exact)
    except ApiError as error:
        if error.code in (410, *_NOT_FOR_US):
            return Finding.UNKNOWN
        if error.code == 504 and await present_version(cloud, witness.path) < witness.version:
            return Finding.LOST
        raise
    return Finding.SHARED if [each.version for each in then.items] == [witness.version] else Finding.LOST


async def still_exists(cloud: RestClient, witness: Witness) -> bool:
    """Whether the cluster has that very object, by its UID, in any version. A rebuilt cluster has none."""
    with suppress_codes(ApiError, *_NOT_FOR_US):
        return (await metadata.get_metadata(cloud, witness.path, witness.name)).uid == witness.uid
    return False


async def replay(cloud: RestClient, witness: Witness) -> tuple[bool, int]:
    """Watches from just before the witness, and returns whether the watch cache replays the witness's own event.

    The second value is the cache's floor if the watch got 410, and otherwise 0.
    """
    return await _first_event(cloud, witness.path, witness.name, witness.version - 1, witness.version)


async def is_too_old(cloud: RestClient, path: str, version: int) -> bool:
    """Whether a watch from that version would get 410. It takes a second to learn that it would not."""
    return bool((await _first_event(cloud, path, metadata.NO_NAME, version, 0))[1])


async def watch_cache_floor(cloud: RestClient) -> int | None:
    """Returns the oldest version from which Services can be watched, or None if we may not watch them.

    It changes when the apiserver restarts, so an unchanged one shows that the same process is answering.
    """
    with suppress_codes(ApiError, *_NOT_FOR_US):
        return (await _first_event(cloud, metadata.collection_path(SERVICES, "default"), "kubernetes", 1, 0))[1]
    return None


async def _first_event(cloud: RestClient, path: str, name: str, after: int, expected: int) -> tuple[bool, int]:
    try:
        async with aclosing(metadata.watch_metadata(cloud, path, after, 1, **metadata.named(name))) as events:
            async for _, found in events:
                return found.version == expected, 0
    except ApiError as error:
        if error.code != 410:
            raise
        floor = _FLOOR.search(error.message)  # "too old resource version: ASKED (FLOOR)"
        return False, int(floor[1]) if floor else _UNKNOWN_FLOOR
    return False, 0
