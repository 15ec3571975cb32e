"""The route by which hubs read and write the site's Leases."""

from __future__ import annotations

from coordinator.server.leases.table import LeaseTable
from coordinator.server.store import StoreError
from kubewire.api.durations import parse_duration
from kubewire.api.request_info import RequestInfo
from kubewire.codec.objects import decode_json, parse_version
from kubewire.errors import WireError, bad_request, forbidden, no_such_path, unavailable
from kubewire.server import web
from kubewire.server.listener import Body, json_reply
from poolapi.identity import NODE, PoolIdentity
from poolapi.site_leases import LEASE_BYTES, LeaseWrite

_WRITE_BYTES = 8 * LEASE_BYTES  # the Lease is escaped as a JSON string


async def serve_leases(
    table: LeaseTable, request: web.BaseRequest, info: RequestInfo, caller: PoolIdentity
) -> web.StreamResponse:
    if caller.role != NODE:
        raise forbidden("only a node's certificate may use the site's Leases")
    try:
        if info.method == "GET":
            after, wait = parse_version(info.query.get("after", "0")), parse_duration(info.query.get("wait", "0"))
            return json_reply(await table.read(info.query.get("store", ""), after, wait))
        if info.method == "PUT":
            return json_reply(await table.write(decode_json(await Body(request, _WRITE_BYTES).whole(), LeaseWrite)))
    except (WireError, ValueError) as error:
        raise bad_request(str(error)) from None
    except StoreError as error:
        raise unavailable(f"the store of the site's Leases has no quorum, or has failed: {error}") from None
    raise no_such_path()
