"""Keeps the annotation by which egress proxies know that this node is reached through its tunnel."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from kubewire.api.resources import NODES
from kubewire.client.rest import OBJECT_METADATA
from kubewire.errors import PEER_ERRORS, describe
from kubewire.runtime.tasks import Backoff, Signal
from poolapi.tunnel.names import ANNOTATION
from yurthub.upstream.client import CloudClient
from yurthub.upstream.informers import NodeInformer
from yurthub.upstream.link import Link


class NodeAnnotation:
    """Writes only when the tunnel is turned on or off, since each change of a Node goes to every site's CNI."""

    def __init__(self, name: str, cloud: CloudClient, link: Link, node: NodeInformer) -> None:
        self._path, self._cloud, self._link, self._node = f"{NODES.path}/{name}", cloud, link, node
        self.problem = ""

    async def keep(self, wanted: Callable[[], bool | None], changed: Signal) -> None:
        """`wanted` says whether the Node should have the annotation, or None to leave it as it is."""

        def differs() -> bool:
            if not (node := self._node.only):
                return False
            return wanted() not in (None, (node["metadata"].get("annotations") or {}).get(ANNOTATION) == "true")

        backoff = Backoff(1, 600)  # also after a success, in case something else keeps undoing it
        while True:
            if not differs():
                self.problem = ""
            if not await changed.until(lambda: differs() and self._link.healthy, backoff.ceiling):
                backoff.reset()
                continue
            patch = {"metadata": {"annotations": {ANNOTATION: "true" if wanted() else None}}}
            try:
                await self._cloud.call("PATCH", self._path, patch, accept=OBJECT_METADATA)
                self.problem = ""
            except PEER_ERRORS as error:
                self.problem = f"cannot change the Node's annotation {ANNOTATION}: {describe(error)}"
            await asyncio.sleep(backoff.delay())
