"""The state of one request as it passes through the proxy."""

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
    """Carries one request, its caller, and what each stage of the proxy has worked out about it."""

    def __init__(self, request: web.BaseRequest, info: RequestInfo, headers: Headers, caller: Caller) -> None:
        self.request, self.info, self.headers, self.caller = request, info, headers, caller
        self.accept = accept_header(request)
        """The Accept header used towards the cloud, a mirror or the cache. The reply may be converted afterwards."""
        self.body: bytes | None = None
        """The request's body, if it has been read into memory."""
        self.query: Query | None = None
        """The parsed read, if the request is a valid read of a pool-scope resource."""
        self.query_error: ApiError | None = None
        """The error to answer with offline, if the request is an invalid read of a pool-scope resource."""
        self.filtered_as: str | None = None
        """The signature of the filters applied to a list or watch, once a reply that is not from a mirror has begun."""
        self.may_have_been_made = False
        """Whether the request was sent to the cloud, which may have acted on it even if no reply came."""
        self.answered_by = "hub"
        self.stopper = WatchStopper() if info.verb == "watch" else None
        self._options: ReadOptions | None = None

    @property
    def is_from_kubelet(self) -> bool:
        return self.caller.is_node and self.request.headers.get("User-Agent", "").startswith("kubelet/")

    def ask_for(self, accept: str) -> None:
        """Replaces the Accept header that the back ends see."""
        self.accept = accept
        self.headers = [
            *(each for each in self.headers if each[0] != b"accept"),
            (b"accept", accept.encode(errors="replace")),
        ]
        self.query = self.query and replace(self.query, accept=accept)

    def options(self) -> ReadOptions:
        """Returns a read's options, which are parsed once. Raises the ApiError that the apiserver would answer with."""
        if self._options is None:
            self._options = parse_options(self.info)
        return self._options
