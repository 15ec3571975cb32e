"""The API client of a program that has a kubeconfig or a service account. It picks up rotated credentials."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import time
from collections.abc import Awaitable, Callable

from kubewire.client.exec_plugin import Issued
from kubewire.client.kubeconfig import Kubeconfig
from kubewire.client.messages import Request, Response, bearer, make_headers
from kubewire.client.rest import RestClient
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import PEER_ERRORS, ConfigError, LinkError, describe
from kubewire.pki.tls import client_context
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import now

_ANSWER_SECONDS = 30.0
_RELOAD_SECONDS = 60.0


class ApiClient(RestClient):
    """A RestClient with connections of its own to one apiserver."""

    call_seconds = 330.0  # a dead link is noticed sooner, by pings

    def __init__(self, load: Callable[[], Awaitable[Kubeconfig]], agent: str) -> None:
        """`load` returns the current credential. It is called again each minute, and after a 401."""
        headers = make_headers({"user-agent": agent})
        super().__init__(
            self._send_as_user, headers, lambda: self._credential.server if self._credential else "the apiserver"
        )
        self._load = load
        self._credential: Kubeconfig | None = None
        self._issued: Issued | None = None
        self._session: Session | None = None
        self._reload_at = float("-inf")
        self._reloading = asyncio.Lock()

    @classmethod
    def from_files(cls, load: Callable[[], Kubeconfig], agent: str) -> ApiClient:
        """Makes a client whose credential `load` reads from files. Raises ConfigError at once if they are wrong."""
        _route(load()).make_context()

        async def reload() -> Kubeconfig:
            return load()

        return cls(reload, agent)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def refresh(self) -> None:
        """Reloads the credential if that is due. If it cannot be loaded, the previous one stays in use."""
        async with self._reloading:
            if now() < self._reload_at:
                return
            try:
                self._adopt(await self._with_issued(await self._load()))
            except (ConfigError, *PEER_ERRORS) as error:
                if not self._credential:
                    raise LinkError(describe(error), sent=False) from None
                log.warning("keeping the earlier credential", error=describe(error))
            left = self._issued.expires - time.time() if self._issued else _RELOAD_SECONDS
            self._reload_at = now() + min(_RELOAD_SECONDS, max(left / 2, 1))

    async def _with_issued(self, found: Kubeconfig) -> Kubeconfig:
        """Runs the kubeconfig's plugin, if it has one and what that last gave is about to end. Raises ConfigError."""
        same = self._credential and self._credential.plugin == found.plugin
        if not (same and self._issued and self._issued.expires > time.time() + _RELOAD_SECONDS):
            self._issued = await found.plugin.run() if found.plugin else None
        return found.with_issued(self._issued)

    def _adopt(self, found: Kubeconfig) -> None:
        if not self._credential or dataclasses.replace(found, token=self._credential.token) != self._credential:
            route = _route(found)
            route.make_context()
            if self._session:
                self._session.reroute(route)
            else:
                self._session = Session(route, Timeouts())
        self._credential = found

    async def _send_as_user(self, request: Request) -> Response:
        await self.refresh()
        assert self._session
        assert self._credential
        async with self.within(_ANSWER_SECONDS):
            reply = await self._session.send(request.with_headers(bearer(self._credential.token)))
        if reply.status == 401:
            self._reload_at, self._issued = float("-inf"), None
        return reply


def _route(found: Kubeconfig) -> Route:
    endpoint = found.endpoint(found.server, os.environ)
    return Route([endpoint], lambda: client_context(found.authority, found.key_pair, verify=found.verify))
