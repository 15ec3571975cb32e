"""Lists and watches of objects' metadata alone, which show what has changed for a fraction of the bytes."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import NamedTuple
from urllib.parse import quote, urlencode

import msgspec

from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.api.resources import Resource
from kubewire.client.rest import RestClient
from kubewire.codec.decoding import METADATA_ONLY, split_event
from kubewire.codec.objects import decode_json, key_of, parse_version
from kubewire.reflector.listwatch import watch_frames

METADATA_OF_ONE = METADATA_ONLY.replace("MetadataList", "Metadata")


class ObjectMeta(msgspec.Struct, rename="camel", frozen=True):
    """The fields that identify one version of an object. A bookmark has only the version."""

    resource_version: str
    name: str = ""
    namespace: str = ""
    uid: str = ""

    @property
    def key(self) -> str:
        return key_of(self.namespace, self.name)

    @property
    def version(self) -> int:
        return parse_version(self.resource_version)


class MetadataList(NamedTuple):
    """The reply to a metadata-only list, `PartialObjectMetadataList` in the API."""

    version: int
    items: list[ObjectMeta]
    complete: bool
    """False if a `limit` cut it short."""


class _Object(msgspec.Struct):
    metadata: ObjectMeta


class ListMeta(msgspec.Struct, rename="camel"):
    """A list's resourceVersion, and the token for its next page if there is one."""

    resource_version: str
    more: str = msgspec.field(default="", name="continue")


class _List(msgspec.Struct):
    metadata: ListMeta
    items: list[_Object] | None = None


def collection_path(resource: Resource, namespace: str = "") -> str:
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{resource.discovery_path}{scope}/{resource.name}"


def named(name: str) -> dict[str, str]:
    """Returns the query parameter that selects one object by name, or no parameter for an empty name."""
    escaped = name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    return {"fieldSelector": f"metadata.name={escaped}"} if name else {}


NO_NAME = "-"
"""A name that no object has, since it is not a DNS name. If one had it, that would only make a reply larger."""
NOTHING = named(NO_NAME)


def parse_metadata_list(body: bytes) -> MetadataList:
    found: _List = decode_json(body, _List)
    items = [each.metadata for each in found.items or ()]
    return MetadataList(parse_version(found.metadata.resource_version), items, not found.metadata.more)


async def list_metadata(cloud: RestClient, path: str, **parameters: object) -> MetadataList:
    with await cloud.get(f"{path}?{urlencode(parameters)}".removesuffix("?"), METADATA_ONLY) as reply:
        return parse_metadata_list(await reply.read(limits.LIST_BODY))


async def get_metadata(cloud: RestClient, path: str, name: str) -> ObjectMeta:
    with await cloud.get(f"{path}/{quote(name, safe='')}", METADATA_OF_ONE) as reply:
        found: _Object = decode_json(await reply.read(), _Object)
    return found.metadata


async def watch_metadata(
    cloud: RestClient, path: str, after: int, seconds: int, **parameters: object
) -> AsyncGenerator[tuple[str, ObjectMeta]]:
    """Yields each event's type and metadata, until the server ends the watch.

    An ERROR event is raised as an ApiError.
    """
    query = urlencode({"watch": 1, "resourceVersion": after, "timeoutSeconds": seconds} | parameters)
    with await cloud.get(f"{path}?{query}", METADATA_OF_ONE) as reply:
        async for frames in watch_frames(reply, Encoding.JSON):
            for frame in frames:
                event_type, body = split_event(frame, Encoding.JSON)
                yield event_type, decode_json(body, _Object).metadata
