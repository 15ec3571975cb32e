"""Connects to one apiserver a step at a time, to find the step that fails. No credential is sent."""

from __future__ import annotations

import contextlib
import enum
import re
import socket
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

from kubewire.errors import PEER_ERRORS, LinkError, describe
from yurthub.cli.install.calls import Server

_DIAL_SECONDS = 10


class Step(enum.IntEnum):
    """The steps of connecting to an apiserver, in order."""

    NAME = 1
    PORT = 2
    """Connecting to the first hop's port, which is the proxy's if there is one."""
    PROXY = 3
    ANSWER = 4
    TRUST = 5
    DONE = 6


@dataclass(frozen=True)
class Way:
    """The result of trying one apiserver: the step at which the attempt ended, and why."""

    server: Server
    ends_at: Step
    cause: str = ""
    clock_ahead: float | None = None
    """How many seconds this machine's clock is ahead of the server's."""

    @property
    def first_hop(self) -> tuple[str, int]:
        hop = self.server.endpoint.proxy or self.server.endpoint
        return hop.host, hop.port


def walk(server: Server) -> Way:
    try:
        socket.create_connection(Way(server, Step.NAME).first_hop, _DIAL_SECONDS).close()
    except OSError as error:
        return Way(server, Step.NAME if isinstance(error, socket.gaierror) else Step.PORT, describe(error))
    try:
        # Unverified, because a wrong clock makes a good certificate look bad.
        date = server.anonymous(verify=False).date()
    except PEER_ERRORS as error:
        refused = server.endpoint.proxy and re.search(r"it answered \d|auth", str(error), re.IGNORECASE)
        return Way(server, Step.PROXY if refused else Step.ANSWER, describe(error))
    ahead = None
    with contextlib.suppress(ValueError):
        ahead = time.time() - parsedate_to_datetime(date).timestamp()
    try:
        server.anonymous(verify=server.kubeconfig.verify).date()
    except PEER_ERRORS as error:
        untrusted = isinstance(error, LinkError) and error.untrusted
        return Way(server, Step.TRUST if untrusted else Step.ANSWER, describe(error), ahead)
    return Way(server, Step.DONE, "", ahead)
