"""Reads and writes the site's Leases at whichever coordinator has a quorum."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from kubewire.errors import PEER_ERRORS, ApiError, LinkError, WireError, unavailable
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import Signal, TaskOwner, now
from poolapi.site_leases import LeaseUpdate, LeaseWrite, LeaseWritten

_HEDGE_SECONDS = 0.3
_PATIENCE_SECONDS = 3.0  # an election of etcd takes up to 2 s, and client-go waits for 5


class LeaseServer(Protocol):
    """The part of `PoolClient` that is needed here."""

    async def read_leases(self, store: str, after: int, wait: float) -> LeaseUpdate: ...

    async def write_lease(self, write: LeaseWrite) -> LeaseWritten: ...


class LeaseStoreClient:
    """Fails over between coordinators by itself, since a renewal cannot wait for the pool to notice a dead one.

    A read that is not answered at once is sent to the others too. A write goes only to the last that answered a read.
    Both raise only ApiError.
    """

    def __init__(self, servers: Callable[[], Sequence[LeaseServer]], lacking: Callable[[], str]) -> None:
        """`lacking` says why there are no servers."""
        self._servers, self._lacking = servers, lacking
        self._preferred: LeaseServer | None = None
        self._failures = FailureLog("the site's Leases cannot be served")
        self.problem = ""
        """Why the last read failed."""

    async def read(self, store: str, after: int, wait: float = 0) -> LeaseUpdate:
        """Returns what has changed since that version of that store, with every write that had finished.

        With `wait`, it waits that long for a change. Raises a 503 if no coordinator can say.
        """
        servers = sorted(self._servers(), key=lambda each: each is not self._preferred)
        answers: list[tuple[LeaseServer, LeaseUpdate]] = []
        errors: dict[LeaseServer, str] = {}
        tasks, changed, deadline = TaskOwner(), Signal(), now() + wait + _PATIENCE_SECONDS

        async def ask(server: LeaseServer, seconds: float) -> None:
            while not answers:
                try:
                    answers.append((server, await server.read_leases(store, after, seconds)))
                except PEER_ERRORS as error:
                    errors[server] = str(error)
                changed.notify()
                await asyncio.sleep(_HEDGE_SECONDS)

        try:
            for each in servers[:1]:
                tasks.spawn(ask(each, wait))
                await changed.until(lambda: answers or errors, wait + _HEDGE_SECONDS)
            for each in () if answers else servers[1:]:
                tasks.spawn(ask(each, 0))
            # Only the first failure may be a passing one, and is worth waiting out.
            gives_up = bool(self.problem or not servers)
            await changed.until(lambda: answers or (gives_up and len(errors) == len(servers)), deadline - now())
        finally:
            await tasks.close()
        if answers:
            (self._preferred, update), self.problem = answers[0], ""
            return update
        why = "; ".join(dict.fromkeys(errors.values())) or ("no coordinator answers" if servers else self._lacking())
        self._failures.note(why, goes_on=self.problem)
        self.problem = f"the site's Leases cannot be served: {why}"
        raise unavailable(self.problem)

    async def write(self, write: LeaseWrite) -> int:
        """Swaps one Lease, and returns its new version. Call `read` first.

        Raises a 409 if the Lease or the store has changed, and a 503 if the write was refused or may have failed.
        """
        assert self._preferred
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return (await self._preferred.write_lease(write)).version
        except (LinkError, WireError, TimeoutError) as error:
            why = str(error) or "it did not answer"
            raise unavailable(f"the coordinator failed, and the write may or may not have been made: {why}") from None
        except ApiError as error:
            if error.code in (403, 409, 413, 503):
                raise
            raise unavailable(f"the coordinator refused the write: {error}") from None
