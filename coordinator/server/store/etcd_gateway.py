"""Calls to an etcd cluster through its JSON gateway, at whichever member is answering.

The gateway needs only aiohttp, which the coordinator has; a gRPC client would be its largest dependency.
"""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from cryptography import x509
from cryptography.x509.oid import ExtendedKeyUsageOID

from coordinator.server.store import StoreError
from kubewire import limits
from kubewire.api.negotiation import Encoding
from kubewire.codec.framing import Framer
from kubewire.errors import WireError, describe
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Signal, now

# gRPC's status codes.
NOT_FOUND, RESOURCE_EXHAUSTED, OUT_OF_RANGE = 5, 8, 11
_UNAVAILABLE = 14
_MEMBER_FAULTS = (1, 2, 4, 13, _UNAVAILABLE)

_CALL_SECONDS = 3.0
_CHECK_SECONDS = 0.5
_ELECTION_SECONDS = 5.0
# With `hasleader`, a member that is cut off from the others refuses, where it would otherwise fall silent.
_HEADERS = {"Grpc-Metadata-hasleader": "true", "Content-Type": "application/json"}
_NO_CLIENT_AUTH = (
    "its certificate lacks the extended key usage clientAuth, which its JSON gateway needs to connect to etcd itself; "
    "issue etcd's --cert-file with both serverAuth and clientAuth"
)
_UNREACHED = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, WireError)


@dataclass(frozen=True, slots=True)
class EtcdSettings:
    """The URLs of an etcd cluster's members, and the TLS context with which to reach them."""

    servers: tuple[str, ...]
    tls: ssl.SSLContext | None = None


class EtcdError(StoreError):
    """An error that etcd itself returned, with its gRPC status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class EtcdGateway:
    """An HTTP client for etcd's gRPC-to-JSON gateway, with failover between members.

    It has nothing to do with `coordinator.gateway`.
    """

    def __init__(self, settings: EtcdSettings) -> None:
        self._servers, self._tls = settings.servers, settings.tls
        self._server = settings.servers[0]
        connector = aiohttp.TCPConnector(ssl=settings.tls or True, limit=0)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), headers=_HEADERS)
        self._streams: set[aiohttp.ClientResponse] = set()
        self._checked = Signal()
        self._unreachable = self._full = ""
        self.revision = 0
        self.rewinds = 0
        """How often the revision has gone back, as it does when etcd is restored."""

    @property
    def failure(self) -> str:
        return self._unreachable or self._full

    async def close(self) -> None:
        await self._http.close()

    async def call(self, method: str, request: dict[str, Any], *, repeatable: bool = True) -> dict[str, Any]:
        """Calls a method, trying each member in turn. Raises StoreError.

        A call that is not `repeatable` goes to another member only if it was never sent.
        """
        failures = []
        for _ in self._servers:
            server, sent = self._server, True
            try:
                reply = await self._post(server, method, request)
            except EtcdError as error:
                if error.code == RESOURCE_EXHAUSTED and "space" in str(error):
                    self._full = str(error)
                if error.code not in _MEMBER_FAULTS:
                    raise
                failures.append(str(error))
            except _UNREACHED as error:
                failures.append(f"etcd at {server}: {describe(error)}")
                sent = not isinstance(error, aiohttp.ClientConnectorError)
            else:
                self._full = "" if method == "lease/grant" else self._full  # a full etcd refuses grants
                return reply
            self._leave(server)
            if sent and not repeatable:
                break
        raise StoreError("; ".join(failures))

    async def _post(self, server: str, method: str, request: dict[str, Any]) -> dict[str, Any]:
        async with (
            asyncio.timeout(_CALL_SECONDS),
            self._http.post(f"{server}/v3/{method}", data=msgspec.json.encode(request)) as response,
        ):
            reply = msgspec.json.decode(await response.read(), type=dict[str, Any])
        # A streaming method reports its error inside the stream.
        status = reply["error"] if isinstance(reply.get("error"), dict) else reply
        if response.status != 200 or status is not reply:
            code = status.get("code") or status.get("grpc_code") or _UNAVAILABLE
            message = str(status.get("message") or f"HTTP {response.status}")
            # etcd's own refusals have this prefix. Without it, the gateway may not have reached etcd.
            if code == _UNAVAILABLE and not message.startswith("etcdserver:") and await self._lacks_client_auth(server):
                message = f"{_NO_CLIENT_AUTH} ({message})"
            raise EtcdError(code, f"etcd at {server}: {message}")
        if "header" not in reply.get("result", reply) and method != "maintenance/defragment":
            raise WireError("what answers there is not etcd")
        return reply

    async def _lacks_client_auth(self, server: str) -> bool:
        """Whether etcd's serving certificate lacks the clientAuth usage; False if that cannot be found out.

        etcd itself says only that a connection was closed.
        """
        url = urlsplit(server)
        if url.scheme != "https":
            return False
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                _, writer = await asyncio.open_connection(url.hostname, url.port or 443, ssl=self._tls or True)
            tls = writer.get_extra_info("ssl_object")
            presented = tls.getpeercert(binary_form=True) if tls else b""
            writer.close()
            extensions = x509.load_der_x509_certificate(presented).extensions
            usages = extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        except (OSError, ValueError, x509.ExtensionNotFound):
            return False
        return not {ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE} & set(usages)

    async def stream(self, method: str, request: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """Yields the results of a streaming method. It ends, without an error, when its member fails."""
        framer = Framer(Encoding.JSON, limits.LIST_BODY)
        with contextlib.suppress(*_UNREACHED):
            async with asyncio.timeout(_CALL_SECONDS):
                response = await self._http.post(f"{self._server}/v3/{method}", data=msgspec.json.encode(request))
            self._streams.add(response)
            try:
                async for chunk in response.content.iter_any():
                    for line in framer.feed(chunk):
                        if not (result := msgspec.json.decode(line, type=dict[str, Any]).get("result")):
                            return
                        yield result
            finally:
                self._streams.discard(response)
                response.close()

    async def recovered(self) -> None:
        """Waits until a member next answers `monitor`."""
        await self._checked.wait()

    async def monitor(self) -> None:
        """Polls etcd with a read that needs a quorum. That detects a silent member, which a watch cannot."""
        answered_at = now()
        while True:
            try:
                revision = int((await self.call("kv/range", {"key": "AA=="}))["header"]["revision"])
            except StoreError as error:
                if now() - answered_at > _ELECTION_SECONDS:
                    if not self._unreachable:
                        log.error("etcd cannot be used", error=str(error))
                    self._unreachable = str(error)
            else:
                if revision < self.revision:
                    self.rewinds += 1
                    self._end_streams()
                answered_at, self.revision, self._unreachable = now(), revision, ""
                self._checked.notify()
            await asyncio.sleep(_CHECK_SECONDS)

    def _leave(self, server: str) -> None:
        if server == self._server:
            self._server = self._servers[(self._servers.index(server) + 1) % len(self._servers)]
            self._end_streams()

    def _end_streams(self) -> None:
        for response in list(self._streams):
            response.close()
