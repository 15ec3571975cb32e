"""Asks the apiserver whether a caller may make a read, before a mirror answers it.

The hub fills a mirror as the node, so the apiserver never gets to authorize the caller's own request.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from kubewire.api.resources import Resource
from kubewire.api.selectors import required_value
from kubewire.errors import ApiError, LinkError, WireError, suppress_codes
from kubewire.pki.pem import common_name
from kubewire.runtime.tasks import SingleFlight, TaskOwner, now
from kubewire.watchcache.query import Query
from yurthub.authz.decisions import THE_NODE, DecisionStore
from yurthub.component import Component
from yurthub.diskcache import keys
from yurthub.diskcache.tokens import TokenOwners
from yurthub.request.caller import NODE, Caller, digest
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

REUSE_SECONDS = 10.0
_REVIEW_SECONDS = 15.0
_MOST_ANSWERS = 10_000
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"

Attributes = dict[str, Any]


class _ReviewStatus(msgspec.Struct):
    allowed: bool = False


class _Review(msgspec.Struct):
    status: _ReviewStatus


def _about(resource: Resource, verb: str) -> Attributes:
    return {"verb": verb, "group": resource.group, "version": resource.version, "resource": resource.name}


def attributes_of(query: Query) -> Attributes:
    """Returns the resource attributes that the apiserver's authorizer would be given for this request."""
    request = query.request
    assert request.resource
    attributes = _about(request.resource, request.verb) | {"namespace": request.namespace, "name": request.name}
    if request.verb != "get" and not request.legacy_watch:
        name = required_value(query.options.fields, "metadata.name") or ""
        if name not in (".", "..") and "/" not in name and "%" not in name:
            attributes["name"] = name
        for selector in ("fieldSelector", "labelSelector"):
            if raw := request.query.get(selector):
                attributes[selector] = {"rawSelector": raw}
    return attributes


def credential_of(caller: Caller) -> bytes:
    """Returns what stands for the caller in the keys of its decisions."""
    return THE_NODE if caller.is_node else caller.credential


def _key(caller: Caller, attributes: Attributes) -> tuple[bytes, bytes]:
    return credential_of(caller), digest([caller.impersonation, attributes])


def _holders(caller: Caller, owner: str | None) -> list[bytes]:
    """Returns the keys under which a decision is stored: one for the token, and one for its owner.

    The owner's is needed because its next token may first be used offline.
    """
    return [credential_of(caller), *([digest(["owner", owner])] if owner and caller.authorization else [])]


