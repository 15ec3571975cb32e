"""Which of the pool's coordinators this hub uses, and that one's view of the pool."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import structlog

from coordinator.client import PoolClient
from coordinator.protocol import View
from kubewire.errors import PEER_ERRORS
from kubewire.tasks import Backoff, Signal
from yurthub.source_choice import Contact

log = structlog.get_logger()

_ANSWERS_BEFORE_RETURN = 2


class Coordinators:
    """Every hub prefers the first that answers, so hubs that see the same network meet at the same one."""

    def __init__(self, clients: Sequence[PoolClient], period: float, changed: Signal) -> None:
        self._clients, self._period, self._changed = clients, period, changed
        self.search_interval = min(period / 4, 0.5)
        self.client = clients[0]
        self.contact = Contact.PENDING
        self.view: View | None = None
        """None unless contact is made."""
        self.problem = "the coordinator has not answered yet"

    async def close(self) -> None:
        for client in self._clients:
            await client.close()

    async def follow(self) -> None:
        backoff = Backoff(self.search_interval / 4, self.search_interval)
        while True:
            client = self.client
            if self.view is None:
                if not await self._search(self._clients, []):
                    await asyncio.sleep(backoff.delay())
                continue
            try:
                view = await client.view(self.view.tag, self._period)
            except PEER_ERRORS as error:
                if client is self.client:
                    client.session.disconnect("the coordinator stopped answering")
                    # The others first: if one answers, no mirror need go to the cloud at all.
                    await self._search([each for each in self._clients if each is not client], [str(error)])
                continue
            if client is self.client:
                self._use(client, view)
                backoff.reset()

    async def return_to_preferred(self, farewell: Callable[[], Awaitable[None]]) -> None:
        """`farewell` is called before the hub leaves one store for another."""
        answers = 0
        while True:
            await asyncio.sleep(self.search_interval)
            found = self.view and await self._first_answer(self._clients[: self._clients.index(self.client)], [])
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
        problem = f"the coordinator cannot be used: {'; '.join(failures)}"
        if problem != self.problem:
            log.warning("the coordinator cannot be used", error="; ".join(failures))
        self.contact, self.view, self.problem = Contact.LOST, None, problem
        self._changed.notify()
        return False

    async def _first_answer(self, clients: Sequence[PoolClient], failures: list[str]) -> tuple[PoolClient, View] | None:
        for client in clients:
            try:
                return client, await client.view()
            except PEER_ERRORS as error:
                failures.append(str(error))
        return None

    def _use(self, client: PoolClient, view: View) -> None:
        if client is not self.client or not self.view:
            log.info("joined the pool", coordinator=str(client.session.endpoint))
        if client is not self.client:
            self.client.session.disconnect("the hub has moved to another coordinator")
        self.client, self.contact, self.view, self.problem = client, Contact.MADE, view, ""
        self._changed.notify()
