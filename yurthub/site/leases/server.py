"""Answers one request for a Lease of the site, from its caller's rights to its reply."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

from multidict import CIMultiDict

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import RequestInfo
from kubewire.errors import ApiError, bad_request, forbidden, no_such_path, suppress_codes
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.tasks import now
from kubewire.server import web
from kubewire.server.listener import Body, abort
from kubewire.watchcache.cache_watcher import CacheWatcher
from kubewire.watchcache.query import Query
from yurthub.authz.authorizer import attributes_of
from yurthub.request import replies
from yurthub.request.context import RequestContext
from yurthub.site.leases import writes
from yurthub.site.leases.documents import parse_yaml, quoted
from yurthub.site.leases.expiry import expire_watch
from yurthub.site.leases.lease import BODY_BYTES, Lease, holder, parse_body, typed
from yurthub.site.leases.presentation import Presenter
from yurthub.site.leases.replica import SHAPE, LeaseReplica, lease_in
from yurthub.site.leases.rights import LeaseRights, Question
from yurthub.site.leases.routing import LEASES, Target
from yurthub.site.leases.writes import Fresh, Outcome, Write

_UNREAD_GRACE = 10.0
_NO_CACHE = {"Cache-Control": "no-cache, private"}

Guard = Callable[[Target, float], None]
"""Raises a 503 unless a Lease may be written to the site now. It is given the duration of its holder, or 0."""


class _MayCreateError(Exception):
    """An update or an apply is about to create the Lease, for which its caller needs one more right."""


class LeaseServer:
    """Serves the site's Leases as the apiserver serves the cloud's. Each answer follows a confirmed read."""

    def __init__(self, replica: LeaseReplica, rights: LeaseRights, guard: Guard, clock: Callable[[], float]) -> None:
        """`clock` gives the cloud's time, which is only ever shown."""
        self.replica, self.rights, self._guard, self._clock = replica, rights, guard, clock

    async def close(self) -> None:
        await self.rights.close()
        await self.replica.close()

    async def name_in_body(self, context: RequestContext) -> str | None:
        """Returns the name that a create gives its Lease. Returns None if the body cannot be read as one."""
        await _body(context)
        with contextlib.suppress(ValueError, ApiError):
            return str((await _lease_in_body(context))["metadata"].get("name", ""))
        return None

    async def holders_seconds(self, context: RequestContext, target: Target) -> float:
        """Returns how long a write to the cloud could make somebody hold the Lease, or 0 if it names no holder."""
        await _body(context)
        last = self.replica.get("/".join(target))
        seconds = writes.duration(last) if last else 0
        with contextlib.suppress(ValueError, ApiError):
            if context.info.verb != "patch":
                lease = await _lease_in_body(context)
                return max(seconds, writes.duration(lease)) if holder(lease) else 0
            return max(seconds, writes.duration(typed(parse_yaml(await _body(context)).value, [])))
        return max(seconds, writes.DEFAULT_SECONDS)

    async def answer(self, context: RequestContext, target: Target, *, whole_namespace: bool) -> web.StreamResponse:
        """Raises ApiError only if the client accepts no form of reply, or the URL is not one of the API."""
        info = context.info
        _check_route(info)
        presenter = Presenter(info, context.accept)
        try:
            if context.caller.impersonation:
                raise forbidden("a Lease that lives in the site cannot be used with impersonation")
            query = _query(info) if info.reads or info.verb == "deletecollection" else None
            name = attributes_of(query)["name"] if query else info.name
            await self.rights.require(context.caller, Question(info.verb, info.namespace, name))
            self.rights.learn(context.caller, *target, whole_namespace=whole_namespace)
            if not query:
                outcome = await self._write(context, await self._parsed(context))
                return await _send(
                    context, presenter, outcome.code, presenter.one(outcome.reply, self._clock()), outcome
                )
            if info.verb == "watch":
                return await self._watch(context, presenter, query)
            body = await (self._read(presenter, query) if info.reads else self._delete_all(context, presenter, query))
            return await _send(context, presenter, 200, body)
        except ApiError as error:
            return await _send(context, presenter, error.code, presenter.one(_status(error), 0), error)

    async def _read(self, presenter: Presenter, query: Query) -> bytes:
        if query.request.verb == "get":
            await self._confirm(query)
            return presenter.one(lease_in(query.get(self.replica.mirror)), self._clock())
        return presenter.many(*await self._list(query), self._clock())

    async def _confirm(self, query: Query) -> None:
        await self.replica.confirm()
        if error := query.out_of_reach(self.replica.mirror):
            raise error

    async def _list(self, query: Query) -> tuple[list[Lease], dict[str, Any]]:
        await self._confirm(query)
        page = query.page(self.replica.mirror)
        return [lease_in(each) for each in page.entries], page.metadata

    async def _watch(self, context: RequestContext, presenter: Presenter, query: Query) -> web.StreamResponse:
        await self._confirm(query)
        cacher, request, stopper, encoding = self.replica.cacher, context.request, context.stopper, presenter.encoding
        assert stopper
        headers = CIMultiDict({"Content-Type": encoding.watch_content_type} | _NO_CACHE)
        if (query.options.version or 0) > cacher.mirror.version:  # the read was confirmed, so it will never come
            return await expire_watch(context, "that resourceVersion is not from this store of the site's Leases")
        watch = CacheWatcher(cacher, SHAPE, query, Encoding.JSON, lambda: cacher.view)
        reply = replies.PendingReply(200, headers, presenter.events(watch.batches(), self._clock))
        try:
            async with self.replica.following(stopper.ask), asyncio.timeout(watch.deadline - now() + _UNREAD_GRACE):
                return await replies.deliver(request, reply, stopper, None)
        except TimeoutError:
            abort(request)  # the client has stopped reading
            raise ConnectionResetError from None

    def _fresh(self) -> Fresh:
        return Fresh(rfc3339(self._clock()), str(uuid.uuid4()))

    async def _parsed(self, context: RequestContext) -> Write:
        content_type, agent = (context.request.headers.get(each, "") for each in ("Content-Type", "User-Agent"))
        return writes.parse_write(context.info, content_type, await _body(context), agent, self._fresh())

    async def _write(self, context: RequestContext, write: Write) -> Outcome:
        may_create = write.verb == "create"

        def decide(old: Lease | None) -> Outcome:
            outcome = writes.decide(write, old, self._fresh())
            if outcome.code == 201 and not may_create:
                raise _MayCreateError
            if not write.options.dry_run:
                holds = outcome.body != "" and write.verb != "delete" and holder(outcome.reply)
                self._guard(Target(write.namespace, write.name), writes.duration(outcome.reply) if holds else 0)
            return outcome

        with contextlib.suppress(_MayCreateError):
            return await self.replica.swap(write.key, decide)
        await self.rights.require(context.caller, Question("create", write.namespace, write.name))
        may_create = True
        return await self.replica.swap(write.key, decide)

    async def _delete_all(self, context: RequestContext, presenter: Presenter, query: Query) -> bytes:
        write = await self._parsed(context)
        leases, metadata = await self._list(query)
        for lease in leases:
            with suppress_codes(ApiError, 404):
                await self._write(context, dataclasses.replace(write, name=lease["metadata"]["name"]))
        return presenter.many(leases, metadata, self._clock())


