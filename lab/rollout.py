"""Provides the standard workload: 1,000 EndpointSlices, then 1,000 updates that each replace one endpoint."""

from __future__ import annotations

import asyncio
import random
import uuid
from collections.abc import Callable
from typing import Any

from lab.api import PROTOBUF, Api

SLICES = "discovery.k8s.io/v1/endpointslices"
SLICES_PATH = f"/apis/{SLICES}"
_WRITERS = 8


def slices_in(namespace: str) -> str:
    return f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"


class Rollout:
    """Creates large and small EndpointSlices from a seed, and updates the large ones as a rolling update would."""

    def __init__(
        self, api: Api, namespace: str = "rollout", *, large: int = 10, small: int = 990, seed: int = 1
    ) -> None:
        self._api, self.namespace, self.path = api, namespace, slices_in(namespace)
        self._random = random.Random(seed)
        self._pods = self._updates = 0
        self._large = large
        self._slices = [self._slice(index, 100 if index < large else 10) for index in range(large + small)]

    def _endpoint(self, service: str) -> dict[str, Any]:
        self._pods += 1
        pod = {
            "kind": "Pod",
            "namespace": self.namespace,
            "name": f"{service}-{self._random.getrandbits(40):010x}-{self._random.getrandbits(20):05x}",
            "uid": str(uuid.UUID(int=self._random.getrandbits(128), version=4)),
        }
        return {
            "addresses": [f"10.{self._pods // 62500 + 1}.{self._pods // 250 % 250}.{self._pods % 250 + 1}"],
            "conditions": {"ready": True, "serving": True, "terminating": False},
            "nodeName": f"edge-node-{self._random.randrange(100):03d}",
            "targetRef": pod,
        }

    def _slice(self, index: int, endpoints: int) -> dict[str, Any]:
        service = f"svc-{index:04d}"
        return {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": "http", "port": 8080, "protocol": "TCP"}],
            "endpoints": [self._endpoint(service) for _ in range(endpoints)],
        }

    async def create(self, progress: Callable[[int], None] = lambda _: None) -> None:
        """Creates the slices. The namespace must exist."""
        waiting, done = list(reversed(self._slices)), 0

        async def writer() -> None:
            nonlocal done
            while waiting:
                await self._write("POST", self.path, waiting.pop())
                done += 1
                progress(done)

        await asyncio.gather(*(writer() for _ in range(_WRITERS)))

    async def update(self, count: int = 1000, progress: Callable[[int], None] = lambda _: None) -> None:
        """Replaces `count` endpoints one at a time, round-robin over the large slices."""
        for done in range(1, count + 1):
            turn, index = divmod(self._updates, self._large)
            self._updates += 1
            body = self._slices[index]
            name = body["metadata"]["name"]
            body["endpoints"][turn % 100] = self._endpoint(name)
            await self._write("PUT", f"{self.path}/{name}", body)
            progress(done)

    async def _write(self, method: str, target: str, body: dict[str, Any]) -> None:
        (await self._api.call(method, target, body, {"Accept": PROTOBUF})).checked()
