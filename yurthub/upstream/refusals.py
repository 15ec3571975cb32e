"""Keeps a caller that the apiserver does not know from filling the link with its retries.

The apiserver closes an HTTP/2 connection after a 401, and after any anonymous request. So such callers are sent over
HTTP/1.1, which it keeps open, and where they cannot retire the connection that other pods share.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from kubewire import limits
from kubewire.api.request_info import RequestInfo
from kubewire.client.messages import BufferedResponse, Request, Response
from kubewire.runtime.recent import remember
from kubewire.runtime.tasks import Signal, now
from yurthub.request.caller import digest

LONGEST_REPEAT = 10.0
_MOST_CREDENTIALS, _MOST_REPLIES, _LARGEST_REPLY = 256, 8, 2 * limits.KIB
_CREDENTIALS = (b"authorization", b"sec-websocket-protocol")
_OF_ONE_REQUEST = (b"audit-id", b"date")
_FROM_KUBELET_OR_POD = ("attach", "exec", "log", "portforward", "proxy")


@dataclass(slots=True)
class _Refused:
    """A credential that has had only 401s `since` some time, and the replies to repeat `until` it is tried again."""

    since: float
    until: float = 0.0
    replies: dict[Hashable, BufferedResponse] = field(default_factory=dict)
    tries: int = 0
    """How many of its requests are waiting for the apiserver."""
    answered: Signal = field(default_factory=Signal)

    @contextmanager
    def trying(self) -> Iterator[None]:
        self.tries += 1
        try:
            yield
        finally:
            self.tries -= 1
            self.answered.notify()


class _Repeated(BufferedResponse):
    """A kept reply. It does not cross the link again, and so is not metered."""

    async def chunks(self) -> AsyncIterator[bytes]:
        if body := await self._read():
            yield body


class Refusals:
    """Repeats the apiserver's 401 for as long as that credential has already been refused, and at most 10 s.

    A token that was used a moment too early so works a moment later.
    """

    def __init__(self) -> None:
        self._refused: dict[bytes, _Refused] = {}

    def clear(self) -> None:
        self._refused.clear()

    async def send(
        self, request: Request, *, info: RequestInfo, as_node: bool, send: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        """Raises LinkError. The node stays on its connection, whose pings are the link's heartbeat."""
        is_anonymous = not as_node and not any(name in _CREDENTIALS for name, _ in request.headers)
        kind = partial(_kind, request, info, is_anonymous=is_anonymous)
        refused = self._refused.get(_key(request)) if self._refused else None
        if refused and refused.tries and now() >= refused.until and kind() in refused.replies:
            await refused.answered.wait(LONGEST_REPEAT)  # one try speaks for all that come meanwhile
            refused = self._refused.get(_key(request))
        if refused and now() < refused.until and (kept := refused.replies.get(kind())):
            return _Repeated(kept.status, kept.headers, kept.body)
        if is_anonymous or (refused and not as_node):
            request = replace(request, needs_http1=True)
        with refused.trying() if refused else nullcontext():
            reply = await send(request)
            if reply.status == 401:
                return await self._note(_key(request), kind(), info, reply)
            if refused and reply.status < 500:
                self._refused.pop(_key(request), None)
            return reply

    async def _note(self, key: bytes, kind: Hashable, info: RequestInfo, reply: Response) -> Response:
        refused = remember(self._refused, key, self._refused.get(key) or _Refused(now()), _MOST_CREDENTIALS)
        if not _is_apiservers_own(reply, info):
            return reply
        with reply:
            whole = await BufferedResponse.of(reply)
        refused.until = now() + min(now() - refused.since, LONGEST_REPEAT)
        headers = [each for each in whole.headers if each[0] not in _OF_ONE_REQUEST]
        remember(refused.replies, kind, BufferedResponse(401, headers, whole.body), _MOST_REPLIES)
        return whole


def _key(request: Request) -> bytes:
    return digest([each for each in request.headers if each[0] in _CREDENTIALS])


def _kind(request: Request, info: RequestInfo, *, is_anonymous: bool) -> Hashable:
    """Returns what the reply depends on. The API group is in it, so one aggregated API never speaks for another.

    An apiserver may take anonymous requests for some paths alone.
    """
    accept = [value for name, value in request.headers if name == b"accept"]
    where = info.path if is_anonymous else info.path.split("/")[:3]
    return digest([request.method == "HEAD", accept, where, info.subresource, info.query.get("pretty")])


def _is_apiservers_own(reply: Response, info: RequestInfo) -> bool:
    """Whether a 401 is sure to be the apiserver's, and not that of a balancer, or of a server behind the apiserver.

    A request gets its flow schema only after it has been authenticated.
    """
    if info.subresource in _FROM_KUBELET_OR_POD:
        return False
    size = reply.header("content-length")
    is_small = size.isascii() and size.isdigit() and len(size) < 6 and int(size) <= _LARGEST_REPLY
    return is_small and bool(reply.header("audit-id")) and not reply.header("x-kubernetes-pf-flowschema-uid")
