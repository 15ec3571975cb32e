"""One request, and what has been learnt of it so far."""

from __future__ import annotations

from dataclasses import replace

from kubewire.api.options import ReadOptions, parse_options
from kubewire.api.request_info import RequestInfo
from kubewire.client.messages import Headers
from kubewire.errors import ApiError
from kubewire.server import web
from kubewire.server.listener import accept_header
from kubewire.watchcache.query import Query
from yurthub.request.caller import Caller
from yurthub.request.replies import WatchStopper


class RequestContext:
    def __init__(self, request: web.BaseRequest, info: RequestInfo, headers: Headers, caller: Caller) -> None:
        self.request, self.info, self.headers, self.caller = request, info, headers, caller
        self.accept = accept_header(request)
        """What the cloud, a mirror or the cache is asked for. The reply may be converted for the client."""
        self.body: bytes | None = None
        """If it has been read whole."""
        self.query: Query | None = None
        """If it is a valid read of a pool-scope resource."""
        self.mistake: ApiError | None = None
        """If it is an invalid one."""
        self.filtered_as: str | None = None
        """The filters' signature, once a reply that is not a mirror's has begun."""
        self.answered_by = "hub"
        self.stopper = WatchStopper() if info.verb == "watch" else None
        self._options: ReadOptions | None = None

    def ask_for(self, accept: str) -> None:
        self.accept = accept
        self.headers = [
            *(each for each in self.headers if each[0] != b"accept"),
            (b"accept", accept.encode(errors="replace")),
        ]
        self.query = self.query and replace(self.query, accept=accept)

    def options(self) -> ReadOptions:
        """Of a read, parsed once. Raises the ApiError that the apiserver would answer it with."""
        if self._options is None:
            self._options = parse_options(self.info)
        return self._options
