"""Calls the mirrors of the pool's other hubs. `peer_api` is the other end."""

from __future__ import annotations

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, TypeVar

import msgspec

from kubewire import limits
from kubewire.api.resources import parse_ip
from kubewire.client.dial import Endpoint, Traffic, fingerprint
from kubewire.client.messages import Request
from kubewire.client.session import Route, Session, Timeouts
from kubewire.errors import PEER_ERRORS, LinkError, WireError, describe
from kubewire.pki.tls import client_context
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import TaskOwner, now
from poolapi.identity import PoolCredential
from poolapi.protocol import ImagePort
from yurthub.images import choice
from yurthub.images.choice import Offer
from yurthub.images.names import DIGEST
from yurthub.images.records import FORMAT, Repository

T = TypeVar("T")

PREFIX = "/images/v1"
LARGEST_MESSAGE = 4 * limits.MIB
_ANSWER_SECONDS, _SILENCE_SECONDS = 3.0, 5.0
_SKIP_SECONDS = 10.0
_GRACE_SECONDS = 30.0
_IDLE_SECONDS = 60.0


class Question(msgspec.Struct, frozen=True):
    """Asks a hub for its offer of a blob, or to check its copy."""

    digest: Annotated[str, msgspec.Meta(pattern=rf"^{DIGEST}\Z")]
    claim: Offer | None = None


class Use(msgspec.Struct, frozen=True):
    """The images of one node's pods, and all the digests that its hub knows them to consist of."""

    images: set[str]
    digests: set[str]


def _is_a_machines(host: str) -> bool:
    found = parse_ip(host)
    return bool(found and not (found.is_unspecified or found.is_multicast or found.is_link_local or "%" in host))


class Neighbours:
    """The other hubs that serve images, as the coordinator last listed them. The list outlasts the coordinator."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.traffic = Traffic()
        self._credential: PoolCredential | None = None
        self.members: dict[str, ImagePort] = {}
        self._missing_since: dict[str, float] = {}
        self._silent_at: dict[str, float] = {}
        self._sessions: dict[str, Session] = {}
        self._streams, self._used_at = 0, now()
        self._closing = TaskOwner()

    def take(self, listed: Mapping[str, ImagePort], coordinator_host: str, credential: PoolCredential) -> None:
        """A hub stays for a while after it has left the list, since a new coordinator begins with an empty one."""
        found = {
            node: msgspec.structs.replace(each, host=each.host or coordinator_host)
            for node, each in listed.items()
            if node != self.node and (not each.host or _is_a_machines(each.host))
        }
        self._missing_since = {node: self._missing_since.get(node, now()) for node in self.members.keys() - found}
        kept = {node: self.members[node] for node, at in self._missing_since.items() if now() - at < _GRACE_SECONDS}
        earlier, self.members = self.members, kept | found
        for node, port in earlier.items():
            if self.members.get(node) != port or credential != self._credential:
                self.heard(node)
                self._hang_up(node)
        self._credential = credential

    def heard(self, node: str) -> None:
        self._silent_at.pop(node, None)

    def close_idle(self) -> None:
        if not self._streams and now() - self._used_at > _IDLE_SECONDS:
            for node in list(self._sessions):
                self._hang_up(node)

    async def close(self) -> None:
        self.members = {}
        while self._sessions:
            await self._sessions.popitem()[1].close()
        await self._closing.close()

    async def offers(self, digest: str, claim: Offer | None = None) -> dict[str, Offer]:
        return await self._ask_all("offer", Question(digest, claim), Offer)

    async def exchange(self, record: Repository) -> list[Repository]:
        """Gives this hub's record to those that have one of that repository, and returns theirs."""
        found = await self._ask_all("repository", record, Repository)
        return [each for each in found.values() if (each.format, each.name) == (FORMAT, record.name)]

    async def uses(self) -> list[Use]:
        return list((await self._ask_all("use", None, Use)).values())

    async def report_damage(self, node: str, digest: str) -> None:
        await self._ask(node, "check", Question(digest), Offer)

    async def read(self, node: str, digest: str, offset: int, end: int) -> AsyncIterator[bytes]:
        """Yields a neighbour's bytes, unchecked, for as long as it has or fetches more. Raises one of PEER_ERRORS."""
        self._streams += 1
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                reply = await self._session(node).open(Request("GET", f"{PREFIX}/blobs/{digest}?offset={offset}"))
            with reply:
                chunks = reply.chunks()
                while offset < end:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        chunk = await anext(chunks, b"")
                    if not chunk:
                        return
                    chunk = chunk[: end - offset]
                    offset += len(chunk)
                    yield chunk
        except TimeoutError:
            raise LinkError(f"{node} has sent nothing for {_SILENCE_SECONDS:g}s") from None
        finally:
            self._streams, self._used_at = self._streams - 1, now()

    async def _ask_all(self, route: str, question: object, model: type[T]) -> dict[str, T]:
        """Leaves out the hubs that do not answer, and does not wait for one again that has just failed to."""
        group = choice.group_of(self.node, self.members)
        nodes = [each for each in group if now() - self._silent_at.get(each, -_SKIP_SECONDS) >= _SKIP_SECONDS]
        answers = await asyncio.gather(*(self._ask(each, route, question, model) for each in nodes))
        return {node: answer for node, answer in zip(nodes, answers, strict=True) if answer is not None}

    async def _ask(self, node: str, route: str, question: object, model: type[T]) -> T | None:
        request = Request("POST", f"{PREFIX}/{route}", body=msgspec.json.encode(question))
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                with contextlib.suppress(LinkError):  # the connection may be one that the neighbour has just closed
                    return await self._call(node, request, model)
                return await self._call(node, request, model)
        except (*PEER_ERRORS, TimeoutError) as error:
            log.debug("a neighbour's image mirror did not answer", node=node, error=describe(error))
            if isinstance(error, TimeoutError) and node in self.members:
                self._silent_at[node] = now()
            return None

    async def _call(self, node: str, request: Request, model: type[T]) -> T:
        with await self._session(node).open(request) as reply:
            try:
                return msgspec.json.decode(await reply.read(LARGEST_MESSAGE), type=model)
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                raise WireError(str(error)) from None

    def _session(self, node: str) -> Session:
        port, credential, self._used_at = self.members.get(node), self._credential, now()
        if not (port and credential):
            raise LinkError(f"{node} has left the pool", sent=False)

        def check(tls: ssl.SSLObject) -> None:
            if fingerprint(tls.getpeercert(binary_form=True) or b"") != port.fingerprint:
                raise ValueError("its certificate is not the one that it announced")

        if node not in self._sessions:
            endpoints, own = [Endpoint(port.host, port.port)], credential.key_pair
            route = Route(endpoints, lambda: client_context(None, own, verify=False), False, check)
            self._sessions[node] = Session(route, Timeouts(), self.traffic)
        return self._sessions[node]

    def _hang_up(self, node: str) -> None:
        if session := self._sessions.pop(node, None):
            self._closing.spawn(session.close())
