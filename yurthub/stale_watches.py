"""Ends a watch with 410 if it may be resuming from before a restore.

Once the restored cluster has passed the client's version, the apiserver would accept that watch, and the client would
keep objects that no longer exist. The version alone cannot tell, so the hub remembers who has listed since.
"""

from __future__ import annotations

from collections.abc import Hashable

from kubewire.errors import ApiError, earlier_epoch
from yurthub.exchange import Exchange
from yurthub.offline.keys import name_term, selectors_of
from yurthub.restores import RestoreDetector

_MOST_READERS = 20_000


class StaleWatches:
    """Knows which clients have read the cluster's new history since a restore."""

    def __init__(self, restores: RestoreDetector) -> None:
        self._restores = restores
        self._have_read: dict[Hashable, None] = {}
        restores.on_stale_versions.append(self._have_read.clear)

    def error_for(self, exchange: Exchange) -> ApiError | None:
        """To be asked of every request."""
        api, stale_up_to = exchange.api, self._restores.stale_up_to
        if not (stale_up_to and api.resource and api.reads):
            return None
        try:
            options = exchange.options()
        except ApiError:
            return None
        selectors = (name_term(api.name),) if api.verb == "get" else selectors_of(options)
        client = (exchange.caller.credential, exchange.request.headers.get("User-Agent"))
        reader = hash((client, api.resource, api.namespace, selectors))
        if api.verb == "watch" and options.version and not options.initial_events:
            return earlier_epoch() if options.version <= stale_up_to and reader not in self._have_read else None
        if options.continuation and reader not in self._have_read:
            raise earlier_epoch()
        self._have_read.pop(reader, None)
        self._have_read[reader] = None
        if len(self._have_read) > _MOST_READERS:
            del self._have_read[next(iter(self._have_read))]
        return None
