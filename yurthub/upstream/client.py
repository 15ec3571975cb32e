"""The hub's client for the apiservers, which sends requests as the node or as another caller."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial

from kubewire.api.negotiation import Encoding
from kubewire.api.request_info import RequestInfo, parse_request
from kubewire.client.dial import Endpoint, Hop, Traffic
from kubewire.client.kubeconfig import Kubeconfig
from kubewire.client.messages import Headers, Request, Response, bearer, make_headers
from kubewire.client.rest import RestClient
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import ApiError, LinkError
from kubewire.pki.pem import KeyPair, Pem
from kubewire.pki.reloading import Reloader
from kubewire.pki.tls import client_context
from kubewire.runtime.clock import CLOCK, rfc3339
from kubewire.runtime.files import stamp
from kubewire.runtime.logs import log
from kubewire.runtime.metrics import Metric, counter
from kubewire.runtime.program import release
from kubewire.runtime.tasks import Signal, now
from poolapi.site_leases import NODE_LEASES
from yurthub.component import Component, Loops
from yurthub.config import Settings
from yurthub.credentials.node import NodeCredential
from yurthub.request.caller import NODE, Caller
from yurthub.upstream.balancer import LoadBalancer
from yurthub.upstream.meters import LinkMeters
from yurthub.upstream.refusals import Refusals
from yurthub.upstream.tenant import TenantTokenSwapper

_RELOAD_SECONDS = 1.0
_START_SECONDS = 15.0
_SLOW_SECONDS = 2.0
_LINK_DOWN = "the link to the cloud is down"


def casts_doubt(reply: Response) -> bool:
    """Whether the reply suggests that the cloud may be broken, and so calls for a health check.

    A 5xx may come from one aggregated API or webhook, or from the whole cloud. A load balancer's errors are recognised
    by not being Status objects.
    """
    if reply.status < 400 or reply.status == 429:
        return False
    return reply.status >= 500 or not (reply.header("audit-id") or Encoding.of(reply.header("content-type")))


def _dated_by_apiserver(info: RequestInfo) -> bool:
    """Whether the reply's Date header is sure to come from the apiserver itself.

    A subresource or another group may be answered by a pod, whose clock must not decide here whether a certificate has
    expired.
    """
    return bool(info.resource and not info.subresource and info.resource.group in ("", "coordination.k8s.io"))


@lru_cache(maxsize=1)
def _timestamp(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()


def _through(hop: Hop | None, route: Route) -> Route:
    return dataclasses.replace(route, endpoints=[dataclasses.replace(each, hop=hop) for each in route.endpoints])


class CloudClient(RestClient, Component):
    """Holds the connections to the apiservers, and sends the hub's own requests and those that it proxies.

    Requests of callers other than the node use connections with no client certificate. Given both a certificate and a
    token the apiserver believes the certificate, so on the node's connections every caller would be the node.
    """

    essential = True

    def __init__(self, settings: Settings, node: NodeCredential) -> None:
        """Raises ConfigError."""
        super().__init__(partial(self.send, NODE), make_headers({"user-agent": f"yurthub/{release()}"}))
        self._settings, self._node = settings, node
        self.changed = Signal()
        """Notified when the credential, `refused` or `hop` changes."""
        self.traffic, self.meters = Traffic(), LinkMeters()
        self.refused = False
        """Whether the apiserver's last answer to the node was 401."""
        self.distrusts = False
        """Whether the server's certificate failed verification at the last heartbeat."""
        self.hop: Hop | None = None
        """The neighbour through which new connections go. None for the hub's own link."""
        self._lapsed = ""
        self._unanswered: dict[asyncio.Timeout, float] = {}
        """The requests that are waiting for their response headers, each with the time when it was sent."""
        self.on_doubt: Callable[[], None] = lambda: None
        """Called on a sign that the cloud may be broken, although it answers."""
        self.for_informers: RestClient = self
        """The client for the watches of the hub's own informers. `SharedWatches` replaces it."""
        self._dated = ("", 0.0)
        self._kubeconfig = self._load()
        self.reloader = Reloader("credential", self._kubeconfig, self._load, self._use)
        node_route, others_route = self._routes(self._kubeconfig)
        timeouts = Timeouts(
            ping_interval=settings.heartbeat_interval_seconds,
            ping=settings.heartbeat_timeout_seconds * settings.heartbeat_failed_retry,
        )
        self.node_session = Session(node_route, timeouts, self.traffic)
        self._others_session = Session(others_route, timeouts, self.traffic)
        self.balancer = LoadBalancer(self.node_session, self._others_session, timeouts, self.traffic)
        self._node_refusals, self._others_refusals = Refusals(), Refusals()
        self.tenant = TenantTokenSwapper(settings.hub_cert_organizations, self)
        if not self._kubeconfig.verify:
            log.warning("the kubeconfig turns off the check of the apiserver's certificate")

    def loops(self) -> Loops:
        return {"the reloading of the credential": self._follow_files}

    def problems(self) -> Iterable[str]:
        return self.reloader.problem, self.tenant.problem

    def metrics(self) -> Iterator[Metric]:
        text = "Body bytes received, as they were on the wire. The sources 'cloud' and 'gateway' cross the link."
        received = [(*labels, size) for labels, size in self.meters.received.items()]
        yield counter("yurthub_link_bytes", text, received, "resource", "source")
        text = "All bytes inside TLS on the connections to the cloud."
        yield counter("yurthub_cloud_connection_bytes", text, self.traffic.by_direction(), "direction")

    @property
    def joined(self) -> bool:
        return bool(self._kubeconfig.key_pair or self._kubeconfig.token or self._kubeconfig.plugin)

    @property
    def authority(self) -> Pem | None:
        return self._kubeconfig.authority

    @property
    def credential(self) -> Kubeconfig:
        return self._kubeconfig

    async def send(
        self, caller: Caller, request: Request, *, in_turn: bool = False, parsed: RequestInfo | None = None
    ) -> Response:
        """Sends a request as `caller`. Raises LinkError.

        The request's headers must already hold the caller's own credential, if it has one.
        """
        if caller.is_node or not self.joined:
            self._require_credential()
        if caller.is_node:
            request = request.with_headers(self._node_token())
        used, sent_at = self._kubeconfig, now()
        info = parsed or parse_request(request.method, request.target)
        refusals = self._node_refusals if caller.is_node else self._others_refusals
        try:
            async with asyncio.timeout(None) as waiting:
                self._unanswered[waiting] = sent_at
                send = partial(self.balancer.send, as_node=caller.is_node, in_turn=in_turn)
                unless_refused = partial(refusals.send, info=info, as_node=caller.is_node, send=send)
                reply = await self.tenant.send(caller, request, unless_refused)
        except TimeoutError:
            raise LinkError(f"{self.node_session.endpoint}: {_LINK_DOWN}") from None
        except (asyncio.CancelledError, LinkError):
            if now() - sent_at > _SLOW_SECONDS:  # the client's own timeout, or the apiserver's
                self.on_doubt()
            raise
        finally:
            self._unanswered.pop(waiting, None)
        if casts_doubt(reply):
            self.on_doubt()
        if caller.is_node and info.namespace == NODE_LEASES and (info.verb, reply.status) == ("update", 200):
            self.note_renewal()
        if _dated_by_apiserver(info) and (date := reply.header("date")):
            self._dated = (date, now())
        if caller.is_node and info.subresource != "proxy" and (info.resource or reply.status == 401):
            self._note_answer(reply, used)
        reply.on_bytes = self.meters.receiver(info.resource if reply.status < 300 else None, "cloud")
        return reply

    def note_renewal(self) -> None:
        """kubelet's Lease has just crossed the link and reached etcd. That takes the place of the next pings."""
        self.traffic.vouched_at = now()

    def as_caller(self, caller: Caller) -> RestClient:
        """Returns a client for the hub's own requests on behalf of `caller`. `self` makes them as the node."""
        headers = [*caller.authorization, *caller.impersonation]
        return self.as_user(caller.credential, partial(self.send, caller), headers)

    @property
    def longest_wait(self) -> float:
        """How long the oldest unanswered request has waited."""
        return now() - next(iter(self._unanswered.values()), now())

    async def probe(self, path: str, session: Session | None = None) -> None:
        """Sends a health check as the node, by default to the apiserver in use. Raises one of PEER_ERRORS."""
        self._require_credential()
        session, used = session or self.node_session, self._kubeconfig
        in_use = session is self.node_session
        try:
            with await session.send(Request("GET", path, [*self._headers, *self._node_token()])) as reply:
                if in_use:
                    self.distrusts = False
                    self._dated = (reply.header("date"), now()) if reply.header("date") else self._dated
                    self._note_answer(reply, used)
                await (await reply.successful()).read()
        except LinkError as error:
            self.distrusts |= error.untrusted and in_use and used is self._kubeconfig
            raise

    def session_through(self, hop: Hop | None) -> Session:
        """Returns a new session for testing a neighbour's link, or with None the hub's own.

        The sessions in use are not affected. The caller must close it.
        """
        return Session(_through(hop, self.node_session.route), Timeouts())

    def go_through(self, hop: Hop | None) -> None:
        """Routes new connections through that neighbour, or with None over the hub's own link.

        Requests in flight finish on their old route, unless `leave` ends them.
        """
        self.hop = hop
        for session in (self.node_session, self._others_session):
            session.reroute(_through(hop, session.route))
        self.changed.notify()

    def leave(self, hop: Hop, reason: str) -> None:
        for session in (self.node_session, self._others_session, *self.balancer.sessions()):
            session.leave(hop, reason)

    async def accepts_node(self) -> bool:
        """Whether the apiserver accepts the node's credential. Raises one of PEER_ERRORS if it gives no answer."""
        try:
            await self.probe("/livez/ping")
        except (ApiError, LinkError):
            if not self.refused:
                raise
        return not self.refused

    @contextlib.asynccontextmanager
    async def temporary_client(
        self, authority: Pem | None, key_pair: KeyPair | None = None, token: str = "", *, verify: bool = True
    ) -> AsyncIterator[RestClient]:
        """Yields a temporary client with the given CA and credential, as is needed for joining.

        It has its own connections, whose traffic does not count as a sign that the link works for the node.
        """
        route = Route(self.node_session.route.endpoints, lambda: client_context(authority, key_pair, verify=verify))
        session = Session(route, Timeouts())
        try:
            yield RestClient(session.send, [*self._headers, *bearer(token)])
        finally:
            await session.close()

    def _require_credential(self) -> None:
        if self._lapsed or not self.joined:
            raise LinkError(self._lapsed or "this node has not joined the cluster", sent=False)
        if not (self._kubeconfig.key_pair or self._kubeconfig.token):
            raise LinkError("the kubeconfig's plugin has given no credential", sent=False)

    def _note_answer(self, reply: Response, used: Kubeconfig) -> None:
        """Updates `refused` and the clock from a reply to the node.

        After a 401 for an expired certificate, the node's requests raise LinkError: the node is as good as offline, and
        its clients are better served from disk.
        """
        held, refused = self._node.held, reply.status == 401
        if used.key_pair != self._kubeconfig.key_pair:
            return
        if not refused:
            self._node_refusals.clear()
        if refused != self.refused:
            self.refused = refused
            self.changed.notify()
        # A cloud that accepts the node's certificate cannot have a clock that is far wrong.
        if not refused and reply.status < 500 and self.time_last_heard:
            CLOCK.set(self.time)
        # The Date header is cut to whole seconds.
        if refused and held and held.expires <= self.time + 1:
            self._lapsed = f"the node's certificate expired at {rfc3339(held.expires)}"
            reply.close()
            self.node_session.disconnect(self._lapsed, self.node_session.endpoint)
            self._require_credential()

    async def until_ready(self) -> None:
        """Waits until the apiserver's /readyz passes, or gives up after `_START_SECONDS`. Raises LinkError."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    with contextlib.suppress(ApiError):
                        return await self.probe("/readyz")
                    await asyncio.sleep(_RELOAD_SECONDS)

    def _node_token(self) -> Headers:
        return bearer(self._kubeconfig.token)

    def disconnect(self, reason: str, then: Endpoint | None = None) -> None:
        self.balancer.leave(reason)
        self.node_session.disconnect(reason, then)
        self._others_session.disconnect(reason, self.node_session.endpoint)

    def give_up(self) -> None:
        """Fails every request that is waiting on the cloud, and moves on to the next apiserver.

        Those requests would otherwise dial again.
        """
        self.disconnect(_LINK_DOWN)
        while self._unanswered:
            self._unanswered.popitem()[0].reschedule(0)

    @property
    def time_last_heard(self) -> float:
        """When the cloud last sent anything, by its own clock, since this machine's may be wrong. 0 if unknown."""
        date, at = self._dated
        try:
            return _timestamp(date) + self.traffic.last_received_at - at
        except ValueError:
            return 0

    @property
    def time(self) -> float:
        """The current time, by the cloud's clock once that is known."""
        heard = self.time_last_heard
        return heard + now() - self.traffic.last_received_at if heard else CLOCK.now()

    async def close(self) -> None:
        await self.tenant.close()
        await self.balancer.close()
        await self.node_session.close()
        await self._others_session.close()

    async def _follow_files(self) -> None:
        """Reloads the credential when its files change. Parsing a kubeconfig every second would cost too much CPU."""
        seen = None
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            # Stat the files before reading them, so that a change made during the read is seen next time.
            stamps = [stamp(path) for path in self._files]
            if stamps != seen or self.reloader.problem:
                seen = stamps
                self.reloader.reload()

    def _load(self) -> Kubeconfig:
        found = self._node.load()
        self._files = found.files
        return found

    def _use(self, kubeconfig: Kubeconfig) -> None:
        node_route, others_route = self._routes(kubeconfig)
        earlier, self._kubeconfig = self._kubeconfig, kubeconfig
        self.changed.notify()
        if (kubeconfig.key_pair, kubeconfig.token) != (earlier.key_pair, earlier.token):
            self.refused, self._lapsed = False, ""
            self._node_refusals = Refusals()  # a late 401 for the old credential goes to the old one
        if kubeconfig.authority != earlier.authority:
            self.distrusts = False
        if dataclasses.replace(kubeconfig, token=earlier.token) != earlier:
            self.node_session.reroute(node_route)
        if dataclasses.replace(kubeconfig, token=earlier.token, key_pair=earlier.key_pair) != earlier:
            self._others_session.reroute(others_route)

    def _routes(self, found: Kubeconfig) -> tuple[Route, Route]:
        """Returns the route for the node and the route for other callers. Raises ConfigError."""
        servers = self._settings.server_addr or [found.server]
        endpoints = [dataclasses.replace(found.endpoint(each, os.environ), hop=self.hop) for each in servers]
        as_node = Route(endpoints, lambda: client_context(found.authority, found.key_pair, verify=found.verify))
        as_others = Route(endpoints, lambda: client_context(found.authority, None, verify=found.verify))
        as_node.make_context()  # so that a credential which OpenSSL rejects fails here
        return as_node, as_others
