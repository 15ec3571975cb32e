"""Caches TokenRequests. kubelet cannot start a pod without one, so offline it gets the cloud's last real reply.

As soon as the link is back, kubelet is made to replace those old tokens. It looks at a pod's tokens only when it syncs
the pod: up to 90 s apart, but at once when an annotation changes. A node may change its pods' annotations through
their status.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from kubewire.api.negotiation import Encoding, negotiate
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import Resource
from kubewire.codec.decoding import decode_object
from kubewire.codec.forms import Form
from kubewire.errors import PEER_ERRORS, ApiError, WireError, describe
from kubewire.reflector.metadata import METADATA_OF_ONE
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.logs import log
from yurthub.component import Component, Loops
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.reader import whole
from yurthub.diskcache.store import StoredObject
from yurthub.diskcache.tokens import account_owner, claims_of
from yurthub.diskcache.writes.handlers import TakeBody, WriteHandler
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

ACCOUNTS = Resource("", "v1", "serviceaccounts")
_KEPT_SHARE, _KEPT_SECONDS = 0.8, 86400  # of a token's life, kubelet uses it for the shorter of these
ANNOTATION = "yurthub.io/tokens-due"
_ANSWER_SECONDS, _PAUSE_SECONDS, _AT_ONCE = 20.0, 5.0, 8


class _Bound(msgspec.Struct):
    kind: str = ""
    name: str = ""
    uid: str = ""


class _Spec(msgspec.Struct, rename="camel"):
    audiences: list[str] | None = None
    expiration_seconds: int | None = None
    bound_object_ref: _Bound | None = None


class _Status(msgspec.Struct):
    token: str = ""


class _TokenRequest(msgspec.Struct):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def is_token_request(info: RequestInfo) -> bool:
    asks = (info.method, info.resource, info.subresource) == ("POST", ACCOUNTS, "token")
    return asks and info.plain and not info.query.get("dryRun")


class TokenRequestKey:
    """Parses one caller's TokenRequest, and derives the cache key of its reply."""

    def __init__(self, owner: str, info: RequestInfo, body: bytes, encoding: Encoding) -> None:
        """Raises WireError."""
        spec = decode_object(body, encoding, "TokenRequest", _TokenRequest).spec
        bound = spec.bound_object_ref or _Bound()
        self.pod = bound.uid if bound.kind == "Pod" else ""
        self.pod_name, self.seconds = bound.name, spec.expiration_seconds or 3600
        self.account = account_owner(info.namespace, info.name)
        self.for_apiserver = not spec.audiences
        terms = (
            *(f"audience {each}" for each in sorted(spec.audiences or ())),
            f"bound {bound.kind}/{bound.name}",
            f"seconds {spec.expiration_seconds or ''}",
            f"uid {bound.uid}",
        )
        self.key = Key(Kind.GRANT, owner, str(ACCOUNTS), info.namespace, info.name, terms)


def _asked(context: RequestContext, owner: str | None) -> TokenRequestKey | None:
    encoding = Encoding.of(context.request.headers.get("Content-Type") or Encoding.JSON.value)
    try:
        return TokenRequestKey(owner, context.info, context.body or b"", encoding) if owner and encoding else None
    except WireError:
        return None


