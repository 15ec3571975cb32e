"""Gets one version of a ConfigMap or a Node from the gateway, as a delta against the version before it."""

from __future__ import annotations

import asyncio
from contextlib import closing

from kubewire import limits
from kubewire.codec import forms
from kubewire.codec.forms import Layout
from kubewire.codec.objects import key_of
from kubewire.errors import LinkError, WireError
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, now
from poolapi.deltastream import deltas, protocol
from poolapi.deltastream.client import GatewayConnection
from poolapi.deltastream.protocol import Fetch, Fetched
from yurthub.mirrors.gateway import GatewayDialer
from yurthub.selections.selection import Selection
from yurthub.upstream.meters import LinkMeters

_WORTH_A_FETCH = 1536  # a row and a fetch take about half of that, with their packets' headers
_WORTH_A_CONNECTION = 32 * limits.KIB
_CONNECT_SECONDS = 5.0
_AT_ONCE = protocol.MOST_FETCHES // 4  # one that the hub has given up still counts at the gateway


class DeltaFetcher:
    """Fetches over the hub's connection to the gateway. Only a large object is worth dialling for."""

    def __init__(self, gateway: GatewayDialer, meters: LinkMeters) -> None:
        self._gateway, self._meters = gateway, meters
        self._backoff, self._rest_until = Backoff(5, 3600), 0.0
        self._turns = asyncio.Semaphore(_AT_ONCE)

    def is_worth(self, selection: Selection, size: int) -> bool:
        """Whether the next version of an object of that size should be fetched, rather than sent by the apiserver."""
        if not (selection.name and selection.resource in protocol.FETCHABLE) or size < _WORTH_A_FETCH:
            return False
        if (features := self._gateway.features) is not None:
            return protocol.FETCH in features
        return size >= _WORTH_A_CONNECTION and now() >= self._rest_until

    async def fetch(self, selection: Selection, version: int, base: bytes) -> bytes | None:
        """Returns the object as a watch event has it, or None if the gateway cannot be reached.

        `base` is the previous version as a list item, or empty. Raises ApiError or WireError.
        """
        try:
            async with self._turns:
                connection = await self._connect() if not base or self.is_worth(selection, len(base)) else None
                return await self._fetch(connection, selection, version, base) if connection else None
        except (LinkError, TimeoutError) as error:
            log.info("the gateway gives no delta", resource=str(selection.resource), why=str(error) or "it is slow")
            self._rest_until = now() + self._backoff.delay()
            return None

    async def _connect(self) -> GatewayConnection:
        async with asyncio.timeout(_CONNECT_SECONDS):
            connection = await self._gateway.connection()
            if not await connection.offers(protocol.FETCH):
                raise LinkError(str(connection.failure or "its release is too old for that"))
        return connection

    async def _fetch(self, connection: GatewayConnection, selection: Selection, version: int, base: bytes) -> bytes:
        resource, form = selection.resource, selection.forms[0]
        which = (str(resource), selection.namespace, selection.name, version, form.encoding, bool(form.view))
        count, held = self._meters.receiver(resource, "gateway"), deltas.digest(base) if base else b""
        with closing(connection.subscribe(lambda channel: Fetch(channel, *which, held), count)) as subscription:
            answer = await subscription.next()
        if not isinstance(answer, Fetched):
            raise WireError(f"the gateway answered a Fetch with {type(answer).__name__}")
        entry = forms.describe(form, deltas.rebuild(answer.packed, base if answer.based else b"", answer.digest)).entry
        if (entry.key, entry.version) != (key_of(selection.namespace, selection.name), version):
            raise WireError("the gateway sent another object or version than was asked for")
        self._backoff.reset()
        self._meters.rebuilt[str(resource)] += len(entry.raw)
        return b"".join(forms.join_object(form, Layout(answer.api_version, answer.kind, ""), entry))
