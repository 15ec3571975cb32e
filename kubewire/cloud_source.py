"""The apiserver as a mirror's source, and how a restored or rebuilt cluster is told from the one before."""

from __future__ import annotations

import secrets
from typing import Protocol

import msgspec

from kubewire.client.messages import Response
from kubewire.decoding import METADATA_ONLY, Listing, decode_list, item_stamp
from kubewire.entries import decode_json
from kubewire.errors import ApiError, no_such_path
from kubewire.feed import Feed, Position
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.resources import PROTOBUF_TYPES, Resource, ResourceType

REFUSALS = (403, 404, 405)
_CLUSTER_SERVICE = "/api/v1/namespaces/default/services?fieldSelector=metadata.name%3Dkubernetes"


class Apiserver(Protocol):
    async def ask(self, target: str, accept: str) -> Response:
        """A successful reply. Raises LinkError or ApiError."""

    async def until_ready(self) -> None: ...


class _Described(msgspec.Struct, rename="camel"):
    name: str
    kind: str
    namespaced: bool = False
    short_names: tuple[str, ...] = ()


class _Discovery(msgspec.Struct):
    resources: list[_Described]


def cluster_of(epoch: str) -> str:
    return epoch.partition("/")[0]


def next_epoch(epoch: str) -> str:
    """An epoch is the UID of the `kubernetes` Service and, after a restore, a random suffix."""
    return f"{cluster_of(epoch)}/{secrets.token_hex(4)}"


async def _small_list(cloud: Apiserver, target: str) -> Listing:
    with await cloud.ask(target, METADATA_ONLY) as reply:
        return decode_list(await reply.read(), Encoding.JSON)


async def present_version(cloud: Apiserver, resource: Resource) -> int:
    """The version of the storage that holds the resource, for the price of one object's metadata."""
    return (await _small_list(cloud, f"{resource.path}?limit=1")).version


class CloudSource:
    distant = True

    def __init__(self, cloud: Apiserver, resource: Resource) -> None:
        self._cloud, self._resource = cloud, resource

    async def get(self, target: str, accept: str, epoch: str) -> Response:
        return await self._cloud.ask(target, accept)

    async def release(self) -> str:
        try:
            with await self._cloud.ask("/version", Encoding.JSON.value) as reply:
                return str(decode_json(await reply.read(), dict[str, object]).get("gitVersion", ""))
        except ApiError:
            return ""

    async def locate(self, mirror: Mirror) -> Position:
        # A watch from a version that the cloud has not reached would wait in silence, so look first.
        resource_type = await self._discover()
        uid, version = await self._identify_cluster()
        if not mirror.shape or (uid and not mirror.epoch.startswith(uid)):
            return Position(resource_type, uid, version)
        if version < mirror.version and await present_version(self._cloud, self._resource) < mirror.version:
            mirror.epoch_over = True  # remembered, because the cloud may have passed it by the time a list succeeds
        return Position(resource_type, next_epoch(mirror.epoch) if mirror.epoch_over else mirror.epoch, version)

    async def feed(self, feed: Feed, *, doubt_refusal: bool) -> None:
        """Doubt one that would cost a mirror: an apiserver that is starting refuses what it will soon allow."""
        try:
            await feed.follow(self)
        except ApiError as error:
            if error.code not in REFUSALS or not doubt_refusal:
                raise
            await self._cloud.until_ready()
            await feed.follow(self)

    async def has_reached(self, version: int) -> bool:
        """False means that the cluster was restored from a backup made before that version."""
        if (await self._identify_cluster())[1] >= version:
            return True
        # A resource can be kept in an etcd of its own, with versions of its own.
        return await present_version(self._cloud, self._resource) >= version

    async def _identify_cluster(self) -> tuple[str, int]:
        """Its UID, which is empty if it cannot be read, and its present version."""
        try:
            listing = await _small_list(self._cloud, _CLUSTER_SERVICE)
        except ApiError as error:
            if error.code != 403:
                raise
            return "", await present_version(self._cloud, self._resource)
        return item_stamp(listing.items[0], Encoding.JSON).uid if listing.items else "", listing.version

    async def _discover(self) -> ResourceType:
        resource = self._resource
        if resource in PROTOBUF_TYPES:
            return PROTOBUF_TYPES[resource]
        with await self._cloud.ask(resource.discovery_path, Encoding.JSON.value) as reply:
            discovery: _Discovery = decode_json(await reply.read(), _Discovery)
        for each in discovery.resources:
            if each.name == resource.name:
                return ResourceType(resource, each.kind, each.namespaced, each.short_names)
        raise no_such_path()