class DelegatingAuthorizer(Component):
    """Authorizes reads from mirrors with a SelfSubjectAccessReview, which it makes as the caller.

    A decision is reused for `REUSE_SECONDS`, and stored on disk for use offline. The methods return True, False, or
    None when the apiserver has given no decision.
    """

    def __init__(
        self, cloud: CloudClient, link: Link, decisions: DecisionStore, tokens: TokenOwners | None = None
    ) -> None:
        """Without `tokens`, a decision is stored only for the token that asked, and not for its owner."""
        self._cloud, self._link, self._decisions, self._tokens = cloud, link, decisions, tokens
        self._tasks = TaskOwner()
        if tokens:
            tokens.on_forgotten = self._forget_token
        self._recent: dict[tuple[bytes, bytes], tuple[float, bool]] = {}
        self._reviews: SingleFlight[bool | None] = SingleFlight()
        self.on_forgotten: list[Callable[[bytes | None], None]] = []
        """Called with a credential whose decisions are void, or with None if all are."""

    async def start(self) -> None:
        await self._decisions.open()

    async def close(self) -> None:
        await self._reviews.close()
        await self._tasks.close()
        await self._decisions.close()

    def problems(self) -> Iterable[str]:
        return [self._decisions.problem]

    async def allows(self, caller: Caller, attributes: Attributes) -> bool | None:
        key = _key(caller, attributes)
        until, allowed = self._recent.get(key, (0, False))
        if now() < until:
            return allowed
        if self._link.down or self._link.unheard:
            remembered = await self.remembers(caller, attributes)
            if self._link.down or remembered:
                return remembered
        return await self._reviews.join(key, lambda: self._review(caller, attributes, key))

    async def ask_now(self, caller: Caller, attributes: Attributes) -> bool | None:
        """Asks the cloud, and stores its decision. Returns None if it gave none, and raises its 401 for a token."""
        try:
            return await self._decide(caller, attributes, _key(caller, attributes))
        except (LinkError, WireError):
            return None
        except ApiError as error:
            if error.code == 401 and not caller.is_node:
                raise
            return None

    def user_name(self, caller: Caller) -> str:
        """Returns the name by which the cloud knows the caller, or "" if the hub has not learnt that."""
        owner = (self._tokens.owner(caller) if self._tokens else None) or ""
        if owner == keys.NODE:
            pair = self._cloud.credential.key_pair
            return common_name(pair.certificate.certificates()[0].subject) if pair else ""
        return owner.removeprefix("user:").rpartition("#")[0] if owner.startswith("user:") else owner

    async def remembers(self, caller: Caller, attributes: Attributes) -> bool | None:
        """Returns the last stored decision, however old. Use it only when the cloud cannot be asked."""
        question, owner = _key(caller, attributes)[1], self._tokens.owner(caller) if self._tokens else None
        await asyncio.sleep(0)  # lets a token that has just been found expired lose its decisions first
        answers = [await self._decisions.recall(each, question) for each in _holders(caller, owner)]
        if answers.count(None) == len(answers) and attributes["verb"] == "list":
            # An informer lists once and then only watches, and a watch can give the same objects.
            return await self.remembers(caller, attributes | {"verb": "watch"}) or None
        return False if False in answers else any(answers) or None

    async def allows_offline(self, caller: Caller, attributes: Attributes) -> bool | None:
        """Like `remembers`, but a caller that was allowed a whole list may also get one of its objects."""
        allowed = await self.remembers(caller, attributes)
        if allowed is None and attributes["verb"] == "get":
            for namespace in {attributes["namespace"], ""}:
                if await self.remembers(caller, attributes | {"verb": "list", "namespace": namespace, "name": ""}):
                    return True
        return allowed

    async def node_may_mirror(self, resource: Resource) -> bool | None:
        answers = await asyncio.gather(*(self.allows(NODE, _about(resource, verb)) for verb in ("list", "watch")))
        return False if False in answers else all(answers) or None

    async def rejected(self, caller: Caller) -> None:
        """Forgets the decisions for a caller's token, after the apiserver has answered it with 401."""
        if self._tokens:
            await self._tokens.rejected(caller.credential)
        await self._forget(credential_of(caller))

    async def forget_all(self) -> None:
        """Forgets every decision, because a restored or rebuilt cluster may have other roles."""
        self._recent.clear()
        for callback in self.on_forgotten:
            callback(None)
        await self._decisions.forget_all()

    def _forget_token(self, credential: bytes) -> None:
        self._tasks.spawn(self._forget(credential))

    async def _forget(self, credential: bytes) -> None:
        self._recent = {key: answer for key, answer in self._recent.items() if key[0] != credential}
        for callback in self.on_forgotten:
            callback(credential)
        if credential != THE_NODE:  # the node's stay: its certificate may only have been renewed late
            await self._decisions.forget(credential)

    async def _review(self, caller: Caller, attributes: Attributes, key: tuple[bytes, bytes]) -> bool | None:
        try:
            return await self._decide(caller, attributes, key)
        except LinkError as error:
            # Fall back on a stored decision only if the cloud cannot be reached at all.
            return await self.remembers(caller, attributes) if self._link.down or not error.sent else None
        except (WireError, ApiError):
            return None

    async def _decide(self, caller: Caller, attributes: Attributes, key: tuple[bytes, bytes]) -> bool:
        """Makes a review, and stores its result. Raises one of PEER_ERRORS."""
        try:
            asked_at, allowed = now(), await self._ask(caller, attributes)
            if not allowed and await self.remembers(caller, attributes):
                await self._cloud.until_ready()  # an apiserver that is starting forbids what RBAC allows
                asked_at, allowed = now(), await self._ask(caller, attributes)
        except ApiError as error:
            if error.code == 401:
                await self.rejected(caller)
            raise
        self._recent.pop(key, None)
        self._recent[key] = (asked_at + REUSE_SECONDS, allowed)
        while len(self._recent) > _MOST_ANSWERS or (self._recent and next(iter(self._recent.values()))[0] < now()):
            del self._recent[next(iter(self._recent))]
        for holder in _holders(caller, await self._tokens.confirm(caller) if self._tokens else None):
            await self._decisions.record(holder, key[1], allowed)
        return allowed

    async def _ask(self, caller: Caller, attributes: Attributes) -> bool:
        review = {"kind": "SelfSubjectAccessReview", "apiVersion": "authorization.k8s.io/v1"}
        body, client = review | {"spec": {"resourceAttributes": attributes}}, self._cloud.as_caller(caller)
        with suppress_codes(ApiError, 403):
            return (await client.call_as(_Review, "POST", _REVIEWS, body, seconds=_REVIEW_SECONDS)).status.allowed
        return False  # it may not ask, or may not impersonate
