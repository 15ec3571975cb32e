"""Serves the pull half of the OCI distribution API to this node's containerd.

containerd tries its next host after any failure, and answers a 401 with the pod's credential. It resumes a body that
is closed early, with the next host if this one then refuses. A body that is reset fails the pull, and kubelet tries
again later. So the mirror closes when it cannot help, and resets when only the link or its own restart is to blame.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from kubewire.errors import PEER_ERRORS, describe
from kubewire.runtime.tasks import Signal, TaskOwner, now
from kubewire.server import web
from yurthub.images.access import Access
from yurthub.images.choice import Stage
from yurthub.images.downloads import Download, Downloads
from yurthub.images.files import OpenFile
from yurthub.images.names import MANIFESTS, Credential, OciError, Pull, cannot_serve, parse_pull, parse_range
from yurthub.images.neighbours import Neighbours
from yurthub.images.pass_through import PassThrough
from yurthub.images.registry import Registries
from yurthub.upstream.link import Link

MOST_REQUESTS = 128
STALL_SECONDS = 60.0
"""How long a client waits with no progress. kubelet pulls one image at a time, so the others wait too."""
_SIGN_SECONDS = 5.0
_RETRY_SECONDS = 1.0
_COMMON = {"Docker-Distribution-API-Version": "registry/2.0"}


class _Body:
    """The reply for a blob. It begins at once, but holds the content back until all of it has been checked.

    containerd gives up on a pull that receives nothing. So while the download advances, it gets one byte every few
    seconds. Those are compared with the checked blob before it gets the rest.
    """

    def __init__(self, request: web.BaseRequest, digest: str, size: int) -> None:
        part = parse_range(request.headers.get("Range", ""), size) if request.method == "GET" else None
        self._request, self.wanted = request, part or range(size)
        headers = _COMMON | {"Docker-Content-Digest": digest, "Accept-Ranges": "bytes"}
        headers |= {"Content-Range": f"bytes {part.start}-{part.stop - 1}/{size}"} if part else {}
        self.reply = web.StreamResponse(status=206 if part else 200, headers=headers)
        self.reply.content_type, self.reply.content_length = "application/octet-stream", len(self.wanted)
        self._unchecked, self._signed_at = b"", now()

    async def begin(self) -> None:
        if not self.reply.prepared:
            self._reset_on_close(True)  # also if the hub is killed
            await self.reply.prepare(self._request)

    def next_sign(self, progress_at: float) -> int | None:
        """Returns the offset of the byte to send now as a sign of progress, if one is due. It is never the last."""
        is_due = progress_at > self._signed_at and now() - self._signed_at >= _SIGN_SECONDS
        has_spare = len(self._unchecked) < len(self.wanted) - 1
        return self.wanted.start + len(self._unchecked) if is_due and has_spare else None

    async def sign(self, byte: bytes) -> None:
        self._unchecked, self._signed_at = self._unchecked + byte, now()
        await self.reply.write(byte)

    async def send(self, checked: AsyncIterator[bytes]) -> None:
        async for piece in checked:
            sent, self._unchecked = self._unchecked[: len(piece)], self._unchecked[len(piece) :]
            if not piece.startswith(sent):
                raise ConnectionAbortedError("a byte that was sent ahead was wrong")
            await self.reply.write(piece[len(sent) :])
        self._reset_on_close(False)

    def close_early(self) -> None:
        self._reset_on_close(False)
        self.reply.force_close()
        if self._request.transport:
            self._request.transport.close()

    def _reset_on_close(self, resets: bool) -> None:
        if (transport := self._request.transport) and not transport.is_closing():
            linger = struct.pack("ii", resets, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


async def _read(file: OpenFile, wanted: range) -> AsyncIterator[bytes]:
    at = wanted.start
    while at < wanted.stop:
        if not (piece := await file.read(at, wanted.stop - at)):
            raise OSError("the layer's file has become shorter")
        at += len(piece)
        yield piece


def _failure(error: OciError, credential: Credential | None, *, may_challenge: bool) -> web.Response:
    status, code, headers = error.status, error.code, dict(_COMMON)
    if may_challenge and not credential and status == 403:
        status, code = 401, "UNAUTHORIZED"
        headers["WWW-Authenticate"] = 'Basic realm="yurthub"'
    body = msgspec.json.encode({"errors": [{"code": code, "message": str(error)}]})
    return web.Response(status=status, body=body, content_type="application/json", headers=headers)


class MirrorApi:
    """Handles the mirror's port. With `Cache-Control: only-if-cached`, it answers as it would without the registry."""

    def __init__(
        self,
        registries: Registries,
        access: Access,
        downloads: Downloads,
        neighbours: Neighbours,
        link: Link,
        joined: Callable[[], Awaitable[None]],
    ) -> None:
        """`joined` waits a moment for a hub that has just started to learn of its neighbours."""
        self._registries, self._access, self._downloads = registries, access, downloads
        self._neighbours, self._link, self._joined = neighbours, link, joined
        self._open: dict[object, web.BaseRequest] = {}
        self.bytes_saved = 0
        """The bytes of blobs that containerd has had, and that this hub did not fetch for it."""

    def end_all(self) -> None:
        for request in self._open.values():
            if request.transport:
                request.transport.abort()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        credential, pull = Credential.parse(request.headers.get("Authorization", "")), None
        self._open[key := object()] = request
        try:
            if request.method not in ("GET", "HEAD"):
                raise OciError(405, "UNSUPPORTED", "this mirror serves only pulls")
            if request.path in ("/v2", "/v2/"):
                return web.Response(body=b"{}", content_type="application/json", headers=_COMMON)
            pull = parse_pull(request.path, self._registry_of(request), credential)
            if len(self._open) > MOST_REQUESTS:
                raise OciError(503, "TOOMANYREQUESTS", f"the mirror has {MOST_REQUESTS} requests open")
            await self._joined()
            offline = "only-if-cached" in request.headers.get("Cache-Control", "")
            return await (self._manifest if pull.kind == MANIFESTS else self._blob)(request, pull, offline)
        except OciError as error:
            return _failure(error, credential, may_challenge=bool(pull))
        finally:
            del self._open[key]

    def _registry_of(self, request: web.BaseRequest) -> str:
        listed = self._registries.listed
        name = request.query.get("ns", next(iter(listed)) if len(listed) == 1 else "").lower()
        if name not in listed:
            raise OciError(
                404, "NAME_UNKNOWN", f"the registry {name[:100]!r} is not among those whose images are shared"
            )
        return name

    async def _manifest(self, request: web.BaseRequest, pull: Pull, offline: bool) -> web.Response:
        if not (answer := await self._access.look_up(pull, offline=offline)):
            raise cannot_serve(f"{pull.registry} cannot be reached, and the site has not pulled {pull.reference}")
        content = await self._access.manifest(pull, answer, offline=offline)
        headers = _COMMON | {"Docker-Content-Digest": answer.digest, "Content-Type": answer.media_type}
        return web.Response(body=content, headers=headers)

    async def _blob(self, request: web.BaseRequest, pull: Pull, offline: bool) -> web.StreamResponse:
        digest, answer = pull.reference, await self._access.look_up(pull, offline=offline)
        size = answer.size if answer else self._access.size_in_manifest(pull)
        if size is None or (not answer and (offline or request.method == "HEAD")):
            raise cannot_serve(f"{pull.registry} cannot be reached, and the site has not pulled {digest}")
        if offline:
            offers = [await self._downloads.offer(digest), *(await self._neighbours.offers(digest)).values()]
            if not any((each.stage, each.size) == (Stage.WHOLE, size) for each in offers):
                raise cannot_serve(f"the site does not hold the layer {digest}")
        body = _Body(request, digest, size)
        if request.method == "HEAD":
            return body.reply
        self._downloads.check_not_given_up(digest)
        try:
            if not answer:
                await self._wait_for_registry(body, pull, size)
            await self._send(body, pull, size)
        except ConnectionError:
            raise
        except (OciError, OSError, *PEER_ERRORS) as error:
            self._downloads.give_up(digest, describe(error))
            if not body.reply.prepared:
                raise cannot_serve(describe(error)) from None
            body.close_early()
        return body.reply

    async def _wait_for_registry(self, body: _Body, pull: Pull, size: int) -> None:
        """Holds a client whose link fell after the manifest. Refused, it would fetch the layer for itself."""
        await body.begin()
        began = now()
        while not (answer := await self._access.look_up(pull)):
            self._check_patience(began)
            await asyncio.sleep(_RETRY_SECONDS)
        if answer.size != size:
            raise cannot_serve("the manifest gives that blob a wrong size")

    def _check_patience(self, progress_at: float) -> None:
        if now() - progress_at > STALL_SECONDS:
            if self._link.healthy and not self._link.relayed and self._link.failed_at < progress_at:
                raise cannot_serve(f"nothing has arrived for {STALL_SECONDS:g}s, although the link is up")
            raise ConnectionAbortedError("the link is down")

    async def _send(self, body: _Body, pull: Pull, size: int) -> None:
        if not (download := await self._downloads.join(pull, size, at_any_cost=False)):
            if await (passing := PassThrough(self._neighbours, pull.reference, size)).find_source():
                return await self._pass_through(body, passing)
            if not (download := await self._downloads.join(pull, size, at_any_cost=True)):
                raise cannot_serve(f"the store has no room for {size} bytes")
        with download.client():
            await body.begin()
            await body.send(_read(await self._checked(body, download), body.wanted))
            charged = min(download.fetched, len(body.wanted))
            download.fetched -= charged
            self.bytes_saved += len(body.wanted) - charged
        return None

    async def _checked(self, body: _Body, download: Download) -> OpenFile:
        began = now()
        while not (download.stage is Stage.WHOLE and download.partial):
            if download.failure:
                raise cannot_serve(download.failure)
            self._check_patience(max(download.progress_at, began))
            if download.partial and (offset := body.next_sign(download.progress_at)) is not None:
                with contextlib.suppress(OSError):  # the file has just been discarded
                    await body.sign(await download.partial.file.read(offset, 1))
            await download.changed.until(lambda: download.stage is Stage.WHOLE or download.failure, _RETRY_SECONDS)
        return download.partial.file

    async def _pass_through(self, body: _Body, passing: PassThrough) -> None:
        await body.begin()
        tasks, ended, progress_at = TaskOwner(), Signal(), now()

        def note_progress() -> None:
            nonlocal progress_at
            progress_at = now()

        checking = tasks.spawn(passing.check(note_progress))
        checking.add_done_callback(lambda _: ended.notify())
        try:
            while not await ended.until(checking.done, _RETRY_SECONDS):
                self._check_patience(progress_at)
                if (offset := body.next_sign(progress_at)) is not None:
                    await body.sign(passing.first_piece[offset : offset + 1])
        finally:
            await tasks.close()
        if not checking.result():
            raise cannot_serve("the store has no room, and no neighbour has a sound copy")
        await body.send(passing.checked(body.wanted))
        self.bytes_saved += len(body.wanted)
