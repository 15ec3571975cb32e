"""A few objects that filters depend on, kept up to date as the node."""

from __future__ import annotations

import asyncio
import enum
import random
from urllib.parse import urlencode

import structlog

from kubewire import limits
from kubewire.decoding import METADATA_ONLY, split_event
from kubewire.editing import Json
from kubewire.entries import decode_json, key_of
from kubewire.errors import PEER_ERRORS, ApiError, WireError
from kubewire.framing import Framer
from kubewire.negotiation import Encoding
from kubewire.tasks import Backoff, Signal, now
from yurthub.cloud import Cloud
from yurthub.link import Link

log = structlog.get_logger()

_WATCH_SECONDS = (1800, 3600)
_LONGEST_PAUSE = 300.0
_DOUBT_SECONDS = 15.0  # an apiserver that is starting forbids what RBAC allows


class Detail(enum.Enum):
    """By the Accept header of a list."""

    WHOLE = Encoding.JSON.value
    METADATA = METADATA_ONLY
    NAMES = "application/json;as=Table;g=meta.k8s.io;v=v1"
    """A row is a fraction of a Node's metadata, which is sent again whenever its status is reported."""


class Watched:
    """Unlike a mirror it has no history and asks for no bookmarks: its list costs the link less than they would."""

    def __init__(self, path: str, selection: dict[str, str], detail: Detail) -> None:
        self._path, self._accept = path, detail.value
        self._selection = selection | ({"includeObject": "None"} if detail is Detail.NAMES else {})
        self.objects: dict[str, Json] | None = None
        """None until it has been listed, and again once that is refused."""
        self.tried = False
        self.refusal: ApiError | None = None
        self.revision = 0
        self._refused_at = 0.0

    async def run(self, cloud: Cloud, link: Link, link_changed: Signal, changed: Signal) -> None:
        backoff, version = Backoff(0.5, _LONGEST_PAUSE), ""
        while True:
            began, recoveries = now(), link.recoveries
            try:
                if not version:
                    version = await self._list(cloud)
                    self._changed(changed)
                version = await self._watch(cloud, version, changed)
            except PEER_ERRORS as error:
                log.debug("an input of the filters cannot be read", path=self._path, error=str(error))
                version = ""  # the cluster may have been restored meanwhile
                if isinstance(error, ApiError) and error.code in (403, 404):
                    self.refusal, self._refused_at = error, self._refused_at if self.refusal else now()
                    self.objects = None if now() - self._refused_at > _DOUBT_SECONDS else self.objects
                self._changed(changed)
            if now() - began > 60 or await link_changed.until(lambda: link.recoveries != recoveries, backoff.delay()):  # noqa: B023
                backoff.reset()
            await link_changed.until(lambda: not link.down)

    def _changed(self, changed: Signal) -> None:
        self.tried, self.revision = True, self.revision + 1
        changed.notify()

    def _target(self, **parameters: object) -> str:
        return f"{self._path}?{urlencode(self._selection | parameters)}"

    async def _list(self, cloud: Cloud) -> str:
        with await cloud.ask(self._target(), self._accept) as reply:
            listing = decode_json(await reply.read(limits.LIST_BODY), Json)
        self.objects, self.refusal = _named(listing) or dict(map(_keyed, listing.get("items") or ())), None
        return _version(listing)

    async def _watch(self, cloud: Cloud, version: str, changed: Signal) -> str:
        assert self.objects is not None
        target = self._target(watch="true", resourceVersion=version, timeoutSeconds=random.randint(*_WATCH_SECONDS))
        framer = Framer(Encoding.JSON)
        with await cloud.ask(target, self._accept.replace("MetadataList", "Metadata")) as reply:
            async for chunk in reply.plain_chunks():
                for frame in framer.feed(chunk):
                    event_type, body = split_event(frame, Encoding.JSON)
                    whole = decode_json(body, Json)
                    version = _version(whole)
                    for key, found in (_named(whole) or dict([_keyed(whole)])).items():
                        if event_type == "DELETED":
                            self.objects.pop(key, None)
                        elif event_type != "BOOKMARK":
                            self.objects[key] = found
                    self._changed(changed)
                await asyncio.sleep(0)
        return version


def _named(table: Json) -> dict[str, Json]:
    """Empty unless it is a Table."""
    return {str(row["cells"][0]): {} for row in table.get("rows") or () if row.get("cells")}


def _keyed(found: Json) -> tuple[str, Json]:
    metadata = found.get("metadata") if isinstance(found, dict) else None
    if not isinstance(metadata, dict):
        raise WireError("an object has no metadata")
    metadata.pop("managedFields", None)
    return key_of(metadata.get("namespace", ""), metadata.get("name", "")), found


def _version(found: Json) -> str:
    return str(_keyed(found)[1]["metadata"].get("resourceVersion", ""))
