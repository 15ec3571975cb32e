"""The apiserver as a mirror's source."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from operator import attrgetter

import msgspec

from kubewire.api.resources import PROTOBUF_TYPES, Resource, ResourceType
from kubewire.client.messages import Response
from kubewire.client.rest import RestClient
from kubewire.codec.objects import CachedObject
from kubewire.errors import ApiError, WireError, no_such_path, suppress_codes
from kubewire.mirror import Mirror
from kubewire.reflector import cluster_history
from kubewire.reflector.cluster_history import Finding, Witness, present_version
from kubewire.reflector.metadata import list_metadata
from kubewire.reflector.reflector import Reflector, SourcePosition

REFUSALS = (403, 404, 405)


class _Described(msgspec.Struct, rename="camel"):
    """One resource in a discovery document."""

    name: str
    kind: str
    namespaced: bool = False
    short_names: tuple[str, ...] = ()


class _Discovery(msgspec.Struct):
    resources: list[_Described]


class ApiserverSource:
    """The `Source` that lists and watches at the apiserver, and detects a restored or rebuilt cluster."""

    crosses_link = True

    def __init__(self, cloud: RestClient, resource: Resource, on_restore: Callable[[], None] = lambda: None) -> None:
        """`on_restore` is called when the cluster turns out to have lost writes that the mirror holds."""
        self._cloud, self._resource, self._on_restore = cloud, resource, on_restore
        self._known_floor: int | None = None
        """The watch cache's floor when the mirror last agreed with it. It identifies that apiserver process."""
        self.before_resuming: Callable[[], Awaitable[None]] | None = None
        """Awaited before a resume, so that other checks for a restore can finish.

        The witness alone may not show one: both histories may have written it at the same version.
        """
        self._listing_floor: int | None = None
        self.narrowing = ""
        """For a narrowed mirror, its rule. Whole objects fit any rule, so the apiserver can fill that mirror too."""
        self.skipped: Witness | None = None
        """The last event that a narrowed mirror was not sent. It is a more recent witness than the mirror's own."""

    async def get(self, target: str, accept: str, epoch: str, fingerprint: bytes = b"") -> Response:
        return await self._cloud.get(target, accept)

    async def begin_list(self) -> str:
        floor, release = await asyncio.gather(cluster_history.watch_cache_floor(self._cloud), self._release())
        self._listing_floor = floor
        return release

    async def accept_list(self, entries: list[CachedObject], mirror: Mirror) -> None:
        self._known_floor, self.skipped = self._listing_floor, None

    async def _release(self) -> str:
        try:
            return str((await self._cloud.call("GET", "/version")).get("gitVersion", ""))
        except ApiError:
            return ""

    async def locate(self, mirror: Mirror) -> SourcePosition:
        # A watch from a version that the cloud has not reached would wait in silence, so look first.
        resource_type = msgspec.structs.replace(await self._discover(), narrowing=self.narrowing)
        reached = mirror.version
        uid, version = await self._identify_cluster()
        if not mirror.shape or (uid and not mirror.epoch.startswith(uid)):
            # Another UID may only mean that somebody deleted the `kubernetes` Service, so `on_restore` is not called.
            if mirror.shape and mirror.epoch:
                mirror.end_epoch()
            return SourcePosition(resource_type, uid, version, is_cloud=True)
        if version < reached and await present_version(self._cloud, self._resource.path) < reached:
            self.note_restore(mirror)
        return SourcePosition(resource_type, mirror.epoch_for_list(), version, is_cloud=True)

    def note_restore(self, mirror: Mirror) -> None:
        """Ends the mirror's epoch at once, because the evidence may be gone by the time that a list succeeds."""
        self.skipped = None
        if mirror.end_epoch():
            self._on_restore()

    async def can_resume(self, mirror: Mirror, selection: dict[str, str]) -> bool:
        """Whether the cluster's history up to the mirror's version is the one that the mirror has followed."""
        if self.before_resuming:
            await self.before_resuming()
        if mirror.epoch_over:
            return False
        newest, version = self._witness(mirror.snapshot().entries()), mirror.version
        last_event = self._witness(each.entry for each in mirror.events_after(mirror.last_event_at(version) - 1))
        floor = 0
        witness, skipped = last_event or newest, self.skipped
        if skipped and (witness.version if witness else 0) < skipped.version <= version:
            witness = skipped
        if witness:
            replayed, floor = await cluster_history.replay(self._cloud, witness)
            if replayed:
                return True
        if newest and await cluster_history.examine(self._cloud, newest) is Finding.LOST:
            self.note_restore(mirror)
            return False
        if floor > version or (witness and not floor):
            return False
        # The resource has had no event since this apiserver started, which may or may not have been for a restore.
        present_floor = await cluster_history.watch_cache_floor(self._cloud)
        if present_floor is not None and present_floor == self._known_floor:
            return True
        if not witness and await cluster_history.is_too_old(self._cloud, self._resource.path, version):
            return False
        listing = await list_metadata(self._cloud, self._resource.path, **selection)
        listed = {each.key: each.version for each in listing.items}
        if mirror.is_contradicted_by(listed.items()):
            self.note_restore(mirror)
            return False
        # An object that has gone may have gone before the mirror's version, in another history.
        # Nor can a write that a narrowed mirror has skipped be told from one of another history.
        has_gone = any(key not in listed for key in mirror.snapshot().keys)
        if resumable := not (has_gone or any(mirror.unseen_writes(listed.items()))):
            self._known_floor = present_floor
        return resumable

    async def check_for_restore(self, mirror: Mirror) -> None:
        """Asks the apiserver about a mirror that another source fills, and ends its epoch if there was a restore."""
        newest = self._witness(mirror.snapshot().entries())
        lost = newest and await cluster_history.examine(self._cloud, newest) is Finding.LOST
        if lost or not await self.has_reached(mirror.version):
            self.note_restore(mirror)

    async def require_present_history(self, entries: Iterable[CachedObject]) -> None:
        """Raises WireError if the objects are from before a restore.

        It is for objects from a gateway or coordinator, which may itself have been cut off during the restore.
        """
        newest = self._witness(entries)
        if newest and await cluster_history.examine(self._cloud, newest) is Finding.LOST:
            raise WireError("it holds objects from before the cluster was restored")

    async def feed(self, reflector: Reflector, until_started: Callable[[], Awaitable[None]] | None) -> None:
        """Runs `Reflector.follow` once with this source.

        With `until_started`, a 403, 404 or 405 is retried once after awaiting it: an apiserver that is still starting
        refuses requests that it will later allow.
        """
        try:
            await reflector.follow(self)
        except ApiError as error:
            if error.code not in REFUSALS or not until_started:
                raise
            await until_started()
            await reflector.follow(self)

    async def has_reached(self, version: int) -> bool:
        """Whether the cluster has reached that version. If not, it was restored from an earlier backup."""
        return await present_version(self._cloud, self._resource.path) >= version

    def _witness(self, entries: Iterable[CachedObject]) -> Witness | None:
        newest = max(entries, key=attrgetter("version"), default=None)
        return Witness(self._resource, newest.namespace, newest.name, newest.version) if newest else None

    async def _identify_cluster(self) -> tuple[str, int]:
        """Returns the cluster's UID, which is empty if we may not read it, and its present version."""
        with suppress_codes(ApiError, 403):
            return await cluster_history.identify_cluster(self._cloud)
        return "", await present_version(self._cloud, self._resource.path)

    async def _discover(self) -> ResourceType:
        resource = self._resource
        if resource in PROTOBUF_TYPES:
            return PROTOBUF_TYPES[resource]
        for each in (await self._cloud.call_as(_Discovery, "GET", resource.discovery_path)).resources:
            if each.name == resource.name:
                return ResourceType(resource, each.kind, each.namespaced, each.short_names)
        raise no_such_path()
