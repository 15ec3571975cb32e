"""Tells the resources that an apiserver keeps in etcd from those that an aggregated API makes up."""

from __future__ import annotations

import msgspec

from kubewire.api.resources import BUILT_IN_GROUPS, Resource
from kubewire.client.rest import RestClient
from kubewire.errors import PEER_ERRORS
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import SingleFlight, now

_MOST_GROUPS = 256
_FOUND_SECONDS, _MISSING_SECONDS = 86400.0, 600.0
_ANSWER_SECONDS = 5.0


class _Resource(msgspec.Struct, rename="camel"):
    name: str
    storage_version_hash: str = ""


class _ResourceList(msgspec.Struct):
    resources: list[_Resource] | None = None


class StoredResources:
    """Only a stored resource is sure to have a watch that continues its list.

    Discovery gives such a resource a `storageVersionHash`.
    """

    def __init__(self, cloud: RestClient) -> None:
        self._cloud = cloud
        self._known: dict[str, tuple[float, frozenset[str]]] = {}
        self._flights: SingleFlight[frozenset[str]] = SingleFlight()

    async def close(self) -> None:
        await self._flights.close()

    async def has(self, resource: Resource) -> bool:
        if resource.group in BUILT_IN_GROUPS:
            return True
        path = resource.discovery_path
        asked_at, names = self._known.get(path, (float("-inf"), frozenset()))
        if now() - asked_at > (_FOUND_SECONDS if resource.name in names else _MISSING_SECONDS):
            names = await self._flights.join(path, lambda: self._discover(path))
        return resource.name in names

    async def _discover(self, path: str) -> frozenset[str]:
        try:
            listed = (await self._cloud.call_as(_ResourceList, "GET", path, seconds=_ANSWER_SECONDS)).resources
        except PEER_ERRORS:
            listed = []
        names = frozenset(each.name for each in listed or () if each.storage_version_hash)
        return remember(self._known, path, (now(), names), _MOST_GROUPS)[1]
