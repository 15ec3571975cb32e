"""TokenRequests. kubelet cannot start a pod without one, so offline the cloud's last real reply is given again."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

import msgspec

from kubewire.api.negotiation import Encoding, negotiate
from kubewire.api.request_info import ApiRequest
from kubewire.api.resources import Resource
from kubewire.codec.decoding import decode_object
from kubewire.codec.forms import Form
from kubewire.errors import WireError
from yurthub.component import Component, Loops
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.diskcache.reader import whole
from yurthub.diskcache.store import Item
from yurthub.diskcache.tokens import account_owner, claims_of
from yurthub.diskcache.writes.handlers import TakeBody, WriteHandler
from yurthub.diskcache.writes.token_renewal import Replayed, prompt_kubelet
from yurthub.request.context import Exchange
from yurthub.request.replies import Answer
from yurthub.upstream.client import Cloud
from yurthub.upstream.link import Link

ACCOUNTS = Resource("", "v1", "serviceaccounts")
_KEPT_SHARE, _KEPT_SECONDS = 0.8, 86400  # of a token's life, kubelet uses it for the shorter of these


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


def is_token_request(api: ApiRequest) -> bool:
    asks = (api.method, api.resource, api.subresource) == ("POST", ACCOUNTS, "token")
    return asks and api.plain and not api.query.get("dryRun")


class Asked:
    """One TokenRequest of one caller."""

    def __init__(self, owner: str, api: ApiRequest, body: bytes, encoding: Encoding) -> None:
        """Raises WireError."""
        spec = decode_object(body, encoding, "TokenRequest", _TokenRequest).spec
        bound = spec.bound_object_ref or _Bound()
        self.pod = bound.uid if bound.kind == "Pod" else ""
        self.pod_name, self.seconds = bound.name, spec.expiration_seconds or 3600
        self.account = account_owner(api.namespace, api.name)
        self.for_apiserver = not spec.audiences
        terms = (
            *(f"audience {each}" for each in sorted(spec.audiences or ())),
            f"bound {bound.kind}/{bound.name}",
            f"seconds {spec.expiration_seconds or ''}",
            f"uid {bound.uid}",
        )
        self.key = Key(Kind.GRANT, owner, str(ACCOUNTS), api.namespace, api.name, terms)


def _asked(exchange: Exchange, owner: str | None) -> Asked | None:
    encoding = Encoding.of(exchange.request.headers.get("Content-Type") or Encoding.JSON.value)
    try:
        return Asked(owner, exchange.api, exchange.body or b"", encoding) if owner and encoding else None
    except WireError:
        return None


class Grants(WriteHandler, Component):
    """Records the replies to TokenRequests, and gives the last one again while the cloud cannot be reached."""

    def __init__(self, cache: Cache, cloud: Cloud, link: Link) -> None:
        self._store, self._tokens, self._excluded = cache.store, cache.tokens, cache.excludes(ACCOUNTS)
        self.replayed: dict[Key, Replayed] = {}
        self._prompt_kubelet = partial(prompt_kubelet, self.replayed, cloud, link)
        cache.holdings.on_pods_gone.append(self.forget_pods)

    def loops(self) -> Loops:
        return {"the renewal of pods' tokens": self._prompt_kubelet}

    def reads_body(self, exchange: Exchange) -> bool:
        return is_token_request(exchange.api) and not self._excluded

    async def record(self, exchange: Exchange, status: int) -> TakeBody | None:
        if not self.reads_body(exchange):
            return None
        # A starting apiserver forbids the node what it will soon allow, and kubelet does not ask again for long.
        if (
            status == 403
            and not exchange.caller.is_node
            and (asked := _asked(exchange, self._tokens.owner(exchange.caller)))
        ):
            self._store.drop(asked.key)
        asked = _asked(exchange, await self._tokens.confirm(exchange.caller)) if status < 300 else None
        return partial(self._take, asked) if asked else None

    async def _take(self, asked: Asked, body: bytes, encoding: Encoding) -> None:
        """Raises WireError."""
        token = decode_object(body, encoding, "TokenRequest", _TokenRequest).status.token
        if not token:
            raise WireError("the reply has no token")
        self.replayed.pop(asked.key, None)
        if self._tokens.is_gone(asked.pod):
            return
        if asked.for_apiserver:  # one for another audience would get a 401
            self._tokens.issued(token, asked.account, asked.pod)
        self._store.replace(asked.key, str(Form(encoding)).encode(), 0, {"": Item(0, asked.pod, body)})

    async def replay(self, exchange: Exchange) -> Answer | None:
        asked = _asked(exchange, self._tokens.owner(exchange.caller)) if self.reads_body(exchange) else None
        if not (asked and (collection := self._store.collections.get(asked.key))):
            return None
        encoding = Form.parse(collection.about.decode()).encoding
        if negotiate(exchange.accept, protobuf=encoding is Encoding.PROTOBUF).encoding is not encoding:
            return None
        self._store.touch(collection)
        bodies = await self._store.read(collection)
        if not bodies:
            return None
        if asked.pod and asked.key.owner == NODE:
            issued = claims_of(decode_object(bodies[""], encoding, "TokenRequest", _TokenRequest).status.token).iat
            due = issued + min(asked.seconds * _KEPT_SHARE, _KEPT_SECONDS)
            self.replayed[asked.key] = Replayed(asked.key.namespace, asked.pod_name, asked.pod, due)
        return whole([bodies[""]], encoding.value, 201)

    def forget_pods(self, uids: Container[str]) -> None:
        for key, collection in list(self._store.collections.items()):
            if key.kind is Kind.GRANT and collection.held[""].uid in uids:
                self._store.drop(key)
                self.replayed.pop(key, None)
