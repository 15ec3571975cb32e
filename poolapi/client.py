"""A hub's end of the pool protocol. Calls raise LinkError, WireError or ApiError."""

from __future__ import annotations

import asyncio
import dataclasses
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from kubewire.client.dial import Endpoint
from kubewire.client.messages import Request, Response, make_headers
from kubewire.client.rest import RestClient
from kubewire.client.session import Route, Session, Timeouts
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError
from kubewire.pki.tls import client_context
from kubewire.runtime.clock import CLOCK
from kubewire.runtime.tasks import now
from poolapi import protocol, site_leases
from poolapi.identity import PoolCredential
from poolapi.pod_reports import NO_UPDATE, POLL_SECONDS, PodReport, PodReportUpdate, pause_between_updates
from poolapi.protocol import Fence, LeaseRequest, MemberReport, PoolStatus, PoolView, ResourceHead, WriteHeader, frame
from poolapi.site_leases import LeaseUpdate, LeaseWrite, LeaseWritten
from poolapi.stream import BEAT, ROUND_SECONDS, SAME_REPORT, News, Stream

T = TypeVar("T")

_DIAL_SECONDS = 2.0
_VIEW_SECONDS = 3.0
_CALL_SECONDS = 5.0
_REPLACE_SECONDS = 300.0
_REPEAT_SECONDS = 30.0
"""How often an unchanged report is sent whole. That call also carries the time, and has the certificate checked."""
_VERSIONS = make_headers({protocol.VERSIONS_HEADER: f"{protocol.OLDEST}-{protocol.NEWEST}"})


