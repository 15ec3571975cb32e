"""Makes blocking requests to an apiserver or a hub, for commands that have no event loop."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec

from kubewire.client.dial import Endpoint
from kubewire.client.kubeconfig import Kubeconfig
from kubewire.client.messages import Request, Response, make_headers
from kubewire.client.session import Route, Session, Timeouts
from kubewire.codec.objects import decode_json
from kubewire.errors import LinkError
from kubewire.pki.tls import client_context
from kubewire.runtime.program import release

_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class Server:
    """A blocking client for one apiserver or hub, which opens a new connection for each request."""

    kubeconfig: Kubeconfig
    endpoint: Endpoint

    @classmethod
    def of(cls, kubeconfig: Kubeconfig, environment: Mapping[str, str]) -> Server:
        """Returns a client that uses the proxy that a program with that environment would use. Raises ConfigError."""
        return cls(kubeconfig, kubeconfig.endpoint(kubeconfig.server, environment))

    def anonymous(self, *, verify: bool) -> Server:
        changed = dataclasses.replace(self.kubeconfig, key_pair=None, token="", plugin=None, verify=verify)
        return Server(changed, self.endpoint)

    def date(self) -> str:
        """Returns the server's Date header, which even an error reply has. Raises one of PEER_ERRORS."""
        return asyncio.run(self._exchange("GET", "/version", None, must_succeed=False))[0].header("date")

    def call(self, path: str, post: object = None) -> dict[str, Any]:
        """Sends a GET, or a POST of `post`, and returns the decoded reply. Raises one of PEER_ERRORS."""
        _, body = asyncio.run(self._exchange("POST" if post else "GET", path, post, must_succeed=True))
        found: dict[str, Any] = decode_json(body, dict)
        return found

    def write(self, method: str, path: str, body: object = None) -> None:
        """A PATCH is a JSON merge patch. Raises one of PEER_ERRORS."""
        asyncio.run(self._exchange(method, path, body, must_succeed=True))

    async def _exchange(self, method: str, path: str, post: object, *, must_succeed: bool) -> tuple[Response, bytes]:
        own = self.kubeconfig.with_issued(await self.kubeconfig.plugin.run() if self.kubeconfig.plugin else None)
        headers = {"accept": "application/json", "user-agent": f"yurthub/{release()}"}
        headers |= {"authorization": f"Bearer {own.token}"} if own.token else {}
        headers |= {"content-type": f"application/{'merge-patch+' * (method == 'PATCH')}json"} if post else {}
        body = msgspec.json.encode(post) if post else b""
        request = Request(method, path, make_headers(headers), body)
        route = Route([self.endpoint], lambda: client_context(own.authority, own.key_pair, verify=own.verify))
        session = Session(route, Timeouts())
        try:
            async with asyncio.timeout(_SECONDS):
                with await (session.open if must_succeed else session.send)(request) as reply:
                    return reply, await reply.read()
        except TimeoutError:
            raise LinkError(f"{self.endpoint}: no answer within {_SECONDS:g}s") from None
        finally:
            await session.close()
