"""Delivers the journal's Events to the cloud, one at a time and each as its author.

An Event leaves the journal only after the cloud has it, so a crash or a lost reply repeats a delivery. That does no
harm: the name makes a second create fail, and an Event that exists is patched only if the journal's state is later.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from urllib.parse import quote

from kubewire.api.negotiation import Encoding
from kubewire.client.rest import RestClient
from kubewire.errors import PEER_ERRORS, ApiError, LinkError, describe
from kubewire.reflector.metadata import METADATA_OF_ONE
from kubewire.runtime.database import DiskError
from kubewire.runtime.logs import FailureLog
from kubewire.runtime.tasks import Backoff, now
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.restores import RestoreDetector
from yurthub.site.events.credentials import AuthorCredentials
from yurthub.site.events.event import Event, Json
from yurthub.site.events.journal import Journal
from yurthub.site.events.pace import LONGEST_BACKOFF, SHORTEST_PAUSE, Pace
from yurthub.site.events.shares import Share
from yurthub.site.events.tables import Row
from yurthub.site.events.tally import Loss, Tally
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

PATIENCE_SECONDS = 86400
"""How long, with the link up, an Event that cannot be delivered is kept."""
_ANSWER_SECONDS = 60.0
_READY_SECONDS = 60.0
_RETRY_SECONDS = 10.0


class _RetryError(Exception):
    """The Event was not delivered, and may be at another try."""


def _summary(error: Exception) -> str:
    """Describes a failure for the log and the status. The cloud's own message could quote the Event."""
    return f"the cloud answers {error.code} {error.reason}".strip() if isinstance(error, ApiError) else describe(error)


