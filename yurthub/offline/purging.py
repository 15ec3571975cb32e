"""Removes a cluster's old history from the offline cache, and fetches again what no client would ask for.

Clients that watch are sent 410, and list again by themselves. But some reads are made only when a program starts, such
as kubelet's of its CSINode, and without those the node could not reboot offline. The hub repeats each as the caller
that had made it, when it next hears from that caller.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote

import structlog

from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.metadata import collection_path
from kubewire.options import ReadOptions
from kubewire.requests import parse_request
from kubewire.resources import Resource
from kubewire.tasks import Owner
from yurthub.cloud import Cloud
from yurthub.identity import NODE as NODE_CALLER
from yurthub.identity import Caller
from yurthub.offline.documents import NOT_FOUND
from yurthub.offline.forms import Form
from yurthub.offline.holdings import Holdings, Read
from yurthub.offline.keys import NODE, Key, Kind
from yurthub.offline.recording import Recorder
from yurthub.offline.store import Store
from yurthub.offline.tokens import Tokens

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Loss:
    """How much of what the hub holds is of another history."""

    rebuilt: bool = False
    shared_up_to: int = 0
    """If it is not 0, the cluster has only failed to confirm the objects that are newer than this."""


class Purger:
    """Drops what a restore or a rebuild has made untrue, and refills the cache."""

    def __init__(self, store: Store, holdings: Holdings, recorder: Recorder, tokens: Tokens, cloud: Cloud) -> None:
        self._store, self._holdings, self._recorder, self._tokens = store, holdings, recorder, tokens
        self._cloud, self._tasks = cloud, Owner()
        self._to_repeat: dict[str, set[tuple[str, str]]] = {}
        """By owner: the target and the Accept header of each read."""

    async def close(self) -> None:
        await self._tasks.close()

    async def purge(self, loss: Loss) -> None:
        """The disk has forgotten too by the time this returns, if it can be written."""
        await self._recorder.settled()
        for key in list(self._lost_keys(loss)):
            self._store.drop(key)
            if request := _request_for(key):
                self._to_repeat.setdefault(key.owner, set()).add(request)
        if loss.rebuilt:
            self._tokens.forget_all()
        await self._store.save()
        self.heard_from(NODE_CALLER)

    def heard_from(self, caller: Caller) -> None:
        if self._to_repeat and (owner := self._tokens.owner(caller)) and owner in self._to_repeat:
            self._tasks.spawn(self._refill(caller, owner, self._to_repeat.pop(owner)))

    def _lost_keys(self, loss: Loss) -> Iterator[Key]:
        if not loss.shared_up_to:
            yield from (key for key in self._store.locked if loss.rebuilt or key.kind is not Kind.TOKENS)
        for key, collection in self._store.collections.items():
            if loss.shared_up_to:
                newer = any(each.version > loss.shared_up_to for each in collection.held.values())
                lost = newer and key.kind in (Kind.LIST, Kind.OBJECT) and key.owner != NODE
            elif key.kind is Kind.GRANT:
                # kubelet keeps a token for most of an hour. That of a pod which the restore has lost goes with the pod.
                lost = loss.rebuilt or key.owner != NODE or not collection.held[""].uid
            else:
                lost = key.kind not in (Kind.STATE, Kind.TOKENS)
            if lost:
                yield key

    async def _refill(self, caller: Caller, owner: str, requests: set[tuple[str, str]]) -> None:
        for target, accept in sorted(requests):
            try:
                await self._repeat(caller, owner, target, accept)
            except PEER_ERRORS as error:
                if not isinstance(error, ApiError) or error.code >= 429:
                    self._to_repeat.setdefault(owner, set()).update(requests)
                    return
            requests.remove((target, accept))
        await self._recorder.settled()
        log.info("the offline cache has been filled again", owner=owner)

    async def _repeat(self, caller: Caller, owner: str, target: str, accept: str) -> None:
        api = parse_request("GET", target)
        in_flight = self._holdings.requests.begin(api) if api.resource else None
        with await self._cloud.ask(target, accept, caller=caller) as reply:
            tap = self._recorder.tap(Read(owner, api, ReadOptions(), accept, in_flight), reply, gzipped=False)
            async for _ in tap(reply.plain_chunks()):
                pass


def _request_for(key: Key) -> tuple[str, str] | None:
    """For a get of an object or of discovery."""
    if key.kind is Kind.DOCUMENT and not (key.resource or key.selectors) and key.form != NOT_FOUND:
        return quote(key.name), key.form
    if key.kind is Kind.OBJECT and not (form := Form.parse(key.form)).view:
        path = collection_path(Resource(*key.resource.split("/")), key.namespace)
        return f"{path}/{quote(key.name, safe='')}", form.encoding.value
    return None