class TokenRequests(WriteHandler, Component):
    """Records the replies to TokenRequests, and replays the last one while the cloud cannot be reached."""

    def __init__(self, cache: DiskCache, cloud: CloudClient, link: Link) -> None:
        self._store, self._tokens, self._excluded = cache.store, cache.tokens, cache.excludes(ACCOUNTS)
        self.replayed: dict[Key, ReplayedToken] = {}
        self.on_issued: Callable[[str, str], None] = lambda _token, _pod: None
        """Called with each new token that is bound to a pod, and that pod's UID."""
        self._prompt_kubelet = partial(prompt_kubelet, self.replayed, cloud, link)
        cache.object_store.on_pods_gone.append(self.forget_pods)

    def loops(self) -> Loops:
        return {"the renewal of pods' tokens": self._prompt_kubelet}

    def reads_body(self, context: RequestContext) -> bool:
        return is_token_request(context.info) and not self._excluded

    async def record(self, context: RequestContext, status: int) -> TakeBody | None:
        if not self.reads_body(context):
            return None
        # A 403 drops the cached token, unless the caller is the node: a starting apiserver forbids the node what it
        # will soon allow, and kubelet does not ask again for a long time.
        if (
            status == 403
            and not context.caller.is_node
            and (asked := _asked(context, self._tokens.owner(context.caller)))
        ):
            self._store.drop(asked.key)
        asked = _asked(context, await self._tokens.confirm(context.caller)) if status < 300 else None
        return partial(self._take, asked) if asked else None

    async def _take(self, asked: TokenRequestKey, body: bytes, encoding: Encoding) -> None:
        """Raises WireError."""
        token = decode_object(body, encoding, "TokenRequest", _TokenRequest).status.token
        if not token:
            raise WireError("the reply has no token")
        self.replayed.pop(asked.key, None)
        if self._tokens.is_gone(asked.pod):
            return
        if asked.for_apiserver:  # one for another audience would get a 401
            self._tokens.issued(token, asked.account, asked.pod)
        self._store.replace(asked.key, str(Form(encoding)).encode(), 0, {"": StoredObject(0, asked.pod, body)})
        if asked.pod:
            self.on_issued(token, asked.pod)

    async def replay(self, context: RequestContext) -> PendingReply | None:
        asked = _asked(context, self._tokens.owner(context.caller)) if self.reads_body(context) else None
        if not (asked and (collection := self._store.collections.get(asked.key))):
            return None
        encoding = Form.parse(collection.about.decode()).encoding
        if negotiate(context.accept, protobuf=encoding is Encoding.PROTOBUF).encoding is not encoding:
            return None
        self._store.touch(collection)
        bodies = await self._store.read(collection)
        if not bodies:
            return None
        if asked.pod and asked.key.owner == NODE:
            issued = claims_of(decode_object(bodies[""], encoding, "TokenRequest", _TokenRequest).status.token).iat
            due = issued + min(asked.seconds * _KEPT_SHARE, _KEPT_SECONDS)
            self.replayed[asked.key] = ReplayedToken(asked.key.namespace, asked.pod_name, asked.pod, due)
        return whole([bodies[""]], encoding.value, 201)

    def forget_pods(self, uids: Container[str]) -> None:
        for key, collection in list(self._store.collections.items()):
            if key.kind is Kind.GRANT and not key.is_review and collection.held[""].uid in uids:
                self._store.drop(key)
                self.replayed.pop(key, None)


class ReplayedToken(NamedTuple):
    """A pod for which kubelet was given a cached token offline."""

    namespace: str
    name: str
    uid: str
    due: float
    """The time from which kubelet wants a new token, by the cloud's clock."""


async def prompt_kubelet(replayed: dict[Key, ReplayedToken], cloud: CloudClient, link: Link) -> None:
    """Runs for ever. While the link is healthy, it annotates each pod in `replayed` whose token is due."""
    while True:
        if not await link.changed.until(lambda: link.healthy and replayed, _PAUSE_SECONDS):
            continue
        waiting = dict(replayed)
        due = list({each.uid: each for each in waiting.values() if each.due <= cloud.time}.values())
        failed = set()
        for start in range(0, len(due), _AT_ONCE):
            some = due[start : start + _AT_ONCE]
            settled = await asyncio.gather(*(_annotate(cloud, each) for each in some))
            failed |= {each.uid for each, done in zip(some, settled, strict=True) if not done}
        for key in (key for key, each in waiting.items() if each.uid not in failed):
            replayed.pop(key, None)
        await asyncio.sleep(_PAUSE_SECONDS)


async def _annotate(cloud: CloudClient, pod: ReplayedToken) -> bool:
    """Sets the annotation on the pod. Returns False if that failed and is worth retrying."""
    path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}/status"
    body = {"metadata": {"uid": pod.uid, "annotations": {ANNOTATION: rfc3339(cloud.time)}}}
    try:
        await cloud.call("PATCH", path, body, accept=METADATA_OF_ONE, seconds=_ANSWER_SECONDS)
    except PEER_ERRORS as error:
        log.info("cannot prompt kubelet for a new token", pod=f"{pod.namespace}/{pod.name}", error=describe(error))
        return isinstance(error, ApiError) and error.code < 500 and error.code != 429
    return True
