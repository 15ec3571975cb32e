"""Chooses which of the pool's coordinators this hub uses, and follows that one's view of the pool."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from itertools import takewhile

from kubewire.errors import PEER_ERRORS, ApiError, LinkError
from kubewire.runtime.logs import FailureLog, log
from kubewire.runtime.tasks import Backoff, Signal, TaskOwner, first_of, now
from poolapi.client import PoolClient
from poolapi.identity import PoolCredential
from poolapi.protocol import PoolView
from yurthub.component import Component, Loops
from yurthub.pool.facts import Contact

_ANSWERS_BEFORE_RETURN = 2
_FULL_SECONDS = 30.0
"""How long to stay away from a coordinator that has no room for a stream. It would still answer a search."""


class Coordinators(Component):
    """Keeps a connection to one coordinator, fails over between them, and holds the latest `PoolView`.

    Every hub prefers the first coordinator that answers, so hubs that see the same network meet at the same one.
    """

    def __init__(self, period: float) -> None:
        self._period = period
        self.changed = Signal()
        """Notified when the coordinator in use, the credential or the view changes."""
        self.search_interval = min(period / 4, 0.5)
        self._clients: list[PoolClient] = []
        self._client: PoolClient | None = None
        self._closing = TaskOwner()
        self._lacking = ""
        self._full: dict[str, tuple[float, str]] = {}
        """By URL: until when a coordinator counts as full, and what it said."""
        self._failures = FailureLog("the coordinator cannot be used")
        self.credential: PoolCredential | None = None
        self.contact = Contact.PENDING
        self.view: PoolView | None = None
        """The coordinator's latest view of the pool. None unless `contact` is MADE."""
        self.problem = "the coordinator has not answered yet"

    @property
    def client(self) -> PoolClient:
        """The client of the coordinator in use. Raises LinkError while no coordinator is known."""
        if not self._client:
            raise LinkError(self.problem, sent=False)
        return self._client

    @property
    def clients(self) -> Sequence[PoolClient]:
        """The clients of all known coordinators, best first."""
        return self._clients

    @property
    def server(self) -> str | None:
        return str(self._client.session.endpoint) if self._client else None

    def offer(self, urls: Sequence[str], credential: PoolCredential | None, lacking: str = "") -> None:
        """Sets the coordinators to use, best first. `lacking` gives the reason if there are none, or no credential."""
        known = {each.url: each for each in (*self._clients, self._client) if each}
        self._clients = [known.get(url) or PoolClient(url, credential) for url in urls] if credential else []
        self._lacking, self.credential = lacking, credential
        for client in self._clients:
            assert credential
            client.use(credential)
        for dropped in known.values():
            if dropped not in (*self._clients, self._client):
                self._closing.spawn(dropped.close())
        self._client = self._client or next(iter(self._clients), None)
        self.changed.notify()

    def loops(self) -> Loops:
        return {"the coordinator's client": self.follow}

    async def close(self) -> None:
        for client in {*self._clients, self._client}:
            if client:
                await client.close()
        await self._closing.close()

    async def follow(self) -> None:
        backoff = Backoff(self.search_interval / 4, self.search_interval)
        while True:
            client = self._client
            if self.view is None or client is None or client not in self._clients:
                if not await self._search(self._clients, []):
                    await asyncio.sleep(backoff.delay())
                continue
            try:
                await first_of(self._take_views(client, self.view, backoff), self._until_left(client))
            except PEER_ERRORS as error:
                if isinstance(error, ApiError) and error.code == 429:
                    self._full[client.url] = now() + _FULL_SECONDS, str(error)
                if client is self.client:
                    client.session.disconnect("the coordinator stopped answering")
                    # Try the others first: if one answers, no mirror has to fall back to the cloud.
                    await self._search([each for each in self._clients if each is not client], [str(error)])

    async def _take_views(self, client: PoolClient, first: PoolView, backoff: Backoff) -> None:
        async with aclosing(client.views(first, self._period)) as views:
            async for view in views:
                if client is self.client:
                    self._use(client, view)
                    backoff.reset()

    async def _until_left(self, client: PoolClient) -> None:
        await self.changed.until(lambda: client is not self._client or client not in self._clients)

    async def return_to_preferred(self, farewell: Callable[[], Awaitable[None]]) -> None:
        """Moves back to a preferred coordinator once it answers again.

        `farewell` is called before the move if the two coordinators have different stores.
        """
        answers = 0
        while True:
            await asyncio.sleep(self.search_interval)
            better = list(takewhile(lambda each: each is not self._client, self._clients))
            found = self.view and await self._first_answer(better, [])
            answers = answers + 1 if found else 0
            if found and answers >= _ANSWERS_BEFORE_RETURN:
                if self.view and self.view.store != found[1].store:
                    await farewell()
                self._use(*found)
                answers = 0

    async def _search(self, clients: Sequence[PoolClient], failures: list[str]) -> bool:
        if found := await self._first_answer(clients, failures):
            self._use(*found)
            return True
        why = "; ".join(failures) or self._lacking
        problem = f"the coordinator cannot be used: {why}"
        self._failures.note(why, goes_on=self.contact is Contact.LOST)
        self.contact, self.view, self.problem = Contact.LOST, None, problem
        self.changed.notify()
        return False

    async def _first_answer(
        self, clients: Sequence[PoolClient], failures: list[str]
    ) -> tuple[PoolClient, PoolView] | None:
        for client in clients:
            if (full := self._full.get(client.url)) and now() < full[0]:
                failures.append(full[1])
                continue
            try:
                return client, await client.view()
            except PEER_ERRORS as error:
                failures.append(str(error))
        return None

    def _use(self, client: PoolClient, view: PoolView) -> None:
        if client is not self.client or not self.view:
            log.info("joined the pool", coordinator=str(client.session.endpoint))
        if self._client and client is not self._client:
            self._client.session.disconnect("the hub has moved to another coordinator")
            if self._client not in self._clients:
                self._closing.spawn(self._client.close())
        self._client, self.contact, self.view, self.problem = client, Contact.MADE, view, ""
        self.changed.notify()
