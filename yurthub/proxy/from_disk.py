"""The third back end: answers with what the node last knew, while the cloud cannot be reached."""

from __future__ import annotations

from dataclasses import replace

from kubewire.errors import ApiError, unavailable
from kubewire.server import web
from kubewire.server.listener import status_reply
from yurthub.diskcache.cache import Cache
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import Filtering
from yurthub.overlay.statuses import is_status_patch
from yurthub.proxy.from_mirror import MirrorReads
from yurthub.request import replies
from yurthub.request.context import Exchange
from yurthub.upstream.link import Link


class DiskBackend:
    """Answers from a mirror that is no longer live, or from the offline cache. Each answer has a Warning."""

    def __init__(
        self, link: Link, cache: Cache, writes: WriteHandlers, from_mirror: MirrorReads, filtering: Filtering
    ) -> None:
        self._link, self._cache, self._writes = link, cache, writes
        self._from_mirror, self._filtering = from_mirror, filtering

    async def answer(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        """None if this caller has never been given that. `problem` says why the cloud is not asked."""
        try:
            return await self._last_known(exchange, problem)
        except ApiError as error:
            if error.code != 404 or exchange.request.writer.output_size:
                raise
            reply = status_reply(error, exchange.accept)
            reply.headers["Warning"] = replies.offline_warning(exchange.request)
            return reply

    async def answer_early(self, exchange: Exchange) -> web.StreamResponse | None:
        """For a link that may only be slow, so nothing is refused that the cloud might yet allow."""
        try:
            reply = await self.answer(exchange, self._link.problem)
        except ApiError as error:
            if error.code not in (403, 503):
                raise
            return None
        # Except this: kubelet sends its pods' statuses one at a time, and the overlay needs them all. It retries.
        if reply is None and exchange.caller.is_node and is_status_patch(exchange.api):
            raise unavailable(self._link.problem)
        return reply

    async def _last_known(self, exchange: Exchange, problem: str) -> web.StreamResponse | None:
        if exchange.mistake:
            raise exchange.mistake
        if query := exchange.query:
            exchange.query = replace(query, options=query.options.ignoring_unknown())
        if (reply := await self._from_mirror.answer_offline(exchange, problem)) is not None:
            return reply
        if not self._from_mirror.allows_cached(exchange):
            return None
        exchange.answered_by = "cache"
        if (answer := await (self._cache.answer if exchange.api.reads else self._writes.replay)(exchange)) is None:
            exchange.answered_by = "hub"
            return None
        answer.headers["Warning"] = replies.offline_warning(exchange.request)
        sieve = await self._filtering.sieve(exchange, answer.status)
        return await replies.deliver(exchange.request, answer, exchange.recall, sieve)
