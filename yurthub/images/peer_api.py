"""Serves blobs and records to the pool's other hubs, with mutual TLS. It never fetches anything for them."""

from __future__ import annotations

import contextlib
import re
import ssl
from typing import TypeVar

import msgspec

from kubewire.errors import ApiError, bad_request, forbidden, no_such_path
from kubewire.pki.tls import check_expiry, peer_expiry
from kubewire.runtime.clock import CLOCK
from kubewire.server import web
from kubewire.server.listener import Body, json_reply
from poolapi.identity import NODE, PoolIdentity
from yurthub.images import records
from yurthub.images.catalog import Catalog
from yurthub.images.choice import Offer, Stage
from yurthub.images.downloads import Downloads
from yurthub.images.files import OpenFile
from yurthub.images.in_use import PodImages
from yurthub.images.names import DIGEST
from yurthub.images.neighbours import LARGEST_MESSAGE, PREFIX, Neighbours, Question
from yurthub.images.records import Repository
from yurthub.images.store import BlobStore

T = TypeVar("T")


async def _message(request: web.BaseRequest, model: type[T]) -> T:
    try:
        return msgspec.json.decode(await Body(request, LARGEST_MESSAGE).whole(), type=model)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise bad_request(str(error)) from None


class PeerApi:
    """Handles the port for neighbours. Each of them checks its own callers, since a pool is one trust domain."""

    def __init__(
        self,
        pool: str,
        neighbours: Neighbours,
        downloads: Downloads,
        store: BlobStore,
        catalog: Catalog,
        pods: PodImages,
    ) -> None:
        self._pool, self._neighbours, self._downloads = pool, neighbours, downloads
        self._store, self._catalog, self._pods = store, catalog, pods

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        node = self._admit(request)
        self._neighbours.heard(node)
        if request.method == "GET" and (found := re.fullmatch(rf"{PREFIX}/blobs/({DIGEST})", request.path)):
            if not re.fullmatch(r"[0-9]{1,18}", offset := request.query.get("offset", "0")):
                raise bad_request("offset must be a number of bytes")
            return await self._blob(request, found[1], int(offset))
        match request.method, request.path.removeprefix(PREFIX):
            case "POST", "/offer":
                question = await _message(request, Question)
                return json_reply(await self._offer(question, node))
            case "POST", "/check":
                await self._downloads.check((await _message(request, Question)).digest)
                return json_reply(Offer())
            case "POST", "/repository":
                return json_reply(await self._exchange(await _message(request, Repository)))
            case "POST", "/use":
                return json_reply(await self._pods.own())
        raise no_such_path()

    def _admit(self, request: web.BaseRequest) -> str:
        tls = request.get_extra_info("ssl_object")
        caller = PoolIdentity.of_peer(tls and tls.getpeercert())
        if not caller or (caller.pool, caller.role) != (self._pool, NODE):
            raise forbidden("the certificate is not for a node of this pool")
        try:
            check_expiry(peer_expiry(tls), CLOCK.now())
        except ssl.SSLCertVerificationError:
            raise forbidden("the pool certificate has expired") from None
        if caller.node not in self._neighbours.members:
            raise forbidden("the coordinator does not list this node as sharing images")
        return caller.node

    async def _offer(self, question: Question, node: str) -> Offer:
        if not question.claim and (manifest := await self._catalog.manifest(question.digest)):
            return Offer(Stage.WHOLE, len(manifest))
        return await self._downloads.offer(question.digest, node, question.claim)

    async def _exchange(self, theirs: Repository) -> Repository:
        def merged(own: Repository) -> Repository:
            return records.merged(own, theirs) if own.callers and theirs.format == own.format else own

        return await self._catalog.update(theirs.name, merged)

    async def _open(self, digest: str) -> OpenFile:
        if file := await self._store.open_whole(digest):
            return file
        with contextlib.suppress(OSError):
            return await self._store.open_partial(digest)
        if file := await self._store.open_whole(digest):  # it has just been completed
            return file
        raise ApiError(404, "NotFound", "this hub does not have that blob")

    async def _blob(self, request: web.BaseRequest, digest: str, offset: int) -> web.StreamResponse:
        """Sends what the file has, and what is added to it for as long as this hub fetches."""
        if manifest := await self._catalog.manifest(digest):
            return web.Response(body=manifest[offset:])
        download = self._downloads.running.get(digest)
        partial = download and download.partial

        def grows() -> bool:
            return bool(download and download.partial is partial and download.stage in (Stage.CLAIMING, Stage.FETCHING))

        with await self._open(digest) as file:
            await self._store.touch(file)
            await (reply := web.StreamResponse()).prepare(request)
            while True:
                was_growing = grows()
                try:
                    piece = await file.read(offset)
                except OSError:
                    return reply
                if piece:
                    offset += len(piece)
                    await reply.write(piece)
                elif download and was_growing:
                    await download.changed.until(lambda: download.held > offset or not grows())  # noqa: B023
                    if download.held > offset and not await file.read(offset, 1):
                        return reply  # the file that was opened is not the one that grows
                else:
                    return reply
