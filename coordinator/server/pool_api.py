"""The routes under /pool/v1, by which hubs join, elect a leader, publish resources and report their pods."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from coordinator.server.broadcast import Broadcast
from coordinator.server.lifeline import Lifelines
from coordinator.server.pod_reports import PodReportTable
from coordinator.server.replica import Replica
from coordinator.server.writer import FencedWriter
from kubewire import limits
from kubewire.api.durations import parse_duration
from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo
from kubewire.api.resources import Resource
from kubewire.codec.framing import Framer
from kubewire.codec.objects import decode_json
from kubewire.errors import ApiError, UnknownFieldError, WireError, bad_request, forbidden, no_such_path
from kubewire.runtime.tasks import TaskOwner, now
from kubewire.server import web
from kubewire.server.listener import TLS_PIECE, Body, json_reply, write_in_pieces
from poolapi import protocol
from poolapi.identity import NODE, PoolIdentity
from poolapi.pod_reports import POD_REPORT_BYTES, PodReport
from poolapi.protocol import Fence, LeaseRequest, MemberReport, MemberStatus, PoolStatus, ResourceStatus, WriteHeader

T = TypeVar("T")
_MESSAGE_BYTES = 256 * limits.KIB
_NARROWING_ID = re.compile("[0-9a-f]{0,64}")


class PoolApi:
    """Handles the routes under /pool/v1. Any pool certificate may read, but only a node's may write."""

    def __init__(
        self, pool: str, replica: Replica, writer: FencedWriter, tasks: TaskOwner, is_serving: Callable[[], bool]
    ) -> None:
        self._pool, self._replica, self._writer = pool, replica, writer
        self._pod_reports = PodReportTable(replica)
        self._closed = False
        self._lifelines = Lifelines(replica, writer, tasks)
        self._broadcast = Broadcast(replica, self._pod_reports, writer, lambda: is_serving() and not self._closed)
        tasks.spawn(self._broadcast.run())

    def close(self) -> None:
        self._closed = True
        self._pod_reports.close()
        self._lifelines.close()
        self._replica.view_changed.notify()
        self._broadcast.begin_round()

    async def handle(self, request: web.BaseRequest, info: RequestInfo, caller: PoolIdentity) -> web.StreamResponse:
        route = info.path.removeprefix(protocol.PREFIX)
        try:
            if info.method == "GET":
                return await _in_pieces(request, json_reply(await self._read(route, info.query, caller.node)))
            if caller.role != NODE:
                raise forbidden("only a node's certificate may write")
            if (info.method, route) == ("POST", "/streams/news"):
                return await self._broadcast.serve(request, caller.node, info.query.get("pods"))
            if (info.method, route) == ("POST", "/streams/lifeline"):
                return await self._lifelines.hold(request, caller.node, await _message(request, Fence))
            return json_reply(await self._write(request, route, caller.node))
        except UnknownFieldError as error:
            raise ApiError(415, "UnsupportedMediaType", str(error)) from None
        except WireError as error:
            raise bad_request(str(error)) from None

    async def _read(self, route: str, query: dict[str, str], node: str) -> object:
        replica = self._replica
        if route == "/status":
            return self.status()
        if route not in ("/view", "/pods"):
            raise no_such_path()
        try:
            wait = min(parse_duration(query.get("wait", "0")), protocol.LONGEST_WAIT)
        except ValueError as error:
            raise bad_request(f"wait: {error}") from None
        if route == "/pods":
            return await self._pod_reports.news(node, query.get("after", ""), wait)
        await replica.view_changed.until(lambda: self._closed or replica.tag != query.get("after"), wait)
        brief = "brief" in query and replica.tag == query.get("after")
        return replica.view().brief() if brief else replica.view()

    async def _write(self, request: web.BaseRequest, route: str, node: str) -> object:
        writer = self._writer
        match request.method, route:
            case "PUT", "/member":
                await writer.report(node, await _message(request, MemberReport))
            case "DELETE", "/member":
                await writer.leave(node)
            case "PUT", "/pods":
                self._pod_reports.post(node, await _message(request, PodReport, POD_REPORT_BYTES))
            case "POST", "/lease":
                return await writer.acquire(node, await _message(request, LeaseRequest))
            case "PUT", "/lease":
                await writer.renew(node, await _message(request, Fence))
            case "DELETE", "/lease":
                await writer.release(node, await _message(request, Fence))
            case "POST" | "PUT", _ if route.startswith("/resources/"):
                try:
                    resource = Resource.parse(route.removeprefix("/resources/"))
                except ValueError as error:
                    raise bad_request(str(error)) from None
                frames = _frames(request)
                write = decode_json(await anext(frames, b""), WriteHeader)
                if not _NARROWING_ID.fullmatch(narrowing := write.shape.type.narrowing):
                    raise bad_request("a narrowing's id is at most 64 hex digits")
                apply = writer.append if request.method == "POST" else writer.replace
                return await apply(node, protocol.copy_name(resource, narrowing), write, frames)
            case _:
                raise no_such_path()
        return {}

    def status(self) -> PoolStatus:
        replica, view = self._replica, self._replica.view()
        leader = view.leader.node if view.leader else None
        members = [
            MemberStatus(
                node, "leader" if node == leader else "follower", report.cloud_healthy, report.wants, report.release
            )
            for node, report in sorted(replica.members.items())
        ]
        resources = {
            name: ResourceStatus(
                view.feed(name),
                len(copy.cacher.mirror),
                str(copy.head.version),
                round(now() - copy.changed_at, 1),
                copy.cacher.watchers,
            )
            for name, copy in sorted(replica.copies.items())
        }
        return PoolStatus(self._pool, view.store, leader, members, resources, view.protocol)


async def _in_pieces(request: web.BaseRequest, whole: web.Response) -> web.StreamResponse:
    """Sends a large reply, such as all pod reports, in small writes."""
    if not isinstance(whole.body, bytes) or len(whole.body) <= TLS_PIECE:
        return whole
    reply = web.StreamResponse(headers=whole.headers)
    reply.content_length = len(whole.body)
    await reply.prepare(request)
    await write_in_pieces(request, reply, whole.body)
    return reply


async def _message(request: web.BaseRequest, model: type[T], limit: int = _MESSAGE_BYTES) -> T:
    message: T = decode_json(await Body(request, limit).whole(), model)
    return message


async def _frames(request: web.BaseRequest) -> AsyncIterator[bytes]:
    """Yields a write's frames, up to the empty one that ends it.

    Raises WireError if that one is missing, since the write may have been cut short.
    """
    framer, ended = Framer(Encoding.PROTOBUF), False
    async for chunk in Body(request, None):
        for frame in framer.feed(chunk):
            if ended:
                raise WireError("a write goes on after its end")
            ended = not frame
            if frame:
                yield frame
    if not ended or framer.mid_frame:
        raise WireError("a write ends early")