def _check_route(info: RequestInfo) -> None:
    """Raises what the apiserver answers to a path or a method that it does not have for Leases."""
    if not info.plain:
        raise bad_request("the URL of a Lease that lives in the site has an empty segment, a dot or an odd character")
    if info.resource != LEASES or info.subresource or (info.name and not info.namespace):
        raise no_such_path()
    methods = ("GET", "PUT", "PATCH", "DELETE") if info.name else ("GET", "POST", "DELETE")
    if info.method not in (methods if info.namespace and not info.legacy_watch else ("GET",)):
        raise ApiError(405, "MethodNotAllowed", "the server does not allow this method on the requested resource", {})


def _query(info: RequestInfo) -> Query:
    if info.verb == "deletecollection":
        info = dataclasses.replace(info, verb="list")
    query = Query(info, parse_options(info), "")
    if error := query.unsupported(SHAPE.type):
        raise error
    if unknown := query.options.ignoring_unknown().unknown:
        raise bad_request(f"a Lease that lives in the site cannot be selected by {quoted(unknown[0][0][:80])}")
    if query.options.timeout < 0:
        raise bad_request("timeoutSeconds must not be negative")
    return query


async def _body(context: RequestContext) -> bytes:
    """Reads the body once, and leaves it for the cloud's back end."""
    if context.body is None:
        context.body = await Body(context.request, BODY_BYTES).whole()
    return context.body


async def _lease_in_body(context: RequestContext) -> Lease:
    return typed(parse_body(context.request.headers.get("Content-Type", ""), await _body(context)).value, [])


def _status(error: ApiError) -> dict[str, Any]:
    return {"kind": "Status"} | error.status()


async def _send(
    context: RequestContext, presenter: Presenter, code: int, body: bytes, cause: Outcome | ApiError | None = None
) -> web.StreamResponse:
    if presenter.encoding is Encoding.JSON and not body.endswith(b"\n"):
        body += b"\n"
    headers = CIMultiDict({"Content-Type": presenter.encoding.value, "Content-Length": str(len(body))} | _NO_CACHE)
    if isinstance(cause, Outcome):
        headers.extend(("Warning", f"299 - {quoted(each)}") for each in cause.warnings)
    elif cause and cause.retry_after:
        headers["Retry-After"] = str(cause.retry_after)
    return await replies.deliver(
        context.request, replies.PendingReply(code, headers, replies.one_chunk(body)), None, None
    )