class Delivery:
    """Empties the journal into the cloud while the link is healthy."""

    def __init__(
        self,
        journal: Journal,
        tally: Tally,
        cache: DiskCache,
        cloud: CloudClient,
        link: Link,
        restores: RestoreDetector,
    ) -> None:
        self._journal, self._tally, self._cache = journal, tally, cache
        self._cloud, self._link, self._restores = cloud, link, restores
        self.credentials, self.pace = AuthorCredentials(cache, cloud), Pace()
        self._postponed: dict[Share, tuple[float, Backoff]] = {}
        """For each source whose last Event could not be delivered, when to try its next."""
        self._ready_at = float("-inf")
        self._failures = FailureLog("an Event from the journal was not delivered")
        self.reason = "the cloud cannot be reached"
        """Why Events are waiting."""

    async def run(self, finish: Callable[[], bool]) -> None:
        """Runs until the journal is empty and deleted, and `finish` agrees."""
        link, journal, returns = self._link, self._journal, None
        while True:
            if not link.healthy:
                self.reason, returns = "the cloud cannot be reached", None
                await link.changed.until(lambda: link.healthy)
            if returns != link.beats_after_failure:
                returns = link.beats_after_failure
                self.pace.link_returned(now())
                self._postponed.clear()
            if arrived := self.credentials.arrivals():
                self._postponed = {each: held for each, held in self._postponed.items() if each.author not in arrived}
            if not (journal.shares and journal.indexed):
                if await journal.delete_if_empty() and finish():
                    return
                if not journal.shares:
                    await asyncio.sleep(_RETRY_SECONDS if journal.failure else SHORTEST_PAUSE)
            elif self._restores.pending:
                self.reason = "the cluster is being checked for a restore"
                await self._restores.settled()
            elif turn := next((each for each in journal.shares.in_turn() if not self._is_postponed(each[0])), None):
                await self._take_turn(*turn)
            else:
                await asyncio.sleep(1)

    def _is_postponed(self, share: Share) -> bool:
        return share in self._postponed and now() < self._postponed[share][0]

    def _must_wait(self) -> bool:
        has_kubelet = self._cache.object_store.pod_list() is not None
        why = self.pace.wait(now(), has_kubelet=has_kubelet, longest_wait=self._cloud.longest_wait)
        self.reason = why or "they are being delivered"
        return bool(why)

    async def _take_turn(self, share: Share, event: int) -> None:
        if self._must_wait():
            await asyncio.sleep(SHORTEST_PAUSE)
            return
        journal = self._journal
        try:
            if not (row := await journal.read(event)):
                return
        except DiskError:
            await journal.open()
            await asyncio.sleep(_RETRY_SECONDS)
            return
        loss = None
        try:
            loss = await self._deliver(share, row)
            self._postponed.pop(share, None)
            self.pace.succeeded()
        except (_RetryError, *PEER_ERRORS) as error:
            self.reason = _summary(error)
            if isinstance(error, LinkError) or self._cache.store.clock - row.kept_at < PATIENCE_SECONDS:
                self._postpone(share, event, error)
                return
            loss = Loss.EXPIRED
        if event in journal.shares:
            journal.shares.to_back(event)
        if await journal.remove(event):
            if loss:
                self._tally.dropped[loss] += 1
            else:
                self._tally.delivered += 1

    def _postpone(self, share: Share, event: int, error: Exception) -> None:
        """Lets the other sources go first, and then this source's other Events."""
        self._failures.note(_summary(error), goes_on=True, author=share.author)
        backoff = self._postponed[share][1] if share in self._postponed else Backoff(1, LONGEST_BACKOFF)
        self._postponed[share] = now() + backoff.delay(), backoff
        if event in self._journal.shares:
            self._journal.shares.to_back(event)
        if not isinstance(error, _RetryError):
            self.pace.failed(now(), error.retry_after if isinstance(error, ApiError) else 0)

    async def _deliver(self, share: Share, row: Row) -> Loss | None:
        """Returns None once the cloud has the Event, or else why it never will. Raises _RetryError or PEER_ERRORS."""
        if not (caller := await self.credentials.find(share, row.pod)):
            raise _RetryError("their author has no token")
        event = Event.parse(row.api_group, row.body, Encoding.JSON)
        try:
            await self._send(self._cloud.as_caller(caller), event)
        except ApiError as error:
            if error.code == 401:
                self.credentials.rejected(caller)
                raise _RetryError("the cloud no longer accepts their author's token") from None
            if error.code in (408, 409, 429) or error.code >= 500 or not error.reason:
                raise
            if error.code == 403 and now() - self._ready_at > _READY_SECONDS:
                await self._cloud.until_ready()  # an apiserver that is starting forbids what RBAC allows
                self._ready_at = now()
                return await self._deliver(share, row)
            self._failures.note(_summary(error), goes_on=True, author=row.author)
            return Loss.REFUSED
        return None

    async def _send(self, author: RestClient, event: Event) -> None:
        """Creates the Event, or brings the cloud's up to date. Raises one of PEER_ERRORS."""
        path = f"{event.resource.discovery_path}/namespaces/{quote(event.namespace, safe='')}/events"
        try:
            await self._call(author, "POST", path, event.fields)
            return
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
        if event.progress[0] == 1:
            return
        # Recorders may patch Events but not read them, and an empty patch returns the Event and changes nothing.
        path += f"/{quote(event.name, safe='')}"
        try:
            found = await self._call(author, "PATCH", path, {}, accept=Encoding.JSON.value)
            held = Event.from_json(event.group, found)
            if not held.is_same(event):
                raise ApiError(422, "AlreadyExists", "another Event has that name")
            if held.progress < event.progress:
                unchanged = {"metadata": {"resourceVersion": found.get("metadata", {}).get("resourceVersion")}}
                await self._call(author, "PATCH", path, event.recurrence | unchanged)
        except ApiError as error:
            if error.code == 404:
                raise _RetryError("the Event has just expired in the cloud") from None
            raise

    async def _call(
        self, author: RestClient, method: str, path: str, body: Json, accept: str = METADATA_OF_ONE
    ) -> Json:
        """Makes one request. Each waits for its turn on the link, and sets the pause before the next."""
        while self._must_wait():
            await asyncio.sleep(SHORTEST_PAUSE)
        began = now()
        try:
            return await author.call(method, path, body, accept=accept, seconds=_ANSWER_SECONDS)
        finally:
            self.pace.sent(now(), now() - began)
