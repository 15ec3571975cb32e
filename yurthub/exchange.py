"""One request, and what has been learnt of it so far."""

from __future__ import annotations

from kubewire import web
from kubewire.client.messages import Headers
from kubewire.errors import ApiError
from kubewire.options import ReadOptions, parse_options
from kubewire.queries import Query
from kubewire.requests import ApiRequest
from kubewire.server import accept_header
from yurthub.forward import Recall
from yurthub.identity import Caller


class Exchange:
    def __init__(self, request: web.BaseRequest, api: ApiRequest, headers: Headers, caller: Caller) -> None:
        self.request, self.api, self.headers, self.caller = request, api, headers, caller
        self.accept = accept_header(request)
        self.body: bytes | None = None
        """If it has been read whole."""
        self.query: Query | None = None
        """If it is a valid read of a pool-scope resource."""
        self.mistake: ApiError | None = None
        """If it is an invalid one."""
        self.filtered_as: str | None = None
        """The filters' signature, once a reply that is not a mirror's has begun."""
        self.answered_by = "hub"
        self.recall = Recall() if api.verb == "watch" else None
        self._options: ReadOptions | None = None

    def options(self) -> ReadOptions:
        """Of a read, parsed once. Raises the ApiError that the apiserver would answer it with."""
        if self._options is None:
            self._options = parse_options(self.api)
        return self._options
