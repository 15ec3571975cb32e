"""Identifies a request's caller. A token is never trusted here: only the apiserver can say whose it is."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

from kubewire.client.messages import Headers
from kubewire.errors import forbidden
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import now
from kubewire.server import web
from yurthub.authz.containers import ContainerDetector
from yurthub.authz.peers import Address, find_peer
from yurthub.component import Component
from yurthub.request.caller import Caller

_WEBSOCKET_TOKEN = b"base64url.bearer.authorization.k8s.io."
_PROBLEM_SECONDS = 60.0
_UNDECIDED = (
    "a caller in --node-users was refused, because the hub cannot tell whether it runs in a pod: let the hub read "
    "the host's cgroup v2 hierarchy in /sys/fs/cgroup, or give the caller kubelet's credential for the TLS port"
)


KUBELET = web.RequestKey("kubelet", bool)
"""Set by the TLS port on a request whose connection has shown kubelet's certificate."""


class LocalAuthenticator(Component):
    """Decides whether a request counts as the node's. A local client is checked once for each connection."""

    def __init__(self, node_users: Collection[int]) -> None:
        self._node_users = node_users
        self._containers = ContainerDetector()
        self._verdicts: WeakKeyDictionary[object, bool | None] = WeakKeyDictionary()
        self._undecided_until = 0.0

    def problems(self) -> Iterable[str]:
        """Reports a recent refusal of a caller that could not be identified, because that may have been kubelet."""
        return [_UNDECIDED] if now() < self._undecided_until else []

    async def identify(self, request: web.BaseRequest, headers: Headers) -> Caller:
        """Returns the request's caller. Raises ApiError as `is_node_user` does.

        `headers` are the request's, with names in lower case.
        """
        authorization = [each for each in headers if each[0] == b"authorization"]
        impersonation = [each for each in headers if each[0].startswith(b"impersonate-")]
        has_credential = authorization or any(
            name == b"sec-websocket-protocol" and _WEBSOCKET_TOKEN in value for name, value in headers
        )
        if has_credential:
            return Caller(False, authorization, impersonation)
        is_node = request.get(KUBELET, False) if request.secure else await self.is_node_user(request)
        return Caller(is_node, authorization, impersonation)

    async def is_node_user(self, request: web.BaseRequest) -> bool:
        """Whether the request is from one of --node-users, outside any container.

        Raises ApiError if that cannot be determined.
        """
        connection = request.protocol
        if connection not in self._verdicts:
            client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
            self._verdicts[connection] = await self._judge(client[:2], server[:2]) if client and server else False
        if (verdict := self._verdicts[connection]) is not None:
            return verdict
        if not self.problems():
            log.warning(_UNDECIDED)
        self._undecided_until = now() + _PROBLEM_SECONDS
        raise forbidden(_UNDECIDED)

    async def _judge(self, client: Address, server: Address) -> bool | None:
        peer = find_peer(client, server)
        if not peer or peer.uid not in self._node_users:
            return False
        if (in_container := await self._containers.is_in_container(peer)) is not None:
            return not in_container
        # A client that has hung up meanwhile leaves no evidence either.
        return None if find_peer(client, server) else False
