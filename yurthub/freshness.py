"""Reading one's own writes: how far a mirror must have come before it answers a read with no version."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from kubewire.cloud_source import present_version
from kubewire.errors import PEER_ERRORS, LinkError
from kubewire.requests import ApiRequest
from kubewire.resources import Resource
from kubewire.tasks import Owner, now
from yurthub.cloud import Cloud
from yurthub.scope import Scope

_MOST_UNTRACKED = 1000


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


class Write:
    """A request that may change a mirrored resource. Only the first word on its outcome counts."""

    def __init__(self, on_made: Callable[[int | None], None] | None) -> None:
        self._on_made = on_made

    @property
    def open(self) -> bool:
        return self._on_made is not None

    def made(self, version: int | None) -> None:
        on_made, self._on_made = self._on_made, None
        if on_made:
            on_made(version)

    def not_made(self) -> None:
        self._on_made = None


class Freshness:
    def __init__(self, cloud: Cloud, scope: Scope, on_change: Callable[[Resource], None]) -> None:
        self._cloud, self._scope, self._on_change = cloud, scope, on_change
        self._marks: dict[str, _Mark] = {}
        """By qualified name: a write through one API version shows in all of them."""
        self._untracked: set[str] = set()
        self._tasks = Owner()
        self._take_scope()
        scope.on_change.append(self._take_scope)

    def _take_scope(self) -> None:
        for resource in self._scope.resources:
            name = resource.qualified_name
            written = name in self._untracked or len(self._untracked) >= _MOST_UNTRACKED
            self._marks.setdefault(name, _Mark(resource, unversioned=int(written))).resource = resource

    async def close(self) -> None:
        await self._tasks.close()

    @contextlib.contextmanager
    def writing(self, api: ApiRequest) -> Iterator[Write]:
        """Unless the block says otherwise, a write has to be taken as made, at a version that is unknown."""
        resource = self._written(api)
        write = Write(partial(self._wrote, resource) if resource else None)
        try:
            yield write
        except LinkError as error:
            if not error.sent:
                write.not_made()
            raise
        finally:
            write.made(None)

    def _written(self, api: ApiRequest) -> Resource | None:
        if not (api.verb and api.resource) or api.reads or api.subresource == "proxy" or api.query.get("dryRun"):
            return None
        name = api.resource.qualified_name
        if name in self._marks:
            return api.resource
        if len(self._untracked) < _MOST_UNTRACKED:
            self._untracked.add(name[:320])  # in case it becomes pool-scope
        return None

    def _wrote(self, resource: Resource, version: int | None) -> None:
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
            self._wrote(resource, None)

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
