"""The offline cache as the rest of the hub sees it: what a request leaves in it, and what it can answer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from kubewire.api.negotiation import Encoding
from kubewire.api.options import ReadOptions
from kubewire.api.resources import EVENTS, Resource
from kubewire.client.messages import Response
from kubewire.errors import ApiError
from kubewire.mirror import Mirror
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.server.listener import accept_header
from kubewire.watchcache.query import Query
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache import amendments
from yurthub.diskcache.cache_request import OBJECT_SUBRESOURCES, Read, without_own_namespace
from yurthub.diskcache.documents import Documents, canonical_path
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.in_flight import InFlight
from yurthub.diskcache.keys import Kind
from yurthub.diskcache.maintenance import Upkeep
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.not_found import NotFound
from yurthub.diskcache.object_store import Holdings
from yurthub.diskcache.purging import Purger
from yurthub.diskcache.reader import Replay
from yurthub.diskcache.recording import Recorder
from yurthub.diskcache.refill import Refiller
from yurthub.diskcache.store import Store
from yurthub.diskcache.tokens import Tokens
from yurthub.diskcache.watch_recorder import Follower, WatchRecorder
from yurthub.request import replies
from yurthub.request.context import Exchange
from yurthub.upstream.client import Cloud
from yurthub.upstream.link import Link

_DOCUMENTS = re.compile(r"/(version|api(/[^/]+)?|apis(/[^/]+){0,2}|openapi/v2|openapi/v3(/.+)?)")
_PLAIN_SUBRESOURCES = ("", "status", "scale")


class Cache(Component):
    def __init__(self, settings: Settings, cloud: Cloud, link: Link) -> None:
        """Raises ConfigError for a key that cannot be used."""
        self._cloud, self._link, self._size_limit = cloud, link, settings.cache_max_size
        self._excluded = {*EVENTS, *(each.qualified_name for each in settings.cache_exclude_resources)}
        self._own_state_only = settings.working_mode == "cloud"
        """A node beside its apiserver keeps no objects or discovery for use offline."""
        self._in_flight: WeakKeyDictionary[Exchange, InFlight] = WeakKeyDictionary()
        store = self.store = Store(settings.disk_cache_path, Keyring(settings.cache_key_file, settings.root_dir))
        holdings = self.holdings = Holdings(store, settings.node_name)
        documents = self.documents = Documents(store)
        self._recorder = Recorder(store, holdings, documents, settings.cache_max_size)
        self._not_found = NotFound(holdings, documents, self._recorder, cloud)
        self._replay = Replay(store, holdings, documents, link)
        self._watches = WatchRecorder(store, holdings, self._recorder, link)
        self.tokens = Tokens(store, cloud, holdings.pod_uids, lambda uid: uid in holdings.gone_pods)
        self._refiller = Refiller(store, holdings, self._recorder, self.tokens, cloud)
        self.purger = Purger(store, self._recorder, self.tokens, self._refiller)
        self.mirrors = SavedMirrors(store, self.excludes)
        holdings.on_pods_gone.append(self.tokens.forget_pods)
        keepers = [self.tokens.keep, self.mirrors.keep, self._recorder.forget_abandoned]
        self.upkeep = Upkeep(store, holdings, link, settings, keepers)

    def loops(self) -> Loops:
        return {"the cache's upkeep": self.upkeep.run}

    def status(self) -> dict[str, Any]:
        self.upkeep.gather()
        store = self.store
        size = {"entries": len(store.collections), "bytes": store.size, "limit": self._size_limit}
        return {"cache": size | {"unsaved": store.due + self._recorder.pending}}

    def problems(self) -> Iterable[str]:
        return [self.store.problem or self.upkeep.problem or self._refiller.problem]

    def metrics(self) -> Iterator[Metric]:
        store = self.store
        yield gauge("yurthub_cache_healthy", "1 while the offline cache has no problem.", not any(self.problems()))
        yield gauge("yurthub_cache_entries", "Lists, objects and documents in it.", len(store.collections))
        yield gauge("yurthub_cache_bytes", "Their size, as --cache-max-size counts it.", store.size)
        yield counter("yurthub_cache_written_bytes", "Objects' bytes written to its file.", store.bytes_written)
        yield counter("yurthub_cache_evictions", "Entries removed for room or as unused.", self.upkeep.evicted)

    async def start(self) -> None:
        await self.store.open()
        for key in [*self.store.collections, *self.store.locked]:
            is_own_state = key.kind in (Kind.STATE, Kind.TOKENS)
            if key.qualified_name in self._excluded or (self._own_state_only and not is_own_state):
                self.store.drop(key)
        await self.tokens.load()
        self._refiller.load()

    async def close(self) -> None:
        await self._watches.tasks.close()
        await self._refiller.close()
        await self._recorder.close()
        await self.tokens.close()
        self.upkeep.gather()
        await self.store.close()

    def notice(self, exchange: Exchange) -> None:
        """Told of each request as it arrives."""
        api = exchange.api
        if self._link.healthy:
            self._refiller.heard_from(exchange.caller)
        if api.resource and api.verb != "watch" and api.subresource in OBJECT_SUBRESOURCES:
            in_flight = self._in_flight[exchange] = self.holdings.requests.begin(without_own_namespace(api))
            if api.verb == "get":
                in_flight.mirrored = self.mirrors.version_of(api.resource, in_flight.name or "")

    def read_of(self, owner: str, exchange: Exchange, options: ReadOptions) -> Read:
        return Read(owner, without_own_namespace(exchange.api), options, exchange.accept, self._in_flight.get(exchange))

    async def tap(
        self, exchange: Exchange, reply: Response, until_end: ExitStack, *, gzipped: bool
    ) -> replies.Tap | None:
        """For the reply to a read: what to pass its body through, if it is to be kept."""
        options = self._options(exchange) if reply.status in (200, 403, 404) else None
        owner = options and await self.tokens.confirm(exchange.caller)
        if not (options and owner):
            return None
        read = self.read_of(owner, exchange, options)
        if reply.status == 404:
            return self._not_found.tap(read, reply) if not gzipped else None
        if reply.status == 200:
            self.documents.forget_404(read)
        if read.api.verb == "watch":
            encoding = Encoding.of(reply.header("content-type")) if reply.status == 200 else None
            form = next((each for each in read.forms if each.encoding is encoding), None)
            ask = self._cloud.as_caller(exchange.caller).get
            return until_end.enter_context(Follower(self._watches, read, form, ask)).tap if form else None
        if reply.status == 403:
            self.holdings.forbidden(read)
            self.documents.forget(read)
            return None
        return self._recorder.tap(read, reply, gzipped=gzipped)

    async def answer(self, exchange: Exchange) -> replies.Answer | None:
        """In place of the cloud. None for what this caller has never been given. Raises ApiError for a known 404."""
        await self.settled()
        options, owner = self._options(exchange), self.tokens.owner(exchange.caller)
        if not (options and owner):
            return None
        return await self._replay.answer(self.read_of(owner, exchange, options), accept_header(exchange.request))

    def amendments(self, exchange: Exchange, query: Query, mirror: Mirror) -> amendments.Amendments | None:
        """What its caller has written or been given that the mirror lacks. To be asked once `settled`."""
        if not (owner := self.tokens.owner(exchange.caller)):
            return None
        self.mirrors.keep()  # which drops what is of an earlier history than a mirror's
        return amendments.find(self.store, self.holdings, self.read_of(owner, exchange, query.options), query, mirror)

    async def settled(self) -> None:
        """Waits until every reply that a client has had is in the store."""
        await self._recorder.settled()

    def version_for(self, exchange: Exchange) -> int | None:
        """That of the entry which would answer the read, if there is one."""
        options, owner = self._options(exchange), self.tokens.owner(exchange.caller)
        found = self.holdings.find(self.read_of(owner, exchange, options)) if options and owner else None
        return found.collection.version if found else None

    def excludes(self, resource: Resource) -> bool:
        return self._own_state_only or resource.qualified_name in self._excluded

    def _options(self, exchange: Exchange) -> ReadOptions | None:
        """None unless it is a read that the cache is for."""
        api = exchange.api
        if self._own_state_only or api.method != "GET" or replies.asks_upgrade(exchange.request):
            return None
        if api.resource is None:
            return ReadOptions() if _DOCUMENTS.fullmatch(canonical_path(api.path)) else None
        if not api.plain or api.subresource not in _PLAIN_SUBRESOURCES or self.excludes(api.resource):
            return None
        try:
            options = exchange.options()
        except ApiError:
            return None
        return None if options.ambiguous else options
