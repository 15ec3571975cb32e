"""Serves the site's Leases in a coordinator: the hubs' route, the other coordinators' routes, and kubelet's probes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from coordinator.server.leases.local_etcd import Admission, LocalEtcd
from coordinator.server.leases.member import Application, EtcdMember, Greeting
from coordinator.server.leases.membership import Action
from coordinator.server.leases.table import LeaseTable
from coordinator.server.store import StoreError
from coordinator.server.store.etcd import EtcdStore
from coordinator.server.store.etcd_gateway import EtcdSettings
from kubewire.api.durations import parse_duration
from kubewire.api.request_info import RequestInfo
from kubewire.codec.objects import decode_json, parse_version
from kubewire.errors import MachineError, WireError, bad_request, blaming, forbidden, no_such_path, unavailable
from kubewire.runtime.tasks import TaskOwner
from kubewire.server import web
from kubewire.server.listener import Body, json_reply, listen
from poolapi.client import PoolClient
from poolapi.etcd_roster import Roster
from poolapi.identity import COORDINATOR, NODE, PoolCredential, PoolIdentity
from poolapi.protocol import PREFIX
from poolapi.site_leases import LEASE_BYTES, ROUTE, LeaseWrite

_GREETING, _APPLICATION = f"{ROUTE}/greeting", f"{ROUTE}/members"
_MESSAGE_BYTES = 8 * LEASE_BYTES  # a Lease is escaped as a JSON string
_PEER_SECONDS = 4.0


@dataclass(frozen=True, slots=True)
class OwnEtcdSettings:
    """For a coordinator that has an etcd in its own pod."""

    folder: Path
    roster_file: Path
    port: int
    """etcd's clients use this port, its peers the next, and kubelet the one after that, on loopback."""


class LeaseService:
    """Handles the routes under /pool/v1/site-leases."""

    def __init__(self, table: Callable[[], LeaseTable], member: EtcdMember | None = None) -> None:
        self._table, self._member = table, member

    async def handle(self, request: web.BaseRequest, info: RequestInfo, caller: PoolIdentity) -> web.StreamResponse:
        route, query = info.path.removeprefix(PREFIX), info.query
        if caller.role != (role := NODE if route == ROUTE else COORDINATOR):
            raise forbidden(f"only a {role}'s certificate may use this route")
        try:
            if (info.method, route) == ("GET", ROUTE):
                after, wait = parse_version(query.get("after", "0")), parse_duration(query.get("wait", "0"))
                return json_reply(await self._table().read(query.get("store", ""), after, wait))
            if (info.method, route) == ("PUT", ROUTE):
                return json_reply(await self._table().write(await _message(request, LeaseWrite)))
            if (info.method, route) == ("POST", _GREETING) and self._member:
                return json_reply(await self._member.greet(await _message(request, Roster)))
            if (info.method, route) == ("POST", _APPLICATION) and self._member:
                return json_reply(await self._member.admit(await _message(request, Application)))
        except (WireError, ValueError) as error:
            raise bad_request(str(error)) from None
        except StoreError as error:
            waiting = self._member and self._member.step.action is Action.WAIT and self._member.step.reason
            raise unavailable(f"{waiting} ({error})" if waiting else str(error)) from None
        raise no_such_path()


async def _message(request: web.BaseRequest, model: type) -> Any:
    return decode_json(await Body(request, _MESSAGE_BYTES).whole(), model)


class _Peers:
    """Calls the pool's other coordinators with this one's certificate."""

    def __init__(self, credential: Callable[[], PoolCredential]) -> None:
        self._credential = credential
        self._clients: dict[str, PoolClient] = {}

    async def greet(self, url: str, roster: Roster) -> Greeting:
        for gone in self._clients.keys() - {each.url for each in roster.entries}:
            if client := self._clients.pop(gone, None):
                await client.close()
        return await self._client(url).call("POST", _GREETING, roster, Greeting, _PEER_SECONDS)

    async def apply(self, url: str, application: Application) -> Admission:
        return await self._client(url).call("POST", _APPLICATION, application, Admission, 3 * _PEER_SECONDS)

    def _client(self, url: str) -> PoolClient:
        if url not in self._clients:
            self._clients[url] = PoolClient(url, self._credential())
        self._clients[url].use(self._credential())
        return self._clients[url]

    async def close(self) -> None:
        for each in self._clients.values():
            await each.close()


@asynccontextmanager
async def leases_in_given_etcd(settings: EtcdSettings, pool: str) -> AsyncIterator[LeaseService]:
    """Keeps the Leases in the etcd that holds the pool's store. Nothing is read or written before a hub asks."""
    tables: list[LeaseTable] = []
    async with AsyncExitStack() as stack:

        def table() -> LeaseTable:
            if not tables:
                store, tasks = EtcdStore(settings, f"{pool}:leases"), TaskOwner()
                stack.push_async_callback(store.close)
                stack.push_async_callback(tasks.close)
                tables.append(LeaseTable(store))
                tasks.spawn(tables[0].follow())
            return tables[0]

        yield LeaseService(table)


@asynccontextmanager
async def leases_in_own_etcd(
    settings: OwnEtcdSettings, host: str, credential: Callable[[], PoolCredential]
) -> AsyncIterator[LeaseService]:
    """Keeps the Leases in the etcd of this coordinator's pod, and keeps that a member. Raises ConfigError."""

    def read_roster() -> Roster | None:
        return Roster.parse(settings.roster_file.read_bytes())

    async def probe(request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/prestop":
            await member.hand_over()
            return web.Response(text="ok\n")
        passes = {"/startupz": member.may_start, "/readyz": member.step.action is Action.READY}.get(request.path)
        if passes is None:
            raise no_such_path()
        return web.Response(status=200 if passes else 503, text=f"{member.step.reason}\n")

    etcd, peers, tasks = LocalEtcd(settings.folder, host, settings.port), _Peers(credential), TaskOwner()
    member = EtcdMember(etcd, peers, read_roster)
    async with AsyncExitStack() as stack:
        for closing in (etcd.close, peers.close, tasks.close):
            stack.push_async_callback(closing)
        with blaming(settings.folder, OSError, raises=MachineError):
            await etcd.open()
        local = host if ip_address(host).is_loopback else "127.0.0.1"
        await stack.enter_async_context(listen(probe, local, settings.port + 2, flag="--etcd-port"))
        tasks.spawn(member.run())
        yield LeaseService(member.table, member)
