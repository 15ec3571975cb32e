"""Who is calling. A token is never trusted here: only the apiserver can say whose it is."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import msgspec

from kubewire import web
from kubewire.client.messages import Headers
from yurthub.peers import peer_uid

_WEBSOCKET_TOKEN = b"base64url.bearer.authorization.k8s.io."


def digest(value: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(value)).digest()


@dataclass(frozen=True, slots=True)
class Caller:
    is_node: bool
    """Only such a caller's requests go to the cloud under the node's credential."""
    authorization: Headers = field(default_factory=list, repr=False)
    impersonation: Headers = field(default_factory=list)

    @property
    def credential(self) -> bytes:
        """What stands for its token, in memory and on disk."""
        return digest(self.authorization)


NODE = Caller(is_node=True)


KUBELET = web.RequestKey("kubelet", bool)
"""Set by the TLS port on a request whose connection has shown kubelet's certificate."""


class Identifier:
    def __init__(self, node_users: Collection[int]) -> None:
        self._node_users = node_users
        self._owners: WeakKeyDictionary[object, int | None] = WeakKeyDictionary()

    def identify(self, request: web.BaseRequest, headers: Headers) -> Caller:
        """`headers` are the request's, with names in lower case."""
        authorization = [each for each in headers if each[0] == b"authorization"]
        impersonation = [each for each in headers if each[0].startswith(b"impersonate-")]
        has_credential = authorization or any(
            name == b"sec-websocket-protocol" and _WEBSOCKET_TOKEN in value for name, value in headers
        )
        is_node = request.get(KUBELET, False) if request.secure else not has_credential and self.is_node_user(request)
        return Caller(is_node and not has_credential, authorization, impersonation)

    def is_node_user(self, request: web.BaseRequest) -> bool:
        return self._owner(request) in self._node_users

    def _owner(self, request: web.BaseRequest) -> int | None:
        connection = request.protocol
        if connection not in self._owners:
            client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
            self._owners[connection] = peer_uid(client[:2], server[:2]) if client and server else None
        return self._owners[connection]
