"""Provides the soak's workload. No visit reuses a name, selector or token, so any that are kept show as growth."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import socket
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp

from kubewire import limits
from lab.api import JSON, PROTOBUF, Api, Reply
from lab.processes import eventually
from lab.rollout import SLICES_PATH, slices_in
from lab.site import Hub

PATIENCE = 300
FILTERED = {"User-Agent": "kube-proxy/v1.34"}
_BETWEEN_VISITS = 2.5
_STAY_SECONDS = 8.0
_BALLAST_BYTES = 120_000
_STEADY = "default"
_MARKS = 64  # more than a round has visits, so no later change hides one that a watcher has lost
_MARKED = ("services", "endpointslices", "secrets")


def _in(namespace: str, resource: str) -> str:
    return slices_in(namespace) if resource == "endpointslices" else f"/api/v1/namespaces/{namespace}/{resource}"


def _objects(name: str, nodes: Sequence[str], annotations: dict[str, str]) -> dict[str, dict[str, Any]]:
    about = {"name": name, "labels": {"kubernetes.io/service-name": name}, "annotations": annotations}
    endpoints = [{"addresses": [f"10.1.0.{number}"], "nodeName": node} for number, node in enumerate(nodes, 1)]
    return {
        "services": {"metadata": about, "spec": {"ports": [{"port": 80}]}},
        "endpointslices": {"metadata": about, "addressType": "IPv4", "endpoints": endpoints},
    }


class Churn:
    """Keeps making visits: short-lived namespaces, each with its own objects, account and clients.

    Each visit also changes some marks, which are long-lived objects that show whether a watcher lost an event.
    """

    def __init__(self, admin: Api, hubs: Sequence[Hub]) -> None:
        self._admin, self._hubs = admin, hubs
        self._nodes = [*(hub.name for hub in hubs), *(f"elsewhere-{number}" for number in range(30))]
        self._numbers = itertools.count(1)
        self.answers: Counter[bool] = Counter()
        """Counts the hubs' answers, by whether they were successes. During a fault many are not."""

    async def prepare(self) -> dict[str, str]:
        """Creates the long-lived objects, and returns the headers of a caller that lasts for the whole soak."""
        role, accounts = {"kind": "ClusterRole", "name": "cluster-admin"}, "system:serviceaccounts"
        binding = {"metadata": {"name": "soak"}, "roleRef": role, "subjects": [{"kind": "Group", "name": accounts}]}
        await self._insist("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
        for resource, body in _objects("ballast", (), {"weight": "x" * _BALLAST_BYTES}).items():
            await self._insist("POST", _in(_STEADY, resource), body)
        for number in range(_MARKS):
            marks = _objects(f"mark-{number}", (), {}) | {"secrets": {"metadata": {"name": f"mark-{number}"}}}
            marks["services"]["spec"]["clusterIP"] = "None"
            for resource in _MARKED:
                await self._insist("POST", _in(_STEADY, resource), marks[resource])
        return await self._new_caller(_STEADY, "steady", 86400)

    async def fill_histories(self) -> None:
        """Overfills the mirrors' event histories, so that at each reading they are full of the same kind of event."""
        for _ in range(limits.HISTORY // _BALLAST_BYTES + 2):
            for resource in ("services", "endpointslices"):
                await self._insist("PATCH", f"{_in(_STEADY, resource)}/ballast", self._change())
            await asyncio.sleep(0.02)

    @contextlib.asynccontextmanager
    async def going_on(self) -> AsyncIterator[None]:
        """Makes visits while the block runs. It then waits for them all, so that each leaves only its marks behind."""
        over = asyncio.Event()

        async def begin_visits() -> None:
            while not over.is_set():
                visits.create_task(self._visit(next(self._numbers)))
                await asyncio.sleep(_BETWEEN_VISITS)

        async with asyncio.TaskGroup() as visits:
            visits.create_task(begin_visits())
            yield
            over.set()

    async def _visit(self, number: int) -> None:
        """Creates a namespace with its objects and account, uses them through one hub, and deletes it all."""
        name, hub = f"visit-{number}", self._hubs[number % len(self._hubs)]
        namespace = f"/api/v1/namespaces/{name}"
        await self._insist("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        caller = await self._new_caller(name, name, 600)
        topology = ("openyurt.io/nodepool", "kubernetes.io/hostname")[number % 2]
        made = _objects(name, self._nodes, {"openyurt.io/topologyKeys": topology})
        made |= {each: {"metadata": {"name": name}} for each in ("configmaps", "secrets")}
        for resource in _MARKED:
            await self._insist("PATCH", f"{_in(_STEADY, resource)}/mark-{number % _MARKS}", self._change())
        try:
            async with asyncio.timeout(5 * _STAY_SECONDS):
                await self._use(hub, name, made, caller | {"Accept": (JSON, PROTOBUF)[number // 2 % 2]})
        except (aiohttp.ClientError, TimeoutError):
            self.answers[False] += 1
        for resource in (*made, "serviceaccounts"):
            await self._insist("DELETE", f"{_in(name, resource)}/{name}")
        await self._insist("DELETE", namespace)
        await self._insist("PUT", f"{namespace}/finalize", {"metadata": {"name": name}})  # as its controller would

    async def _use(self, hub: Hub, name: str, made: dict[str, dict[str, Any]], caller: dict[str, str]) -> None:
        async def ask(method: str, target: str, body: Any = None, headers: dict[str, str] = caller) -> None:
            self.answers[(await hub.api.call(method, target, body, headers)).status < 300] += 1

        selector = f"labelSelector=turn!%3D{name}"
        async with contextlib.AsyncExitStack() as clients:
            for resource, body in made.items():
                await ask("POST", _in(name, resource), body)
                await ask("GET", f"{_in(name, resource)}/{name}")
                await ask("GET", f"{_in(name, resource)}?{selector}", headers=caller | FILTERED)
                watch = f"{_in(name, resource)}?watch=true&{selector}"
                response = await hub.api.open("GET", watch, headers=caller | FILTERED)
                clients.callback(response.close)
                self.answers[response.status == 200] += 1
            await ask("GET", f"{SLICES_PATH}?resourceVersion=0&{selector}", headers=FILTERED)
            # One never reads what it asked for, and one never finishes asking.
            for sent in (f"GET {SLICES_PATH}?watch=true HTTP/1.1\r\nHost: hub\r\n\r\n", "GET /api/v1/serv"):
                stalled = clients.enter_context(socket.socket())
                stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                stalled.connect(("127.0.0.1", hub.proxy_port))
                stalled.send(sent.encode())
            for resource in made:
                await asyncio.sleep(_STAY_SECONDS / len(made))
                await ask("PATCH", f"{_in(name, resource)}/{name}", self._change())

    def _change(self) -> dict[str, Any]:
        return {"metadata": {"labels": {"turn": str(next(self._numbers))}}}

    async def _new_caller(self, namespace: str, name: str, seconds: int) -> dict[str, str]:
        accounts = _in(namespace, "serviceaccounts")
        await self._insist("POST", accounts, {"metadata": {"name": name}})
        issued = await self._insist("POST", f"{accounts}/{name}/token", {"spec": {"expirationSeconds": seconds}})
        return {"Authorization": f"Bearer {issued.checked().json['status']['token']}"}

    async def _insist(self, method: str, target: str, body: Any = None) -> Reply:
        """Retries a write through a restart of the apiserver, which may have carried out an earlier try."""

        async def taken() -> Reply | None:
            reply = await self._admin.call(method, target, body)
            return reply if reply.status in (200, 201, 202, 409 if method == "POST" else 404) else None

        reply: Reply = await eventually(taken, f"the apiserver to take {method} {target}", PATIENCE)
        return reply
