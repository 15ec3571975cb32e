"""Ends a watch with 410 if it may be resuming from before a restore.

Once the restored cluster has passed the client's resourceVersion, the apiserver would accept that watch, and the client
would keep objects that have ceased to exist. The resourceVersion alone does not show which history it is from, and two
informers of one program look alike. So each watch from a doubtful resourceVersion is refused once. Each refusal allows
its client one open watch from such a resourceVersion, as soon as it has listed again.
"""

from __future__ import annotations

from dataclasses import dataclass

from multidict import CIMultiDict

from kubewire.api.negotiation import Encoding, negotiate
from kubewire.codec.encoding import error_event
from kubewire.errors import ApiError, earlier_epoch
from kubewire.runtime.recent import remember
from yurthub.diskcache.keys import name_term, selectors_of
from yurthub.diskcache.restores import RestoreDetector
from yurthub.request.context import RequestContext
from yurthub.request.replies import PendingReply, one_chunk

_MOST_READERS = 20_000


@dataclass(slots=True)
class _Reader:
    """One client's reads of one collection, since the restore."""

    has_listed: bool = False
    may_resume: int = 0
    """How many more watches the client may open from a doubtful resourceVersion."""


class StaleWatches:
    """Tracks which clients have listed again since a restore, and refuses the others' watches."""

    def __init__(self, restores: RestoreDetector) -> None:
        self.restores = restores
        self._readers: dict[int, _Reader] = {}
        self._admitted: dict[RequestContext, _Reader] = {}
        restores.on_stale_versions += [self._readers.clear, self._admitted.clear]

    def refusal(self, context: RequestContext) -> PendingReply | None:
        """Returns a 410 event for a watch that must not resume, or else None. Call it for every request.

        Raises ApiError for a list whose continue token may be from the old history.
        """
        if self._admits(context):
            return None
        encoding = negotiate(context.accept, protobuf=True).encoding or Encoding.JSON
        event = error_event(earlier_epoch(), encoding)
        return PendingReply(200, CIMultiDict({"Content-Type": encoding.watch_content_type}), one_chunk(event))

    async def refusal_once_checked(self, context: RequestContext) -> PendingReply | None:
        """Like `refusal`, for a watch that the cloud has accepted, but first waits for any pending restore check.

        No event may pass while the cloud's history is in doubt.
        """
        if context.info.verb != "watch" or context.info.query.get("resourceVersion", "") in ("", "0"):
            return None
        await self.restores.settled()
        return self.refusal(context)

    def ended(self, watch: RequestContext) -> None:
        if reader := self._admitted.pop(watch, None):
            reader.may_resume += 1

    def _admits(self, context: RequestContext) -> bool:
        info, stale_up_to = context.info, self.restores.stale_up_to
        if not (stale_up_to and info.resource and info.reads) or context in self._admitted:
            return True
        try:
            options = context.options()
        except ApiError:
            return True
        reader = self._reader(context, (name_term(info.name),) if info.verb == "get" else selectors_of(options))
        if options.continuation and not reader.has_listed:
            raise earlier_epoch()
        if info.verb != "watch" or not options.version or options.initial_events:
            # A watch that begins with the state counts only as a list, and so lets no other informer resume.
            reader.has_listed = True
        elif options.version > stale_up_to:
            return True
        elif reader.may_resume and reader.has_listed:
            reader.may_resume -= 1
            self._admitted[context] = reader
        else:
            reader.may_resume, reader.has_listed = reader.may_resume + 1, False
            return False
        return True

    def _reader(self, context: RequestContext, selectors: tuple[str, ...]) -> _Reader:
        client = (context.caller.credential, context.request.headers.get("User-Agent"))
        key = hash((client, context.info.resource, context.info.namespace, selectors))
        return remember(self._readers, key, self._readers.get(key, _Reader()), _MOST_READERS)
