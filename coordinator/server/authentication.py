"""Authenticates the coordinator's callers. Its certificate, CA and list of members are reloaded when they change."""

from __future__ import annotations

import ssl
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from coordinator.server.pool_time import PoolTime
from kubewire.errors import ApiError, forbidden
from kubewire.pki.authority import BACKDATE
from kubewire.pki.reloading import Reloader
from kubewire.pki.tls import ReloadableContext, check_expiry, disable_date_check, peer_expiry
from kubewire.runtime.documents import read_text
from kubewire.server import web
from kubewire.server.connection import MeteredConnection, connection_of
from poolapi.identity import NODE, PoolCredential, PoolIdentity
from poolapi.members import Members
from poolapi.protocol import TIME_HEADER


class PeerAuthenticator:
    """Admits callers whose certificate is of this pool, has not expired, and names a member.

    It also closes open connections when their node leaves the list of members, or a CA is withdrawn.
    """

    def __init__(self, credential: PoolCredential, members_file: Path | None) -> None:
        """Raises ConfigError."""

        def read_members() -> Members | None:
            return Members.parse(read_text(members_file)) if members_file else None

        self.credential, self._members = credential, read_members()
        self.reloaders = (
            Reloader("list of members", self._members, read_members, self._use_members),
            Reloader("certificate", credential, lambda: self.credential.reloaded(), self._use_credential),
        )
        self._inside: WeakKeyDictionary[MeteredConnection, Any] = WeakKeyDictionary()
        self._ends: WeakKeyDictionary[web.RequestHandler, float] = WeakKeyDictionary()
        self._time = PoolTime()
        self.tls = ReloadableContext()
        disable_date_check(self.tls.front)
        self._use_credential(credential)

    def admit(self, request: web.BaseRequest) -> PoolIdentity:
        """Returns the caller's identity. Raises ApiError if the caller may not use this coordinator."""
        peer = request.get_extra_info("peercert")
        caller = self._check(peer)
        self._check_dates(request, caller)
        self._inside[connection_of(request)] = peer
        return caller

    def _check_dates(self, request: web.BaseRequest, caller: PoolIdentity) -> None:
        if (end := self._ends.get(request.protocol)) is None:
            end = self._ends[request.protocol] = peer_expiry(request.get_extra_info("ssl_object"))
        told = request.headers.get(TIME_HEADER, "")
        told_time = int(told) if told.isascii() and told.isdigit() and len(told) <= 11 else None
        try:
            check_expiry(end, self._time.now_for(caller.node, told_time))
        except ssl.SSLCertVerificationError as error:
            raise ApiError(401, "Unauthorized", f"the caller's {error.verify_message}") from None
        if caller.role == NODE:
            self._time.hear(caller.node, told_time)

    def _check(self, peer: Any) -> PoolIdentity:
        caller, pool = PoolIdentity.of_peer(peer), self.credential.identity.pool
        if caller is None or caller.pool != pool:
            raise forbidden(f"this is the coordinator of pool {pool}; the certificate is for {caller or 'no pool'}")
        if self._members and caller.role == NODE and caller.node not in self._members.nodes:
            issued = ssl.cert_time_to_seconds(peer["notBefore"]) + BACKDATE.total_seconds()
            if not self._members.admits(caller.node, issued):
                raise forbidden(f"node {caller.node} is not a member of pool {pool}")
        return caller

    def _use_members(self, members: Members | None) -> None:
        self._members = members
        for connection, peer in list(self._inside.items()):
            try:
                self._check(peer)
            except ApiError:
                connection.dismiss()

    def _use_credential(self, credential: PoolCredential) -> None:
        if self.tls.use(credential.key_pair, [credential.authority]):
            for connection in list(self._inside):
                connection.dismiss()
        self.credential = credential
