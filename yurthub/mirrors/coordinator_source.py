"""Reads a mirror from the coordinator. The other source is `kubewire.reflector.apiserver_source`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from kubewire.api.resources import Resource
from kubewire.client.messages import Response
from kubewire.codec.objects import CachedObject
from kubewire.errors import WireError
from kubewire.mirror import Mirror
from kubewire.reflector.reflector import SourcePosition
from poolapi.protocol import ResourceHead, copy_name
from yurthub.pool.coordinators import Coordinators
from yurthub.upstream.meters import LinkMeters


class CoordinatorSource:
    """The reflector's `Source` for listing and watching the coordinator's copy of one resource."""

    crosses_link = False

    def __init__(
        self,
        coordinators: Coordinators,
        resource: Resource,
        meters: LinkMeters,
        check: Callable[[list[CachedObject], str], Awaitable[None]],
    ) -> None:
        """`check` is given each list and its epoch before a mirror takes it, and refuses it by raising."""
        self._check = check
        self._coordinators, self._resource, self._meters = coordinators, resource, meters
        self.narrowing = ""

    async def get(self, target: str, accept: str, epoch: str, fingerprint: bytes = b"") -> Response:
        reply = await self._coordinators.client.read(target, accept, epoch, fingerprint, self.narrowing)
        reply.on_bytes = self._meters.receiver(self._resource, "coordinator")
        return reply

    async def can_resume(self, mirror: Mirror, selection: dict[str, str]) -> bool:
        return True  # the coordinator checks each watch's fingerprint

    async def begin_list(self) -> str:
        return self._head().shape.release

    async def accept_list(self, entries: list[CachedObject], mirror: Mirror) -> None:
        await self._check(entries, self._head().epoch)

    async def locate(self, mirror: Mirror) -> SourcePosition:
        head = self._head()
        return SourcePosition(head.shape.type, head.epoch, head.version)

    def _head(self) -> ResourceHead:
        view = self._coordinators.view
        head = view.heads.get(copy_name(self._resource, self.narrowing)) if view else None
        if head is None:
            raise WireError(f"the coordinator has no copy of {self._resource}")
        return head
