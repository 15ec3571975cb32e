"""The offline cache as the rest of the hub sees it: what a request leaves in it, and what it can answer."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from kubewire.client.messages import Response
from kubewire.errors import ApiError, WireError
from kubewire.mirror import Mirror
from kubewire.negotiation import Encoding
from kubewire.options import ReadOptions
from kubewire.queries import Query
from kubewire.resources import EVENTS, Resource
from kubewire.server import accept_header
from kubewire.tasks import Owner
from yurthub import forward
from yurthub.cloud import Cloud
from yurthub.config import Settings
from yurthub.exchange import Exchange
from yurthub.link import Link
from yurthub.offline import amendments, grants, pods
from yurthub.offline.documents import Documents, canonical_path
from yurthub.offline.following import Follower, Parts
from yurthub.offline.holdings import Holdings, Read, without_own_namespace
from yurthub.offline.mirrors import SavedMirrors
from yurthub.offline.not_found import NotFound
from yurthub.offline.purging import Purger
from yurthub.offline.recording import Recorder
from yurthub.offline.refill import Refiller
from yurthub.offline.replay import Replay
from yurthub.offline.sealing import Keyring
from yurthub.offline.statuses import is_status_patch
from yurthub.offline.store import Store
from yurthub.offline.tokens import Tokens
from yurthub.offline.upkeep import Upkeep
from yurthub.offline.warning import offline_warning
from yurthub.offline.writes import OBJECT_SUBRESOURCES, Writes, is_dry_run

_DOCUMENTS = re.compile(r"/(version|api(/[^/]+)?|apis(/[^/]+){0,2}|openapi/v2|openapi/v3(/.+)?)")
_PLAIN_SUBRESOURCES = ("", "status", "scale")

TakeBody = Callable[[bytes], None]


def _read(owner: str, exchange: Exchange, options: ReadOptions) -> Read:
    return Read(owner, without_own_namespace(exchange.api), options, exchange.accept, exchange.in_flight)


class Cache:
    def __init__(self, settings: Settings, cloud: Cloud, link: Link) -> None:
        """Raises ConfigError for a key that cannot be used."""
        self._cloud = cloud
        self._excluded = {*EVENTS, *(each.qualified_name for each in settings.cache_exclude_resources)}
        store = self.store = Store(settings.disk_cache_path, Keyring(settings.cache_key_file, settings.root_dir))
        holdings = self._holdings = Holdings(store, settings.node_name)
        documents = self._documents = Documents(store)
        self._recorder = Recorder(store, holdings, documents, settings.cache_max_size)
        self._not_found = NotFound(holdings, documents, self._recorder, cloud)
        self._replay = Replay(store, holdings, documents, link)
        self._parts = Parts(store, holdings, self._recorder, link, Owner())
        self.tokens = Tokens(store, cloud, holdings.pod_uids, lambda uid: uid in holdings.gone_pods)
        self._refiller = Refiller(store, holdings, self._recorder, self.tokens, cloud)
        self.purger = Purger(store, self._recorder, self.tokens, self._refiller)
        self.mirrors = SavedMirrors(store, self._excludes)
        self._writes = Writes(store, holdings, documents, self.mirrors)
        self.pods = pods.LivePods(store, holdings, settings.node_name)
        self.grants = grants.Grants(store, self.tokens)
        holdings.on_pods_gone += [self.tokens.forget_pods, self.grants.forget_pods, self.pods.forget]
        keepers = [self.tokens.keep, self.mirrors.keep, self.pods.keep, self._recorder.forget_abandoned]
        self.upkeep = Upkeep(store, holdings, link, settings, keepers)

    @property
    def unsaved(self) -> int:
        return self.store.due + self._recorder.pending

    @property
    def problem(self) -> str:
        return self.store.problem or self.upkeep.problem or self._refiller.problem

    async def open(self) -> None:
        await self.store.open()
        for key in [*self.store.collections, *self.store.locked]:
            if key.qualified_name in self._excluded:
                self.store.drop(key)
        await self.tokens.load()
        await self.pods.load()
        self._refiller.load()

    async def close(self) -> None:
        await self._parts.tasks.close()
        await self._refiller.close()
        await self._recorder.close()
        await self._writes.close()
        await self.tokens.close()
        self.upkeep.gather()
        await self.store.close()

    def notice(self, exchange: Exchange) -> None:
        """Told of each request as it arrives."""
        api = exchange.api
        if self._parts.link.healthy:
            self._refiller.heard_from(exchange.caller)
        if exchange.caller.is_node:
            self.pods.kubelet.notice(api)
        if api.resource and api.verb != "watch" and api.subresource in OBJECT_SUBRESOURCES:
            exchange.in_flight = self._holdings.requests.begin(_read("", exchange, ReadOptions()).api)
            if api.verb == "get":
                exchange.in_flight.mirrored = self.mirrors.version_of(api.resource, exchange.in_flight.name or "")

    def reads_body(self, exchange: Exchange) -> bool:
        """Whether its body matters here, and so must be in `exchange.body`."""
        api = exchange.api
        deletes = api.method == "DELETE" and api.resource is not None and not api.subresource
        return deletes or self._is_token_request(exchange) or (exchange.caller.is_node and is_status_patch(api))

    async def tap(
        self, exchange: Exchange, reply: Response, until_end: ExitStack, *, gzipped: bool
    ) -> forward.Tap | None:
        """For a reply that is not read whole: what to pass its body through, if it is to be kept."""
        if exchange.api.verb == "deletecollection" and reply.status == 200:
            written, encoding = await self._written(exchange), Encoding.of(reply.header("content-type"))
            return self._writes.tap_deletions(written, encoding, gzipped=gzipped) if written and encoding else None
        options = self._options(exchange) if reply.status in (200, 403, 404) else None
        owner = options and await self.tokens.confirm(exchange.caller)
        if not (options and owner):
            return None
        read = _read(owner, exchange, options)
        if reply.status == 404:
            return self._not_found.tap(read, reply) if not gzipped else None
        if reply.status == 200:
            self._documents.forget_404(read)
        if read.api.verb == "watch":
            encoding = Encoding.of(reply.header("content-type")) if reply.status == 200 else None
            form = next((each for each in read.forms if each.encoding is encoding), None)
            ask = partial(self._cloud.ask, caller=exchange.caller)
            return until_end.enter_context(Follower(self._parts, read, form, ask)).tap if form else None
        if reply.status == 403:
            self._holdings.forbidden(read)
            self._documents.forget(read)
            return None
        return self._recorder.tap(read, reply, gzipped=gzipped)

    async def on_write(self, exchange: Exchange, reply: Response) -> TakeBody | None:
        """For the reply to a write: what wants its whole body, if anything does."""
        api, encoding = exchange.api, Encoding.of(reply.header("content-type"))
        # A starting apiserver forbids the node what it will soon allow, and kubelet does not ask again for long.
        refused = reply.status == 403 and self._is_token_request(exchange) and not exchange.caller.is_node
        if asked := refused and self._asked(exchange, self.tokens.owner(exchange.caller)):
            self.store.drop(asked.key)
        if not (api.resource and encoding and reply.status < 300):
            return None
        takers: list[TakeBody] = []
        if self._is_token_request(exchange):
            if asked := self._asked(exchange, await self.tokens.confirm(exchange.caller)):
                takers.append(lambda body: self.grants.take(asked, body, encoding))
        elif api.verb != "deletecollection" and (written := await self._written(exchange)):
            await self._recorder.settled()
            takers.append(lambda body: self._writes.take(written, body, encoding))
        if self.pods.by_uid and exchange.caller.is_node and is_status_patch(api) and not api.query.get("dryRun"):
            takers.append(lambda body: self.pods.accepted(api, body, encoding))

        def take(body: bytes) -> None:
            for taker in takers:
                with contextlib.suppress(WireError):
                    taker(body)

        return take if takers else None

    async def save_write(self, exchange: Exchange) -> None:
        """Puts on disk what `on_write` has taken, before the caller learns that its write was made."""
        if owner := self.tokens.owner(exchange.caller):
            if exchange.caller.authorization or self._is_token_request(exchange):
                self.tokens.keep()
            await self._writes.save(owner, str(exchange.api.resource))

    async def _written(self, exchange: Exchange) -> Read | None:
        """None unless the write can change an answer that is kept for its caller."""
        api, resource = exchange.api, exchange.api.resource
        if resource is None or self._excludes(resource) or api.subresource not in (*OBJECT_SUBRESOURCES, "scale"):
            return None
        if is_dry_run(api, exchange.body, exchange.request.headers.get("Content-Type", "")):
            return None
        owner, mirrored = self.tokens.owner(exchange.caller), resource in self.mirrors
        if not (mirrored or self._holdings.has_any(owner or "", str(resource))):
            return None
        owner = owner or await self.tokens.confirm(exchange.caller)
        return _read(owner, exchange, ReadOptions()) if owner else None

    async def answer(self, exchange: Exchange) -> forward.Answer | None:
        """In place of the cloud. None for what this caller has never been given. Raises ApiError for a known 404."""
        if answer := await self._answer(exchange):
            answer.headers["Warning"] = offline_warning(exchange.request)
        return answer

    async def _answer(self, exchange: Exchange) -> forward.Answer | None:
        await self._recorder.settled()
        api, owner = exchange.api, self.tokens.owner(exchange.caller)
        if self._is_token_request(exchange):
            asked = self._asked(exchange, owner)
            return await self.grants.replay(asked, exchange.accept) if asked else None
        from_kubelet = exchange.caller.is_node and is_status_patch(api)
        if from_kubelet and exchange.body and exchange.request.content_type == pods.STRATEGIC_PATCH:
            with contextlib.suppress(WireError):
                await self.pods.refused(api, exchange.body)
        options = self._options(exchange)
        if not (options and owner):
            return None
        return await self._replay.answer(_read(owner, exchange, options), accept_header(exchange.request))

    def amendments(self, exchange: Exchange, query: Query, mirror: Mirror) -> amendments.Amendments | None:
        """What its caller has written or been given that the mirror lacks. To be asked once `settled`."""
        if not (owner := self.tokens.owner(exchange.caller)):
            return None
        self.mirrors.keep()  # which drops what is of an earlier history than a mirror's
        return amendments.find(self.store, self._holdings, _read(owner, exchange, query.options), query, mirror)

    async def settled(self) -> None:
        """Waits until every reply that a client has had is in the store."""
        await self._recorder.settled()

    def version_for(self, exchange: Exchange) -> int | None:
        """That of the entry which would answer the read, if there is one."""
        options, owner = self._options(exchange), self.tokens.owner(exchange.caller)
        found = self._holdings.find(_read(owner, exchange, options)) if options and owner else None
        return found.collection.version if found else None

    def _excludes(self, resource: Resource) -> bool:
        return resource.qualified_name in self._excluded

    def _is_token_request(self, exchange: Exchange) -> bool:
        return grants.is_token_request(exchange.api) and not self._excludes(grants.ACCOUNTS)

    def _asked(self, exchange: Exchange, owner: str | None) -> grants.Asked | None:
        encoding = Encoding.of(exchange.request.headers.get("Content-Type") or Encoding.JSON.value)
        try:
            return grants.Asked(owner, exchange.api, exchange.body or b"", encoding) if owner and encoding else None
        except WireError:
            return None

    def _options(self, exchange: Exchange) -> ReadOptions | None:
        """None unless it is a read that the cache is for."""
        api = exchange.api
        if api.method != "GET" or forward.asks_upgrade(exchange.request):
            return None
        if api.resource is None:
            return ReadOptions() if _DOCUMENTS.fullmatch(canonical_path(api.path)) else None
        if not api.plain or api.subresource not in _PLAIN_SUBRESOURCES or self._excludes(api.resource):
            return None
        try:
            options = exchange.options()
        except ApiError:
            return None
        return None if options.ambiguous else options
