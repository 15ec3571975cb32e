"""What a watch selects, and the requests that the hub makes for it as its caller."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlencode

from kubewire.api.negotiation import Encoding, clauses
from kubewire.api.options import ReadOptions
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import EVENTS, NODES, Resource
from kubewire.api.selectors import required_value
from kubewire.client.messages import Headers, Request, Response
from kubewire.codec import forms
from kubewire.codec.forms import Form
from kubewire.errors import WireError
from kubewire.reflector.metadata import collection_path
from yurthub.diskcache.cached_list import CachedList

# Any other parameter might change the objects, in a newer apiserver.
_UNKNOWN_PARAMETER = re.compile(r";(?!\s*(?:as=PartialObjectMetadata\s*(?:[;,]|$)|[gvq]=|stream=watch))")
_OWN_HEADERS = (b"accept", b"accept-encoding", b"content-length")


@dataclass(frozen=True, slots=True)
class Selection:
    """Watches of an equal selection get the same events."""

    resource: Resource
    namespace: str
    labels: str
    fields: str
    forms: tuple[Form, ...]
    """The forms that the client accepts, the most preferred first."""
    owner: str = ""
    """The user, outside the built-in groups: an aggregated API may show each user other objects."""
    name: str = field(default="", compare=False)
    """The name of the one object that is selected, whatever it contains. Empty for any other selection."""

    @classmethod
    def of(cls, info: RequestInfo, options: ReadOptions, accept: str) -> Selection | None:
        """Returns None for a watch that only the apiserver can answer exactly, such as one of a Table."""
        resource, query = info.resource, info.query
        if not (resource and info.method == "GET" and info.verb == "watch" and info.plain and options.understood):
            return None
        if info.path != collection_path(resource, info.namespace) or "includeObject" in query:
            return None
        if resource.qualified_name in EVENTS:
            return None  # many expire under one version, which so marks no place among them
        if "sendInitialEvents" in query and not (options.initial_events and options.bookmarks):
            return None
        if _UNKNOWN_PARAMETER.search(accept):
            return None
        if not all(forms.accepted(str(each), info) for each in clauses(accept)):
            return None
        by_name = len(options.fields) == 1 and not options.labels and (info.namespace or resource == NODES)
        name = required_value(options.fields, "metadata.name") if by_name else ""
        selectors = query.get("labelSelector", ""), query.get("fieldSelector", "")
        return cls(resource, info.namespace, *selectors, tuple(forms.accepted(accept, info)), name=name or "")

    def form_of(self, reply: Response) -> Form:
        """Returns the form that the apiserver has chosen for a watch. Raises WireError."""
        if form := next((each for each in self.forms if each.encoding is reply.encoding), None):
            return form
        raise WireError("a watch is not in a form that was asked for")


@dataclass(frozen=True, slots=True)
class WatchRequest:
    """One client's watch of a selection. Its methods ask the apiserver about that selection, as that client."""

    selection: Selection
    info: RequestInfo
    options: ReadOptions
    accept: str
    outbound: Request = field(repr=False)
    """The client's own request, as it would be passed on."""
    deadline: float
    send: Callable[[Request], Awaitable[Response]]
    cached: Callable[[], CachedList | None] = lambda: None
    """Finds what the offline cache has of the selection for this client."""
    is_hubs_own: bool = False

    @property
    def cached_size(self) -> int:
        return found.size if (found := self.cached()) else 0

    async def watch(self, version: int, seconds: int, more: Mapping[str, object], accept: str = "") -> Response:
        """Opens a watch, and returns the reply whatever its status. Raises LinkError."""
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": seconds}
        return await self._get({**query, **more}, [(b"accept", (accept or self.accept).encode(errors="replace"))])

    async def list(self, query: Mapping[str, object], accept: str) -> Response:
        """Returns a list's successful reply. Raises one of PEER_ERRORS."""
        reply = await self._get(query, [(b"accept", accept.encode()), (b"accept-encoding", b"gzip")])
        return await reply.successful()

    async def _get(self, query: Mapping[str, object], headers: Headers) -> Response:
        selectors = {"labelSelector": self.selection.labels, "fieldSelector": self.selection.fields}
        text = urlencode({**{name: value for name, value in selectors.items() if value}, **query})
        kept = [each for each in self.outbound.headers if each[0] not in _OWN_HEADERS]
        own = [each for each in headers if each[1]]
        return await self.send(Request("GET", f"{self.info.path}?{text}".removesuffix("?"), [*kept, *own]))


def watch_headers(reply: Response, encoding: Encoding) -> Headers:
    """Returns a watch's headers, for a client that is sent its events uncompressed and in that encoding."""
    kept = [each for each in reply.headers if each[0] not in (b"content-type", b"content-encoding", b"content-length")]
    return [(b"content-type", encoding.watch_content_type.encode()), *kept]
