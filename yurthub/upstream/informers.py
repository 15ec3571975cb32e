"""Informers for the hub's own small watches, which it makes as the node over its existing connection."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from kubewire.client.rest import Object, RestClient
from kubewire.errors import PEER_ERRORS, ApiError
from kubewire.reflector.informer import Collection, Informer, whole_object
from kubewire.reflector.listwatch import run_forever
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, Signal, first_of, now
from yurthub.upstream.client import CloudClient
from yurthub.upstream.link import Link

_LONGEST_PAUSE = 300.0
_DOUBT_SECONDS = 15.0  # an apiserver that is starting forbids what RBAC allows
_RESUME_SECONDS = 1.0


class NodeInformer(Informer[Object]):
    """An informer that uses little bandwidth, and remembers whether the cloud refuses it."""

    frugal = True

    def __init__(self, client: RestClient, collection: Collection) -> None:
        super().__init__(collection.path, client, lambda: collection, whole_object)
        self.objects: dict[str, Object] | None = None
        """The objects by key. None before the first list, and again once access has been refused for a while."""
        self.error: Exception | None = None
        """Why the last attempt failed."""
        self.refusal: ApiError | None = None
        """The latest 403 or 404, until a list or watch succeeds again."""
        self._refused_at = 0.0
        self.revision = 0
        """A counter that rises with each list, batch of events and failure."""
        self._runs_for_good = False

    @property
    def only(self) -> Object | None:
        """The one object of a collection with `only_name`, or None."""
        return next(iter((self.objects or {}).values()), None)

    def _watch_client(self) -> RestClient:
        """An informer that runs for good renews its watch at the hub, where its version does not grow too old."""
        client = self._client
        return client.for_informers if self._runs_for_good and isinstance(client, CloudClient) else client

    async def run_on(
        self, link: Link, ready: Callable[[], bool], changed: Callable[[], Awaitable[None]], steady_seconds: float = 60
    ) -> None:
        """Lists and watches for ever, retrying whenever `ready()` is true. Awaits `changed` at each new `revision`.

        The back-off grows for as long as watches end within `steady_seconds`.
        """
        self._runs_for_good = True

        async def updated() -> None:
            self.objects, self.error, self.refusal, self.revision = self.items, None, None, self.revision + 1
            await changed()

        async def attempt() -> None:
            try:
                await self.follow(updated)
            except PEER_ERRORS as error:
                log.debug("a watch of the hub's own has failed", path=self.what, error=str(error))
                self.error, self.revision = error, self.revision + 1
                if isinstance(error, ApiError) and error.code in (403, 404):
                    self.refusal, self._refused_at = error, self._refused_at if self.refusal else now()
                    self.objects = None if now() - self._refused_at > _DOUBT_SECONDS else self.objects
                await changed()
                raise

        await run_forever(
            attempt,
            Backoff(0.5, _LONGEST_PAUSE),
            went_well=lambda: self.watch_age > steady_seconds,
            link_lost=lambda: not ready(),
            link=link,
            until_ready=lambda: link.changed.until(ready),
        )


async def watch_until(client: RestClient, path: str, name: str, done: Callable[[Object | None], bool]) -> Object | None:
    """Returns the named object once `done` accepts it; None stands for its absence. Raises one of PEER_ERRORS."""
    informer, changed = NodeInformer(client, Collection(path, name)), Signal()
    informer.on_change = changed.notify

    async def follow() -> None:
        while True:
            await informer.follow()
            await asyncio.sleep(_RESUME_SECONDS)

    await first_of(follow(), changed.until(lambda: informer.lists and done(informer.items.get(name))))
    return informer.items.get(name)
