"""Tries the limits on what a hub's sources can send it."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import time
from collections.abc import Iterable
from functools import partial

import aiohttp

from bench.limits.senders import PIECE, endless
from bench.limits.trial import HUB_CAP, Bystander, Case, Refusal, try_cases, under
from bench.report import Row
from kubewire.limits import MIB, WATCH_EVENT
from kubewire.server import web
from kubewire.server.listener import listen
from lab.api import JSON, Api
from lab.processes import eventually, free_port
from lab.rollout import SLICES_PATH, Rollout
from lab.site import Hub, Site
from lab.watchers import list_version

_PATH = "/api/v1/endpoints"
_EMPTY = b'{"kind":"EndpointsList","apiVersion":"v1","metadata":{"resourceVersion":"1"},"items":['


class _Source:
    """Stands in for the apiserver. It sends bad replies for Endpoints, and passes on all other requests."""

    def __init__(self, real: Api) -> None:
        self._real = real
        self.spoils = ""
        """The verb whose reply is `pieces`, which pass the hub's limit after `limit` bytes."""
        self.pieces: Iterable[bytes] = ()
        self.headers: dict[str, str] = {}
        self.limit, self.passed_at = 0, 0.0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path != _PATH:
            return await self._pass_on(request)
        if "fieldSelector" in request.query:  # a client's own request, and not the mirror's
            return web.Response(status=503)
        await eventually(lambda: self.spoils, "the next case", 600)
        if self.spoils == "watch" and "watch" not in request.query:
            return web.Response(body=_EMPTY + b"]}", content_type=JSON)
        self.spoils, sent = "", 0
        reply = web.StreamResponse(headers={"Content-Type": JSON} | self.headers)
        await reply.prepare(request)
        await asyncio.sleep(1)  # a quiet watch counts as live, and the hub then logs its next failure anew
        for piece in self.pieces:
            self.passed_at = time.monotonic() if sent <= self.limit else self.passed_at
            sent += len(piece)
            await reply.write(piece)
            await asyncio.sleep(0)
        return reply

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name: request.headers[name] for name in ("Accept", "Content-Type") if name in request.headers}
        async with await self._real.open(request.method, request.raw_path, await request.read(), headers) as real:
            reply = web.StreamResponse(status=real.status, headers={"Content-Type": real.headers["Content-Type"]})
            await reply.prepare(request)
            with contextlib.suppress(aiohttp.ClientError):
                async for chunk in real.content.iter_any():
                    await reply.write(chunk)
        return reply


async def _spoil(
    hub: Hub, source: _Source, verb: str, pieces: Iterable[bytes], headers: dict[str, str], limit: int
) -> Refusal:
    logged = len(hub.process.log())
    source.spoils, source.pieces, source.headers, source.limit = verb, pieces, headers, limit
    await hub.api.get(f"{_PATH}?resourceVersion=0&fieldSelector=metadata.name%3Da")  # it starts the mirror

    def complaint() -> str:
        return next((each for each in ("than the limit", "recursion") if each in hub.process.log()[logged:]), "")

    said = await eventually(complaint, "the hub to refuse", 40)
    return Refusal("too deep" if said == "recursion" else "too large", time.monotonic() - source.passed_at)


async def measure(site: Site, rollout: Rollout) -> list[Row]:
    cluster, port, rows = site.cluster, free_port(), []
    source, bomb, packed = _Source(cluster.admin), gzip.compress(b" " * (64 * MIB)), {"Content-Encoding": "gzip"}
    largest_list = HUB_CAP // 8
    replies: dict[str, tuple[str, str, Iterable[bytes], dict[str, str], int]] = {
        "A list that never ends": ("too large", "list", endless(_EMPTY, PIECE), {}, largest_list),
        "A gzipped list of 64 GiB": ("too large", "list", [bomb] * 1024, packed, 0),
        "A list a million deep": ("too deep", "list", [_EMPTY + b"[" * 1_000_000], {}, 0),
        "An event that never ends": ("too large", "watch", endless(b"{", PIECE), {}, WATCH_EVENT),
        "A gzipped event of 64 GiB": ("too large", "watch", [bomb] * 1024, packed, 0),
    }
    async with listen(source.handle, "127.0.0.1", port, flag="the source's port", tls=cluster.server_tls()):
        hub = await site.make_hub("capped", program=[*under(HUB_CAP), site.bin / "yurthub"])
        cluster.kubeconfig(hub.kubeconfig, f"https://127.0.0.1:{port}", hub.identity.embedded())
        await hub.start()
        await list_version(hub.api, SLICES_PATH)
        cases: dict[str, Case] = {
            name: (reply[0], partial(_spoil, hub, source, *reply[1:])) for name, reply in replies.items()
        }
        bystander = Bystander(hub.api, cluster.admin, rollout)
        rows = await try_cases("A hub with a bad source", hub.process, HUB_CAP, bystander, cases)
        await hub.process.stop()
    return rows
