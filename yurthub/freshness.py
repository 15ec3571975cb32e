"""Reading one's own writes: how far a mirror must have come before it answers a read with no version."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kubewire.errors import PEER_ERRORS
from kubewire.requests import ApiRequest
from kubewire.resources import Resource
from kubewire.tasks import Owner, now
from yurthub.cloud import Cloud
from yurthub.sources import present_version


@dataclass(slots=True)
class _Mark:
    resource: Resource
    version: int = 0
    unversioned: int = 0
    """How many writes ended without saying their version."""
    settled: int = 0
    """How many of those `version` is known to cover."""
    asking: bool = False
    at: float = float("-inf")


class Freshness:
    def __init__(self, cloud: Cloud, pool_scope: Collection[Resource], on_change: Callable[[Resource], None]) -> None:
        self._cloud, self._on_change = cloud, on_change
        # A write through one API version shows in all of them.
        self._marks = {resource.qualified_name: _Mark(resource) for resource in pool_scope}
        self._tasks = Owner()

    async def close(self) -> None:
        await self._tasks.close()

    def concerns(self, api: ApiRequest) -> bool:
        changes = api.verb and not api.reads and api.subresource != "proxy" and not api.query.get("dryRun")
        return bool(changes and api.resource and api.resource.qualified_name in self._marks)

    def wrote(self, resource: Resource, version: int | None) -> None:
        """None for a write that may have happened but gave no version: most deletes, or a timeout."""
        mark = self._marks[resource.qualified_name]
        mark.at = now()
        if version is None:
            mark.unversioned += 1
            # At once: any later, and the cloud's version has moved on with other resources' writes.
            self._settle(mark)
        else:
            mark.version = max(mark.version, version)

    def new_epoch(self, resource: Resource) -> None:
        """The versions of earlier writes mean nothing now."""
        mark = self._marks[resource.qualified_name]
        if mark.version:
            mark.version = 0
            self.wrote(resource, None)

    def last_write(self, resource: Resource) -> int | None:
        """None until the cloud has told its version since a write that gave none."""
        mark = self._marks[resource.qualified_name]
        self._settle(mark)
        return mark.version if mark.settled == mark.unversioned else None

    def since_last_write(self, resource: Resource) -> float:
        return now() - self._marks[resource.qualified_name].at

    def _settle(self, mark: _Mark) -> None:
        if mark.settled < mark.unversioned and not mark.asking:
            mark.asking = True
            self._tasks.spawn(self._ask(mark))

    async def _ask(self, mark: _Mark) -> None:
        try:
            with contextlib.suppress(*PEER_ERRORS):  # the next read asks again
                while (covers := mark.unversioned) > mark.settled:
                    version = await present_version(self._cloud, mark.resource)
                    mark.version, mark.settled = max(mark.version, version), covers
                self._on_change(mark.resource)
        finally:
            mark.asking = False
