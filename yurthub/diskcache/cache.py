"""The offline cache's entry point for the rest of the hub."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from kubewire.api.negotiation import Encoding
from kubewire.api.options import ReadOptions
from kubewire.api.resources import EVENTS, Resource
from kubewire.client.messages import Response
from kubewire.codec.forms import Form
from kubewire.errors import ApiError
from kubewire.mirror import Mirror
from kubewire.runtime.metrics import Metric, counter, gauge
from kubewire.server.listener import accept_header
from kubewire.watchcache.query import Query
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.diskcache import amendments, health
from yurthub.diskcache.cache_request import OBJECT_SUBRESOURCES, CacheRequest, InFlight, without_own_namespace
from yurthub.diskcache.cached_list import CachedList
from yurthub.diskcache.documents import DocumentCache, canonical_path
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import Kind
from yurthub.diskcache.maintenance import CacheMaintenance
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.not_found import NotFoundRecorder
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.purging import Purger
from yurthub.diskcache.reader import CacheReader
from yurthub.diskcache.recording import ReplyRecorder
from yurthub.diskcache.refill import Refiller
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.tokens import TokenOwners
from yurthub.diskcache.watch_recorder import FindInitialEvents, RecordedWatch, WatchRecorder
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_DOCUMENTS = re.compile(r"/(version|api(/[^/]+)?|apis(/[^/]+){0,2}|openapi/v2|openapi/v3(/.+)?)")
_PLAIN_SUBRESOURCES = ("", "status", "scale")


class DiskCache(Component):
    """Records the cloud's replies to reads, and answers from them while the cloud cannot be reached."""

    def __init__(self, settings: Settings, cloud: CloudClient, link: Link) -> None:
        """Raises ConfigError for a key that cannot be used."""
        self._cloud, self._link, self._size_limit = cloud, link, settings.cache_max_size
        self._excluded = {*EVENTS, *(each.qualified_name for each in settings.cache_exclude_resources)}
        self._own_state_only = settings.working_mode == "cloud"
        """True with `--working-mode cloud`: a node beside its apiserver caches no objects or discovery."""
        self._in_flight: WeakKeyDictionary[RequestContext, InFlight] = WeakKeyDictionary()
        store = self.store = CacheStore(settings.disk_cache_path, Keyring(settings.cache_key_file, settings.root_dir))
        object_store = self.object_store = ObjectStore(store, settings.node_name)
        documents = self.documents = DocumentCache(store)
        self._recorder = ReplyRecorder(store, object_store, documents, settings.cache_max_size)
        self._not_found = NotFoundRecorder(object_store, documents, self._recorder, cloud)
        self._reader = CacheReader(store, object_store, documents, link)
        self._watches = WatchRecorder(store, object_store, self._recorder, link)
        self.tokens = TokenOwners(store, cloud, object_store.pod_uids, lambda uid: uid in object_store.gone_pods)
        self.refiller = Refiller(store, object_store, self._recorder, self.tokens, cloud)
        self.purger = Purger(store, self._recorder, self.tokens, self.refiller)
        self.mirrors = SavedMirrors(store, self.excludes, settings.node_name)
        object_store.on_pods_gone.append(self.tokens.forget_pods)
        flushers = [self.tokens.keep, self.mirrors.keep, self._recorder.forget_abandoned]
        self.maintenance = CacheMaintenance(store, object_store, link, settings, flushers)

    def loops(self) -> Loops:
        return {"the cache's upkeep": self.maintenance.run}

    def status(self) -> dict[str, Any]:
        self.maintenance.gather()
        store = self.store
        size = {"entries": len(store.collections), "bytes": store.size, "limit": self._size_limit}
        return {"cache": size | {"unsaved": store.due + self._recorder.pending}}

    def problems(self) -> Iterable[str]:
        return [self.store.problem or self.maintenance.problem or self.refiller.problem]

    def metrics(self) -> Iterator[Metric]:
        store = self.store
        yield gauge("yurthub_cache_healthy", "1 while the offline cache has no problem.", not any(self.problems()))
        yield gauge("yurthub_cache_entries", "Lists, objects and documents in it.", len(store.collections))
        yield gauge("yurthub_cache_bytes", "Their size, as --cache-max-size counts it.", store.size)
        yield counter("yurthub_cache_written_bytes", "Objects' bytes written to its file.", store.bytes_written)
        yield counter("yurthub_cache_evictions", "Entries removed for room or as unused.", self.maintenance.evicted)

    async def start(self) -> None:
        await self.store.open()
        for key in [*self.store.collections, *self.store.locked]:
            is_own_state = key.kind in (Kind.STATE, Kind.TOKENS)
            if key.qualified_name in self._excluded or (self._own_state_only and not is_own_state):
                self.store.drop(key)
        await self.tokens.load()
        self.refiller.load()

    async def close(self) -> None:
        await self._watches.tasks.close()
        await self.refiller.close()
        await self._recorder.close()
        await self.tokens.close()
        self.maintenance.gather()
        await self.store.close()

    def notice(self, context: RequestContext) -> None:
        """Called for each request as it arrives, to track it as in flight and to start any refill for its caller."""
        info = context.info
        if self._link.healthy:
            self.refiller.heard_from(context.caller)
        if info.resource and info.verb != "watch" and info.subresource in OBJECT_SUBRESOURCES:
            in_flight = self._in_flight[context] = self.object_store.requests.begin(without_own_namespace(info))
            if info.verb == "get":
                in_flight.mirrored = self.mirrors.version_of(info.resource, in_flight.name or "")

    def read_of(self, owner: str, context: RequestContext, options: ReadOptions) -> CacheRequest:
        if health.is_health_path(context.info.path):
            info = health.with_canonical_query(context.info, context.request.raw_path)
            return CacheRequest(owner, info, options, health.ACCEPT)
        return CacheRequest(
            owner, without_own_namespace(context.info), options, context.accept, self._in_flight.get(context)
        )

    async def tap(
        self,
        context: RequestContext,
        reply: Response,
        until_end: ExitStack,
        *,
        gzipped: bool,
        initial: FindInitialEvents | None,
    ) -> replies.Tap | None:
        """Returns a wrapper that records a read's reply as it streams by, or None if the reply is not to be cached.

        A 403 removes what the caller had cached for that read. `initial` may know what a watch begins with.
        """
        options = self._options(context) if reply.status in (200, 403, 404) else None
        owner = options and await self.tokens.confirm(context.caller)
        if not (options and owner):
            return None
        read = self.read_of(owner, context, options)
        if reply.status == 404:
            return self._not_found.tap(read, reply) if not gzipped else None
        if reply.status == 200:
            self.documents.forget_404(read)
        if read.info.verb == "watch":
            encoding = Encoding.of(reply.header("content-type")) if reply.status == 200 else None
            form = next((each for each in read.forms if each.encoding is encoding), None)
            ask = self._cloud.as_caller(context.caller).get
            return until_end.enter_context(RecordedWatch(self._watches, read, form, ask, initial)).tap if form else None
        if reply.status == 403:
            self.object_store.forbidden(read)
            self.documents.forget(read)
            return None
        return self._recorder.tap(read, reply, gzipped=gzipped)

    async def answer(self, context: RequestContext) -> replies.PendingReply | None:
        """Answers a read from the cache. Returns None if the cloud has never given this caller that answer.

        Raises ApiError for a cached 404.
        """
        await self.settled()
        options, owner = self._options(context), self.tokens.owner(context.caller)
        if not (options and owner):
            return None
        return await self._reader.answer(self.read_of(owner, context, options), accept_header(context.request))

    def amendments(self, context: RequestContext, query: Query, mirror: Mirror) -> amendments.Amendments | None:
        """Returns what the caller has written or read that the mirror lacks. Await `settled` first."""
        if not (owner := self.tokens.owner(context.caller)):
            return None
        self.mirrors.keep()  # which drops cached entries from an earlier epoch than the mirror's
        read = self.read_of(owner, context, query.options)
        return amendments.find(self.store, self.object_store, read, query, mirror, self.mirrors.reached(mirror))

    async def settled(self) -> None:
        """Waits until every reply that a client has had is in the store."""
        await self._recorder.settled()

    def version_for(self, context: RequestContext) -> int | None:
        """Returns the resourceVersion of the entry that would answer the read, or None if there is none."""
        options, owner = self._options(context), self.tokens.owner(context.caller)
        found = self.object_store.find(self.read_of(owner, context, options)) if options and owner else None
        return found.collection.version if found else None

    def finder(self, context: RequestContext, form: Form) -> Callable[[], CachedList | None]:
        """Returns a function that finds the list which the caller's watch keeps up to date, in that form."""
        caller, info, options = context.caller, context.info, self._options(context)

        def find() -> CachedList | None:
            if not (options and (owner := self.tokens.owner(caller))):
                return None
            found = self.store.collections.get(CacheRequest(owner, info, options, "").list_key(form))
            return CachedList(self.store, found) if found else None

        return find

    def excludes(self, resource: Resource) -> bool:
        return self._own_state_only or resource.qualified_name in self._excluded

    def _options(self, context: RequestContext) -> ReadOptions | None:
        """Returns the read's options, or None if the request is not a cacheable read."""
        info = context.info
        if self._own_state_only or info.method != "GET" or replies.asks_upgrade(context.request):
            return None
        if health.is_health_path(info.path):
            return ReadOptions() if context.caller.authorization else None
        if info.resource is None:
            return ReadOptions() if _DOCUMENTS.fullmatch(canonical_path(info.path)) else None
        if not info.plain or info.subresource not in _PLAIN_SUBRESOURCES or self.excludes(info.resource):
            return None
        try:
            options = context.options()
        except ApiError:
            return None
        return None if options.ambiguous else options
