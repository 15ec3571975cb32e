"""Sends each request to an apiserver: the one that its session is using or, with `--lb-mode rr`, each in turn."""

from __future__ import annotations

import dataclasses

from kubewire.client.dial import Endpoint, Traffic
from kubewire.client.messages import Request, Response
from kubewire.client.session import Session, Timeouts
from kubewire.errors import LinkError


class _SessionGroup:
    """A main session, which fails over between apiservers, plus one session pinned to each apiserver (`pinned`)."""

    def __init__(self, main: Session, timeouts: Timeouts, traffic: Traffic) -> None:
        self.main, self._timeouts, self._traffic = main, timeouts, traffic
        self._route, self._turn = main.route, 0
        self.pinned: dict[int, Session] = {}
        """The pinned sessions, by the apiserver's index in the route, which a change of credential leaves as it is."""

    def to(self, endpoint: Endpoint) -> Session:
        route = self.main.route
        if route is not self._route:
            self._route = route
            for place, session in self.pinned.items():
                session.reroute(dataclasses.replace(route, endpoints=[route.endpoints[place]]))
        if endpoint not in route.endpoints:
            raise LinkError(f"{endpoint}: the way to it has changed", sent=False)
        place = route.endpoints.index(endpoint)
        if place not in self.pinned:
            self.pinned[place] = Session(
                dataclasses.replace(route, endpoints=[endpoint]), self._timeouts, self._traffic
            )
        return self.pinned[place]

    def next_of(self, ready: set[Endpoint]) -> Endpoint:
        choices = [each for each in self.main.route.endpoints if each == self.main.endpoint or each in ready]
        self._turn += 1
        return choices[self._turn % len(choices)]


class LoadBalancer:
    """Spreads requests over the ready apiservers, on separate sessions for the node and for other callers."""

    def __init__(self, node: Session, others: Session, timeouts: Timeouts, traffic: Traffic) -> None:
        self._node, self._others = _SessionGroup(node, timeouts, traffic), _SessionGroup(others, timeouts, traffic)
        self.ready: set[Endpoint] = set()
        """The apiservers that take turns with the one in use."""

    def to(self, endpoint: Endpoint) -> Session:
        """Returns a session that is pinned to that apiserver and authenticates as the node. Raises LinkError."""
        return self._node.to(endpoint)

    async def send(self, request: Request, *, as_node: bool, in_turn: bool) -> Response:
        """Sends the request, to the next ready apiserver if `in_turn`. Raises LinkError.

        As in a session, a failed request is sent again only where that cannot repeat its effect.
        """
        spread = self._node if as_node else self._others
        if in_turn and self.ready and (chosen := spread.next_of(self.ready)) != spread.main.endpoint:
            try:
                return await spread.to(chosen).send(request)
            except LinkError as error:
                self.ready.discard(chosen)
                if not request.may_repeat(error):
                    raise
        return await spread.main.send(request)

    def move_to(self, endpoint: Endpoint) -> None:
        """Sends new requests to that apiserver. Requests in flight finish where they are."""
        for main in (self._node.main, self._others.main):
            if main.endpoint != endpoint and endpoint in main.route.endpoints:
                main.reroute(main.route)
                main.endpoint = endpoint

    def leave(self, reason: str, endpoint: Endpoint | None = None) -> None:
        """Takes that apiserver, or all of them, out of the rotation, and fails the requests on its pinned sessions."""
        self.ready -= {endpoint} if endpoint else self.ready
        for session in self.sessions():
            if endpoint in (None, session.endpoint):
                session.disconnect(reason)

    async def close(self) -> None:
        for session in self.sessions():
            await session.close()

    def sessions(self) -> list[Session]:
        return [*self._node.pinned.values(), *self._others.pinned.values()]
