"""The third back end: answers with what the node last knew, while the cloud cannot be reached."""

from __future__ import annotations

from dataclasses import replace

from kubewire.errors import ApiError, unavailable
from kubewire.server import web
from kubewire.server.listener import status_reply
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.writes.handlers import WriteHandlers
from yurthub.filters.manager import FilterManager
from yurthub.overlay.kubelet import is_status_patch
from yurthub.proxy.from_mirror import MirrorBackend
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.upstream.link import Link


class DiskBackend:
    """Answers from a mirror that is no longer live, or from the offline cache. Each answer has a Warning."""

    def __init__(
        self,
        link: Link,
        cache: DiskCache,
        writes: WriteHandlers,
        from_mirror: MirrorBackend,
        filter_manager: FilterManager,
    ) -> None:
        self._link, self._cache, self._writes = link, cache, writes
        self._from_mirror, self._filter_manager = from_mirror, filter_manager

    async def answer(self, context: RequestContext, problem: str) -> web.StreamResponse | None:
        """Returns the last known answer, or None if this caller has never been given one.

        `problem` says why the cloud is not asked.
        """
        try:
            return await self._last_known(context, problem)
        except ApiError as error:
            if error.code != 404 or context.request.writer.output_size:
                raise
            reply = status_reply(error, context.accept)
            reply.headers["Warning"] = replies.offline_warning(context.request)
            return reply

    async def answer_early(self, context: RequestContext) -> web.StreamResponse | None:
        """Answers from disk before the cloud has first been heard from.

        The link may only be slow, so this returns None rather than refuse what the cloud might yet allow.
        """
        try:
            reply = await self.answer(context, self._link.problem)
        except ApiError as error:
            if error.code not in (403, 503):
                raise
            return None
        # The exception is a pod status patch, which fails at once: kubelet sends them one at a time, and the overlay
        # needs them all. kubelet retries.
        if reply is None and context.caller.is_node and is_status_patch(context.info):
            raise unavailable(self._link.problem)
        return reply

    async def _last_known(self, context: RequestContext, problem: str) -> web.StreamResponse | None:
        if context.query_error:
            raise context.query_error
        if query := context.query:
            context.query = replace(query, options=query.options.ignoring_unknown())
        if (reply := await self._from_mirror.answer_offline(context, problem)) is not None:
            return reply
        if not self._from_mirror.allows_cached(context):
            return None
        context.answered_by = "cache"
        if (answer := await (self._cache.answer if context.info.reads else self._writes.replay)(context)) is None:
            context.answered_by = "hub"
            return None
        answer.headers.setdefault("Warning", replies.offline_warning(context.request))
        response_filter = await self._filter_manager.response_filter(context, answer.status)
        return await replies.deliver(context.request, answer, context.stopper, response_filter)
