"""TokenRequests. kubelet cannot start a pod without one, so offline the cloud's last real reply is given again."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import msgspec

from kubewire.decoding import decode_object
from kubewire.errors import WireError
from kubewire.negotiation import Encoding, negotiate
from kubewire.requests import ApiRequest
from kubewire.resources import Resource
from yurthub.forward import Answer
from yurthub.offline.forms import Form
from yurthub.offline.keys import NODE, Key, Kind
from yurthub.offline.replay import whole
from yurthub.offline.store import Item, Store
from yurthub.offline.tokens import Tokens, account_owner, claims_of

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


class Replayed(NamedTuple):
    """A pod that was given an earlier token."""

    namespace: str
    name: str
    uid: str
    due: float
    """From when kubelet wants another, by the cloud's clock."""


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


class Grants:
    def __init__(self, store: Store, tokens: Tokens) -> None:
        self._store, self._tokens = store, tokens
        self.replayed: dict[Key, Replayed] = {}

    def take(self, asked: Asked, body: bytes, encoding: Encoding) -> None:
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

    async def replay(self, asked: Asked, accept: str) -> Answer | None:
        collection = self._store.collections.get(asked.key)
        if collection is None:
            return None
        encoding = Form.parse(collection.about.decode()).encoding
        if negotiate(accept, protobuf=encoding is Encoding.PROTOBUF).encoding is not encoding:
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
