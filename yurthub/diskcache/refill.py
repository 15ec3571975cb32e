"""Repeats the reads that a purge has dropped from the offline cache.

Clients that watch are sent 410, and list again by themselves, in their own time. But some reads are made only when a
program starts, such as kubelet's of its CSINode, and without those the node could not reboot offline. The hub repeats
each as the caller that had made it, when it next hears from that caller.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from urllib.parse import quote, urlencode

import msgspec

from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.api.resources import Resource
from kubewire.codec.forms import Form
from kubewire.errors import PEER_ERRORS, ApiError, LinkError
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, TaskOwner
from yurthub.diskcache.cache_request import CacheRequest, without_own_namespace
from yurthub.diskcache.documents import NOT_FOUND
from yurthub.diskcache.keys import HUB, NODE, Key, Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.recording import ReplyRecorder
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tokens import TokenOwners
from yurthub.request.caller import Caller
from yurthub.upstream.client import CloudClient

_KEY = Key(Kind.STATE, HUB, name="refill")
_ROUNDS = 5
_MOST_KEYS = 5000


class _Outstanding(msgspec.Struct):
    """The entries that have yet to be fetched again. It is a stored format."""

    keys: list[Key]
    format: int = 1


class Refiller:
    """Remembers, also across a restart, which entries to fetch again."""

    def __init__(
        self,
        store: CacheStore,
        object_store: ObjectStore,
        recorder: ReplyRecorder,
        tokens: TokenOwners,
        cloud: CloudClient,
    ) -> None:
        self._store, self._object_store, self._recorder, self._tokens = store, object_store, recorder, tokens
        self._cloud, self._tasks = cloud, TaskOwner()
        self._outstanding: dict[str, set[Key]] = {}
        """The keys that have yet to be fetched again, by owner."""
        self._under_way: set[str] = set()

    @property
    def problem(self) -> str:
        restored = "the cluster was restored, and the offline cache does not have the node's reads again yet"
        return restored if NODE in self._outstanding else ""

    def load(self) -> None:
        if saved := self._store.collections.get(_KEY):
            self.add(msgspec.json.decode(saved.about, type=_Outstanding).keys)

    async def close(self) -> None:
        await self._tasks.close()

    def add(self, dropped: Iterable[Key]) -> None:
        for key in filter(_request_for, dropped):
            self._outstanding.setdefault(key.owner, set()).add(key)
        self._keep()

    def heard_from(self, caller: Caller) -> None:
        owner = self._tokens.owner(caller) if self._outstanding else None
        if owner and owner in self._outstanding and owner not in self._under_way:
            self._under_way.add(owner)
            self._tasks.spawn(self._refill(caller, owner))

    def _keep(self) -> None:
        by_priority = sorted(self._outstanding, key=lambda owner: owner != NODE)
        if keys := [key for owner in by_priority for key in sorted(self._outstanding[owner])][:_MOST_KEYS]:
            self._store.replace(_KEY, msgspec.json.encode(_Outstanding(keys)), 0, {})
        elif _KEY in self._store.collections:
            self._store.drop(_KEY)

    async def _refill(self, caller: Caller, owner: str) -> None:
        """Fetches that owner's outstanding entries, in several rounds.

        An apiserver that has just started refuses what it will soon serve, so the first refusal is not final.
        """
        keys, backoff = self._outstanding[owner], Backoff(1, 30)
        try:
            for rounds_left in reversed(range(_ROUNDS)):
                for key in sorted(keys):
                    if key in self._store.collections or await self.fetch(caller, key, final=not rounds_left):
                        keys.discard(key)
                if not keys:
                    del self._outstanding[owner]
                    log.info("the offline cache has been filled again", owner=owner)
                    break
                await asyncio.sleep(backoff.delay())
        except LinkError:
            pass  # the rest is fetched when the caller is next heard from
        finally:
            self._under_way.discard(owner)
            self._keep()

    async def fetch(self, caller: Caller, key: Key, *, final: bool) -> bool:
        """Makes the read for one entry, and returns whether that entry is done with. Raises LinkError."""
        request = _request_for(key)
        assert request
        info = without_own_namespace(parse_request("GET", request[0]))
        in_flight = self._object_store.requests.begin(info) if info.resource else None
        try:
            with await self._cloud.as_caller(caller).get(*request) as reply:
                read = CacheRequest(key.owner, info, parse_options(info), request[1], in_flight)
                async for _ in self._recorder.tap(read, reply, gzipped=False)(reply.plain_chunks()):
                    pass
        except LinkError:
            raise
        except PEER_ERRORS as error:
            # A 404 names a missing object in `details`, but not a resource that is yet to be served.
            return final or (isinstance(error, ApiError) and error.code == 404 and "name" in (error.details or {}))
        await self._recorder.settled()
        return True


def _request_for(key: Key) -> tuple[str, str] | None:
    """Returns the target and the Accept header that would fetch the entry again.

    Only gets, discovery and the node's lists are repeated. Returns None for any other entry.
    """
    if key.kind is Kind.DOCUMENT and not (key.resource or key.selectors) and key.form != NOT_FOUND:
        return quote(key.name), key.form
    if key.kind not in (Kind.OBJECT, Kind.LIST) or (form := Form.parse(key.form)).view:
        return None
    path = collection_path(Resource(*key.resource.split("/")), key.namespace)
    if key.kind is Kind.OBJECT:
        return f"{path}/{quote(key.name, safe='')}", form.encoding.value
    # kubelet selects only by fields, whose values are names.
    fields = [term.removeprefix("field ") for term in key.selectors if term.startswith("field ")]
    if key.owner != NODE or len(fields) < len(key.selectors):
        return None
    return f"{path}?{urlencode({'fieldSelector': ','.join(fields)})}" if fields else path, form.encoding.value
