"""The offline cache as the rest of the hub sees it: what a request leaves in it, and what it can answer."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from kubewire.client.messages import Response
from kubewire.errors import ApiError, WireError
from kubewire.negotiation import Encoding
from kubewire.options import ReadOptions
from kubewire.resources import EVENTS, Resource
from kubewire.tasks import Owner
from yurthub import forward
from yurthub.cloud import Cloud
from yurthub.config import Settings
from yurthub.exchange import Exchange
from yurthub.link import Link
from yurthub.offline import grants, pods
from yurthub.offline.following import Follower, Parts
from yurthub.offline.holdings import Holdings, Read
from yurthub.offline.mirrors import SavedMirrors
from yurthub.offline.recording import Recorder
from yurthub.offline.replay import Replay
from yurthub.offline.sealing import Keyring
from yurthub.offline.statuses import is_status_patch
from yurthub.offline.store import Store
from yurthub.offline.tokens import Tokens
from yurthub.offline.upkeep import Upkeep

_DOCUMENTS = re.compile(r"/(version|api(/[^/]+)?|apis(/[^/]+){0,2}|openapi/v2|openapi/v3(/.+)?)/?")
_LISTS_AT_ONCE = 4
_PLAIN_SUBRESOURCES = ("", "status", "scale")
_NAMESPACES = Resource("", "v1", "namespaces")

TakeBody = Callable[[bytes], None]


def _read(owner: str, exchange: Exchange, options: ReadOptions) -> Read:
    api = exchange.api
    if api.resource == _NAMESPACES:  # its path has its name where another object's has its namespace
        api = dataclasses.replace(api, namespace="")
    return Read(owner, api, options, exchange.accept)


class Cache:
    def __init__(self, settings: Settings, cloud: Cloud, link: Link) -> None:
        """Raises ConfigError for a key that cannot be used."""
        self._cloud = cloud
        self._excluded = {*EVENTS, *(each.qualified_name for each in settings.cache_exclude_resources)}
        store = self.store = Store(settings.disk_cache_path, Keyring(settings.cache_key_file, settings.root_dir))
        holdings = self._holdings = Holdings(store, settings.node_name)
        self._recorder = Recorder(store, holdings, settings.cache_max_size)
        self._replay = Replay(store, holdings, link)
        self._parts = Parts(store, holdings, self._recorder, link, Owner(), asyncio.Semaphore(_LISTS_AT_ONCE))
        self.tokens = Tokens(store, cloud, holdings.pod_uids, lambda uid: uid in holdings.gone_pods)
        self.mirrors = SavedMirrors(store, self._excludes)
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
        return self.store.problem or self.upkeep.problem

    async def open(self) -> None:
        await self.store.open()
        for key in [*self.store.collections, *self.store.locked]:
            if key.qualified_name in self._excluded:
                self.store.drop(key)
        await self.tokens.load()
        await self.pods.load()

    async def close(self) -> None:
        await self._parts.tasks.close()
        await self._recorder.close()
        await self._replay.close()
        await self.tokens.close()
        self.upkeep.gather()
        await self.store.close()

    def reads_body(self, exchange: Exchange) -> bool:
        """Asked of each request as it arrives: whether its body matters here, and so must be in `exchange.body`."""
        if exchange.caller.is_node:
            self.pods.kubelet.notice(exchange.api)
        return self._is_token_request(exchange) or (exchange.caller.is_node and is_status_patch(exchange.api))

    async def tap(
        self, exchange: Exchange, reply: Response, until_end: ExitStack, *, gzipped: bool
    ) -> forward.Tap | None:
        """For the reply to a read: what to pass its body through, if it is to be kept."""
        options = self._options(exchange) if reply.status in (200, 403, 404) else None
        owner = options and await self.tokens.confirm(exchange.caller)
        if not (options and owner):
            return None
        read = _read(owner, exchange, options)
        if read.api.verb == "watch":
            encoding = Encoding.of(reply.header("content-type")) if reply.status == 200 else None
            form = next((each for each in read.forms if each.encoding is encoding), None)
            ask = partial(self._cloud.ask, caller=exchange.caller)
            return until_end.enter_context(Follower(self._parts, read, form, ask)).tap if form else None
        if reply.status == 403:
            self._holdings.forbidden(read)
            return None
        return self._recorder.tap(read, reply, gzipped=gzipped)

    async def on_write(self, exchange: Exchange, reply: Response) -> TakeBody | None:
        """For the reply to a write: what wants its whole body, if anything does."""
        api, encoding = exchange.api, Encoding.of(reply.header("content-type"))
        # A starting apiserver forbids the node what it will soon allow, and kubelet does not ask again for long.
        refused = reply.status == 403 and self._is_token_request(exchange) and not exchange.caller.is_node
        if asked := refused and self._asked(exchange, self.tokens.owner(exchange.caller)):
            self.store.drop(asked.key)
        if not (api.resource and encoding and reply.status < 300) or api.query.get("dryRun"):
            return None
        takers: list[TakeBody] = []
        if self._is_token_request(exchange):
            if asked := self._asked(exchange, await self.tokens.confirm(exchange.caller)):
                takers.append(lambda body: self.grants.take(asked, body, encoding))
        elif api.subresource in ("", "status") and (owner := self.tokens.owner(exchange.caller)):
            read = _read(owner, exchange, ReadOptions())
            if api.verb == "delete":
                self._holdings.forget_object(read)
            elif api.verb != "deletecollection" and self._holdings.has_any(owner, read.resource):
                takers.append(lambda body: self._recorder.take_write(read, body, encoding))
        if self.pods.by_uid and exchange.caller.is_node and is_status_patch(api):
            takers.append(lambda body: self.pods.accepted(api, body, encoding))

        def take(body: bytes) -> None:
            for taker in takers:
                with contextlib.suppress(WireError):
                    taker(body)

        return take if takers else None

    async def answer(self, exchange: Exchange) -> forward.Answer | None:
        """In place of the cloud. None for what this caller has never been given. Raises ApiError for a known 404."""
        await self._recorder.settled()
        api, owner = exchange.api, self.tokens.owner(exchange.caller)
        if self._is_token_request(exchange):
            asked = self._asked(exchange, owner)
            return await self.grants.replay(asked, exchange.accept) if asked else None
        if exchange.body and exchange.request.content_type == pods.STRATEGIC_PATCH:
            with contextlib.suppress(WireError):
                await self.pods.refused(api, exchange.body)
        options = self._options(exchange)
        if not (options and owner):
            return None
        return await self._replay.answer(_read(owner, exchange, options))

    def has_newer(self, exchange: Exchange, version: int) -> bool:
        """Whether its caller's get can be answered from a later state than that."""
        options, owner = self._options(exchange), self.tokens.owner(exchange.caller)
        found = (
            options and owner and exchange.api.verb == "get" and self._holdings.find(_read(owner, exchange, options))
        )
        return bool(found and found.version > version)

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
            return ReadOptions() if _DOCUMENTS.fullmatch(api.path) else None
        if not api.plain or api.subresource not in _PLAIN_SUBRESOURCES or self._excludes(api.resource):
            return None
        try:
            options = exchange.options()
        except ApiError:
            return None
        return options if options.understood else None
