"""A hub's end of the pool protocol. Calls raise LinkError, WireError or ApiError."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from kubewire.client.dial import Endpoint
from kubewire.client.messages import Request, Response, make_headers
from kubewire.client.rest import RestClient
from kubewire.client.session import Route, Session, Timeouts
from kubewire.pki.tls import client_context
from kubewire.runtime.clock import CLOCK
from poolapi import protocol, site_leases
from poolapi.identity import PoolCredential
from poolapi.pod_reports import PodReport, PodReportUpdate
from poolapi.protocol import Fence, LeaseRequest, MemberReport, PoolStatus, PoolView, ResourceHead, WriteHeader, frame
from poolapi.site_leases import LeaseUpdate, LeaseWrite, LeaseWritten

T = TypeVar("T")

_DIAL_SECONDS = 2.0
_VIEW_SECONDS = 3.0
_CALL_SECONDS = 5.0
_REPLACE_SECONDS = 300.0
_VERSIONS = make_headers({protocol.VERSIONS_HEADER: f"{protocol.OLDEST}-{protocol.NEWEST}"})


class PoolClient:
    """A client of one coordinator, which authenticates with a pool certificate."""

    def __init__(self, url: str, credential: PoolCredential) -> None:
        self.url, self._credential = url, credential
        self.session = Session(self._route(), Timeouts(dial=_DIAL_SECONDS))
        self._rest = RestClient(self._send, _VERSIONS, lambda: self.session.endpoint)

    def use(self, credential: PoolCredential) -> None:
        """Switches to another credential. Requests under way finish with the earlier one."""
        if credential != self._credential:
            self._credential = credential
            self.session.reroute(self._route())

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

    async def view(self, after: str = "", wait: float = 0) -> PoolView:
        """Long-polls the pool's view: returns it as soon as its tag is not `after`, or after `wait` seconds."""
        wait = min(wait, protocol.LONGEST_WAIT)
        return await self.call("GET", f"/view?after={after}&wait={wait:.3f}s", b"", PoolView, wait + _VIEW_SECONDS)

    async def view_after(self, earlier: PoolView, wait: float) -> PoolView:
        """As `view`, but while the tag is unchanged what it has for each member is copied from `earlier`."""
        wait = min(wait, protocol.LONGEST_WAIT)
        target = f"/view?after={earlier.tag}&wait={wait:.3f}s&brief=1"
        view = await self.call("GET", target, b"", PoolView, wait + _VIEW_SECONDS)
        if view.tag != earlier.tag:
            return view
        return msgspec.structs.replace(view, relays=earlier.relays, image_ports=earlier.image_ports)

    async def status(self) -> PoolStatus:
        return await self.call("GET", "/status", b"", PoolStatus)

    async def report(self, report: MemberReport) -> None:
        await self.call("PUT", "/member", report, dict[str, Any])

    async def leave(self) -> None:
        await self.call("DELETE", "/member", b"", dict[str, Any])

    async def put_pod_report(self, statement: PodReport) -> None:
        """Publishes this node's pod report."""
        await self.call("PUT", "/pods", statement, dict[str, Any])

    async def pod_reports(self, after: str = "", wait: float = 0) -> PodReportUpdate:
        """Long-polls for the pod reports made since the update whose tag is `after`. With no tag, returns them all."""
        target = f"/pods?after={quote(after)}&wait={wait:.3f}s"
        return await self.call("GET", target, b"", PodReportUpdate, wait + _VIEW_SECONDS)

    async def acquire(self, campaign: LeaseRequest) -> Fence:
        return await self.call("POST", "/lease", campaign, Fence)

    async def renew(self, fence: Fence) -> None:
        await self.call("PUT", "/lease", fence, dict[str, Any])

    async def release(self, fence: Fence) -> None:
        await self.call("DELETE", "/lease", fence, dict[str, Any])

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
        return await self.session.send(
            request.with_headers(make_headers({protocol.TIME_HEADER: f"{CLOCK.reached:.0f}"}))
        )


def _frames(write: WriteHeader, records: Iterable[bytes]) -> Iterable[bytes]:
    yield frame(msgspec.json.encode(write))
    yield from map(frame, records)
    yield frame(b"")