class PoolClient:
    """A client of one coordinator, which authenticates with a pool certificate."""

    def __init__(self, url: str, credential: PoolCredential) -> None:
        self.url, self._credential = url, credential
        self.session = Session(self._route(), Timeouts(dial=_DIAL_SECONDS))
        self._rest = RestClient(self._send, _VERSIONS, lambda: self.session.endpoint)
        self._lifelines = Session(self._route(), Timeouts(dial=_DIAL_SECONDS))
        """Apart from `session`, which is disconnected when the coordinator is slow."""
        self._stream: Stream | None = None
        self._pod_updates: asyncio.Queue[PodReportUpdate] | None = None
        self._pods = NO_UPDATE
        """The last of those updates, without its reports."""
        self._reported: tuple[MemberReport, float] | None = None
        """The report that the coordinator has, and when it was sent."""

    def use(self, credential: PoolCredential) -> None:
        """Switches to another credential. Requests under way finish with the earlier one."""
        if credential != self._credential:
            self._credential = credential
            self.session.reroute(self._route())
            self._lifelines.reroute(self._route())

    def _route(self) -> Route:
        credential = self._credential
        # The endpoint has no proxy: the pool's traffic stays on the site's own network.
        return Route(
            [dataclasses.replace(Endpoint.parse(self.url), server_name=credential.server_name)],
            lambda: client_context(credential.authority, credential.key_pair),
            http2=False,
            check_peer=credential.check_coordinator,
        )

    async def close(self) -> None:
        await self.session.close()
        await self._lifelines.close()

    async def view(self, after: str = "", wait: float = 0) -> PoolView:
        """Long-polls the pool's view: returns it as soon as its tag is not `after`, or after `wait` seconds."""
        wait = min(wait, protocol.LONGEST_WAIT)
        return await self.call("GET", f"/view?after={after}&wait={wait:.3f}s", b"", PoolView, wait + _VIEW_SECONDS)

    async def view_after(self, earlier: PoolView, wait: float) -> PoolView:
        """As `view`, but while the tag is unchanged what it has for each member is copied from `earlier`."""
        wait = min(wait, protocol.LONGEST_WAIT)
        target = f"/view?after={earlier.tag}&wait={wait:.3f}s&brief=1"
        return (await self.call("GET", target, b"", PoolView, wait + _VIEW_SECONDS)).following(earlier)

    async def views(self, view: PoolView, period: float, model: type[News] = News) -> AsyncGenerator[PoolView]:
        """Yields the views after this one: each that has a new tag, and one every few seconds for the heads."""
        while not view.streams:
            yield (view := await self.view_after(view, period))

        def target() -> str:
            pods = f"?pods={quote(self._pods.brief_tag)}" if self._pod_updates else ""
            return f"{protocol.PREFIX}/streams/news{pods}"

        self._stream = Stream(self._rest, self.session.endpoint, max(period, ROUND_SECONDS) + _VIEW_SECONDS)
        yielded_at = -math.inf
        async with aclosing(self._stream.messages(target)) as messages:
            async for message in messages:
                news = decode_json(message, model)
                if news.pods and self._pod_updates:
                    update = news.pods.following(self._pods)
                    self._pods = msgspec.structs.replace(update, statements={})
                    self._pod_updates.put_nowait(update)
                tag, view = view.tag, news.view_after(view)
                if view.tag != tag or now() - yielded_at > ROUND_SECONDS / 2:
                    yielded_at = now()
                    yield view

    async def status(self) -> PoolStatus:
        return await self.call("GET", "/status", b"", PoolStatus)

    async def report(self, report: MemberReport) -> None:
        """Sends the report, or only a beat if it is the same as the last that was sent during the present stream.

        A leader's report, which the whole pool acts on, is always sent.
        """
        stream, (last, sent_at), asked_at = self._stream, self._reported or (None, 0.0), now()
        is_same = report == last and not report.lease and asked_at < sent_at + _REPEAT_SECONDS
        if stream and stream.opened_at is not None:
            if is_same and stream.opened_at <= sent_at:
                stream.beat(SAME_REPORT)
                return
            stream.beat(BEAT)
        self._reported = None
        try:
            await self.call("PUT", "/member", report, dict[str, Any])
        except ApiError as error:
            if stream and error.code == 401:  # the certificate has expired since the stream began
                stream.reopen()
            raise
        self._reported = report, asked_at

    async def leave(self) -> None:
        self._reported = None
        await self.call("DELETE", "/member", b"", dict[str, Any])

    async def put_pod_report(self, statement: PodReport) -> None:
        """Publishes this node's pod report."""
        await self.call("PUT", "/pods", statement, dict[str, Any])

    async def pod_reports(self, after: str = "", wait: float = 0) -> PodReportUpdate:
        """Long-polls for the pod reports made since the update whose tag is `after`. With no tag, returns them all."""
        target = f"/pods?after={quote(after)}&wait={wait:.3f}s"
        return await self.call("GET", target, b"", PodReportUpdate, wait + _VIEW_SECONDS)

    async def pod_report_updates(self, *, streams: bool) -> AsyncGenerator[PodReportUpdate]:
        """Yields all pod reports, and then the new ones at least every `POLL_SECONDS`.

        `streams` is the view's. If it is true, the updates come only while `views` is being read.
        """
        news = NO_UPDATE
        while not streams:
            yield (news := (await self.pod_reports(news.brief_tag, POLL_SECONDS)).following(news))
            await asyncio.sleep(pause_between_updates(len(news.members)))
        self._pod_updates, self._pods = (updates := asyncio.Queue[PodReportUpdate]()), NO_UPDATE
        if self._stream:
            self._stream.reopen()
        try:
            while True:
                yield await updates.get()
        finally:
            self._pod_updates = None

    async def acquire(self, campaign: LeaseRequest) -> Fence:
        return await self.call("POST", "/lease", campaign, Fence)

    async def renew(self, fence: Fence) -> None:
        await self.call("PUT", "/lease", fence, dict[str, Any])

    async def release(self, fence: Fence) -> None:
        await self.call("DELETE", "/lease", fence, dict[str, Any])

    async def hold_lifeline(self, fence: Fence) -> None:
        """Holds a lifeline until the coordinator ends it. To cancel this, and open no other, ends the term."""
        request = Request("POST", f"{protocol.PREFIX}/streams/lifeline", _VERSIONS, msgspec.json.encode(fence))
        with await self._lifelines.open(_with_time(request)) as reply:
            await reply.read()

    async def read_leases(self, store: str, after: int, wait: float) -> LeaseUpdate:
        """Long-polls for the changes to the site's Leases since that version of that store."""
        target = f"{protocol.PREFIX}{site_leases.ROUTE}?store={quote(store)}&after={after}&wait={wait:.3f}s"
        most = 8 * site_leases.MOST_LEASES * site_leases.LEASE_BYTES
        return await self._rest.call_as(LeaseUpdate, "GET", target, seconds=wait + _CALL_SECONDS, limit=most)

    async def write_lease(self, write: LeaseWrite) -> LeaseWritten:
        return await self.call("PUT", site_leases.ROUTE, write, LeaseWritten)

    async def append(self, write: WriteHeader, records: Iterable[bytes]) -> ResourceHead:
        body = b"".join(_frames(write, records))
        return await self.call("POST", f"/resources/{write.shape.type.resource}", body, ResourceHead)

    async def replace(self, write: WriteHeader, records: Iterable[bytes]) -> ResourceHead:
        async def body() -> AsyncIterator[bytes]:
            for each in _frames(write, records):
                yield each

        return await self.call("PUT", f"/resources/{write.shape.type.resource}", body(), ResourceHead, _REPLACE_SECONDS)

    async def read(
        self, target: str, accept: str, epoch: str, fingerprint: bytes = b"", narrowing: str = ""
    ) -> Response:
        """Sends a list or watch. It carries nothing of the hub's own callers: the pool certificate stands for them."""
        headers = make_headers({"accept": accept, protocol.EPOCH_HEADER: epoch})
        headers += make_headers({protocol.FINGERPRINT_HEADER: fingerprint.hex()} if fingerprint else {})
        headers += make_headers({protocol.NARROWING_HEADER: narrowing} if narrowing else {})
        return await self.session.open(Request("GET", target, [*headers, *_VERSIONS]))

    async def call(self, method: str, route: str, body: object, model: type[T], seconds: float = _CALL_SECONDS) -> T:
        return await self._rest.call_as(model, method, protocol.PREFIX + route, body, seconds=seconds)

    async def _send(self, request: Request) -> Response:
        return await self.session.send(_with_time(request))


def _with_time(request: Request) -> Request:
    return request.with_headers(make_headers({protocol.TIME_HEADER: f"{CLOCK.reached:.0f}"}))


def _frames(write: WriteHeader, records: Iterable[bytes]) -> Iterable[bytes]:
    yield frame(msgspec.json.encode(write))
    yield from map(frame, records)
    yield frame(b"")
