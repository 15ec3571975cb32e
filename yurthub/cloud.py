"""The way to the apiservers, as the node or as another caller."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from email.utils import parsedate_to_datetime
from pathlib import Path

import structlog

from kubewire.client.dial import Endpoint, Traffic
from kubewire.client.messages import Headers, Request, Response, make_headers
from kubewire.client.proxies import proxy_from_environment
from kubewire.client.session import Patience, Route, Session
from kubewire.errors import ApiError, ConfigError, LinkError
from kubewire.kubeconfig import Kubeconfig, load_kubeconfig
from kubewire.program import release
from kubewire.requests import parse_request
from kubewire.tasks import now
from kubewire.tls import client_context
from yurthub.config import Settings
from yurthub.identity import NODE, Caller
from yurthub.meters import Meters

log = structlog.get_logger()

_RELOAD_SECONDS = 1.0
_START_SECONDS = 15.0
_LINK_DOWN = "the link to the cloud is down"


class Cloud:
    """Other callers' requests use connections with no client certificate.

    Given both a certificate and a token the apiserver believes the certificate, so on the node's
    connections every caller would be the node.
    """

    def __init__(self, settings: Settings, meters: Meters) -> None:
        """Raises ConfigError."""
        self._settings, self._meters = settings, meters
        self._user_agent = make_headers({"user-agent": f"yurthub/{release()}"})
        self.traffic = Traffic()
        self.problem = ""
        self._unanswered: set[asyncio.Timeout] = set()
        self._dated = ("", 0.0)
        self._kubeconfig, node_route, others_route = self._load()
        patience = Patience(
            ping_interval=settings.heartbeat_interval_seconds,
            ping=settings.heartbeat_timeout_seconds * settings.heartbeat_failed_retry,
        )
        self.node_session = Session(node_route, patience, self.traffic)
        self._others_session = Session(others_route, patience, self.traffic)
        if not self._kubeconfig.verify:
            log.warning("the kubeconfig turns off the check of the apiserver's certificate")

    async def send(self, caller: Caller, request: Request) -> Response:
        """The request's headers must hold the caller's own credential, if it has one. Raises LinkError."""
        if caller.is_node and self._kubeconfig.token:
            request = dataclasses.replace(request, headers=[*request.headers, *self._node_token()])
        try:
            async with asyncio.timeout(None) as waiting:
                self._unanswered.add(waiting)
                reply = await (self.node_session if caller.is_node else self._others_session).send(request)
        except TimeoutError:
            raise LinkError(f"{self.node_session.endpoint}: {_LINK_DOWN}") from None
        finally:
            self._unanswered.discard(waiting)
        api = parse_request(request.method, request.target)
        if api.resource and not api.subresource and (date := reply.header("date")):  # never a proxied pod's
            self._dated = (date, now())
        reply.on_bytes = self._meters.receiver(api.resource if reply.status < 300 else None, "cloud")
        return reply

    async def ask(self, target: str, accept: str, *, caller: Caller = NODE, post: bytes = b"") -> Response:
        """A request of the hub's own. Raises LinkError, or ApiError unless it succeeds."""
        own = {"accept": accept, "accept-encoding": "gzip"} | ({"content-type": "application/json"} if post else {})
        headers = [*make_headers(own), *self._user_agent, *caller.authorization, *caller.impersonation]
        reply = await self.send(caller, Request("POST" if post else "GET", target, headers, post))
        return await reply.successful()

    async def probe(self, path: str, endpoint: Endpoint | None = None) -> None:
        """A health check of the apiserver in use, or of another on a connection of its own. Raises as `ask` does."""
        session = self.node_session
        if endpoint:
            session = Session(dataclasses.replace(session.route, endpoints=[endpoint]), Patience(), self.traffic)
        try:
            with await session.open(Request("GET", path, [*self._user_agent, *self._node_token()])) as reply:
                await reply.read()
        finally:
            if endpoint:
                await session.close()

    async def until_ready(self) -> None:
        """Waits, but not for long, until the apiserver says that it has started. Raises LinkError."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    with contextlib.suppress(ApiError):
                        return await self.probe("/readyz")
                    await asyncio.sleep(_RELOAD_SECONDS)

    def _node_token(self) -> Headers:
        token = self._kubeconfig.token
        return make_headers({"authorization": f"Bearer {token}"} if token else {})

    def disconnect(self, reason: str, then: Endpoint | None = None) -> None:
        self.node_session.disconnect(reason, then)
        self._others_session.disconnect(reason, self.node_session.endpoint)

    def give_up(self) -> None:
        """Fails all that waits on the cloud, which would otherwise dial again, and goes on to the next apiserver."""
        self.disconnect(_LINK_DOWN)
        while self._unanswered:
            self._unanswered.pop().reschedule(0)

    @property
    def time_last_heard(self) -> float:
        """When the cloud last sent anything, by its own clock, since this machine's may be wrong. 0 if unknown."""
        date, at = self._dated
        try:
            return parsedate_to_datetime(date).timestamp() + self.traffic.last_received_at - at
        except ValueError:
            return 0

    async def close(self) -> None:
        await self.node_session.close()
        await self._others_session.close()

    async def follow_credential(self) -> None:
        """Takes up a changed kubeconfig, certificate or token. A broken one leaves the last good one in use."""
        seen = None
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            # Looked at before the reading, so that a change made during it is seen next time.
            stamps = [_stamp(path) for path in self._kubeconfig.files]
            if stamps != seen or self.problem:
                seen = stamps
                self._reload()

    def _reload(self) -> None:
        try:
            kubeconfig, node_route, others_route = self._load()
        except ConfigError as error:
            if str(error) != self.problem:
                log.warning("keeping the earlier credential", error=str(error))
            self.problem = str(error)
            return
        earlier, self._kubeconfig, self.problem = self._kubeconfig, kubeconfig, ""
        if kubeconfig != earlier:
            log.info("took up a changed credential", file=str(self._settings.kubeconfig))
        if dataclasses.replace(kubeconfig, token=earlier.token) != earlier:
            self.node_session.reroute(node_route)
        if dataclasses.replace(kubeconfig, token=earlier.token, key_pair=earlier.key_pair) != earlier:
            self._others_session.reroute(others_route)

    def _load(self) -> tuple[Kubeconfig, Route, Route]:
        servers = self._settings.server_addr
        found = load_kubeconfig(self._settings.kubeconfig, need_server=not servers)
        endpoints = [
            dataclasses.replace(
                each,
                server_name=found.server_name,
                proxy_authority=found.authority,
                proxy=found.proxy or proxy_from_environment(each.host, each.port, os.environ),
            )
            for each in map(Endpoint.parse, servers or [found.server])
        ]
        as_node = Route(endpoints, lambda: client_context(found.authority, found.key_pair, verify=found.verify))
        as_others = Route(endpoints, lambda: client_context(found.authority, None, verify=found.verify))
        as_node.make_context()  # what OpenSSL refuses should be refused now
        return found, as_node, as_others


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size
