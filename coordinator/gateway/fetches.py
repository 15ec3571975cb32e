"""Answers a Fetch: one version of one object, as a delta against the version before it.

The gateway watches nothing for this, and keeps nothing but its last answers. It reads both versions from the apiserver.
"""

from __future__ import annotations

import asyncio
from typing import NamedTuple
from urllib.parse import urlencode
from weakref import WeakValueDictionary

from coordinator.gateway.reviews import AccessReviews, Peer
from kubewire.api.request_info import parse_request
from kubewire.api.resources import NODES, Resource, is_dns_label, is_dns_subdomain
from kubewire.client.apiclient import ApiClient
from kubewire.codec import forms
from kubewire.codec.forms import METADATA, Contents, Form
from kubewire.errors import PEER_ERRORS, ApiError, bad_request, describe, forbidden, suppress_codes, unavailable
from kubewire.reflector.metadata import collection_path, named
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import SingleFlight, now
from poolapi.deltastream import deltas
from poolapi.deltastream.protocol import FETCHABLE, Fetch, Fetched

_AT_ONCE, _AT_ONCE_FOR_ONE = 16, 2
_ANSWER_SECONDS = 10.0
_REUSE_SECONDS = 30.0  # a restore gives versions new meanings, and takes longer than this
_MOST_ANSWERS = 64


class _Wanted(NamedTuple):
    """All of a Fetch that decides its answer."""

    resource: Resource
    namespace: str
    name: str
    version: int
    form: Form
    base: bytes


class Answer(NamedTuple):
    """The fields of Fetched after its channel, and the size of the object that they stand for."""

    fields: tuple[str, str, bool, bytes, bytes]
    size: int


class Fetches:
    """Computes each delta once for all the hubs that ask, and has each of those authorized."""

    def __init__(self, client: ApiClient, reviews: AccessReviews) -> None:
        self._client, self._reviews = client, reviews
        self._recent: dict[_Wanted, tuple[float, Answer]] = {}
        self._flights: SingleFlight[Answer] = SingleFlight()
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._users_turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def close(self) -> None:
        await self._flights.close()

    async def answer(self, peer: Peer, asked: Fetch) -> tuple[Resource, Fetched, int]:
        """Returns the resource, the message, and the size of its object. Raises the ApiError to send instead."""
        resource = next((each for each in FETCHABLE if str(each) == asked.resource), None)
        if resource is None:
            raise forbidden("only ConfigMaps and Nodes can be fetched")
        in_its_scope = not asked.namespace if resource == NODES else is_dns_label(asked.namespace)
        if not (in_its_scope and is_dns_subdomain(asked.name) and asked.version > 1):
            raise bad_request("a Fetch must name one version of one object")
        await self._reviews.require_object(peer, resource, asked.namespace, asked.name)
        form = Form(asked.encoding, METADATA if asked.metadata_only else "")
        wanted = _Wanted(resource, asked.namespace, asked.name, asked.version, form, asked.base)
        if (kept := self._recent.get(wanted)) and now() < kept[0]:
            answer = remember(self._recent, wanted, kept, _MOST_ANSWERS)[1]
        else:
            answer = await self._flights.join(wanted, lambda: self._compute(wanted, peer.user))
        return resource, Fetched(asked.channel, *answer.fields), answer.size

    async def _compute(self, wanted: _Wanted, user: str) -> Answer:
        until, before = now() + _REUSE_SECONDS, b""
        own_turns = self._users_turns.setdefault(user, asyncio.Semaphore(_AT_ONCE_FOR_ONE))
        try:
            async with self._client.within(_ANSWER_SECONDS), own_turns, self._turns:
                listed = await self._list(wanted, wanted.version)
                if len(listed.items) != 1:
                    raise ApiError(404, "NotFound", f"it did not exist at version {wanted.version}")
                if wanted.base:
                    with suppress_codes(ApiError, 410):
                        before = b"".join((await self._list(wanted, wanted.version - 1)).items)
                item, base = listed.items[0], before if deltas.digest(before) == wanted.base else b""
                packed = await asyncio.to_thread(deltas.pack, item, base)
        except PEER_ERRORS as error:
            raise unavailable(f"the gateway cannot read it: {describe(error)}") from None
        answer = Answer(
            (listed.layout.api_version, listed.layout.kind, bool(base), deltas.digest(item), packed), len(item)
        )
        remember(self._recent, wanted, (until, answer), _MOST_ANSWERS)
        return answer

    async def _list(self, wanted: _Wanted, version: int) -> Contents:
        """A get cannot ask for an exact version, so this is a list of one."""
        query = named(wanted.name) | {"resourceVersion": str(version), "resourceVersionMatch": "Exact"}
        target = f"{collection_path(wanted.resource, wanted.namespace)}?{urlencode(query)}"
        with await self._client.get(target, wanted.form.list_accept) as reply:
            return forms.split_list(await reply.read(), reply.encoding, parse_request("GET", target))
