"""Prepares for somebody who runs kubectl on the node for the first time during an outage."""

from __future__ import annotations

import asyncio
import contextlib

from kubewire.api.options import ReadOptions
from kubewire.api.request_info import parse_request
from kubewire.api.resources import Resource
from kubewire.errors import LinkError
from kubewire.runtime.tasks import now
from kubewire.watchcache.query import Query
from yurthub.authz.authorizer import DelegatingAuthorizer, attributes_of
from yurthub.component import Component, Loops
from yurthub.diskcache.cache import DiskCache
from yurthub.diskcache.keys import NODE, Key, Kind
from yurthub.mirrors.registry import MirrorRegistry
from yurthub.request import caller
from yurthub.upstream.link import Link

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json"
_KEYS = [
    Key(Kind.DOCUMENT, NODE, name=path, form=accept)
    for path, accept in (("/api", _AGGREGATED), ("/apis", _AGGREGATED), ("/version", "application/json"))
]
_WAIT_SECONDS, _LOOK_SECONDS = 2.0, 3600.0


class Prefetcher(Component):
    """Asks the cloud for discovery, and whether the node may list each mirrored resource whole, unless that is known.

    It does nothing on a node whose kubelet does not use the hub.
    """

    def __init__(
        self, cache: DiskCache, authorizer: DelegatingAuthorizer, registry: MirrorRegistry, link: Link
    ) -> None:
        self._cache, self._authorizer, self._registry, self._link = cache, authorizer, registry, link

    def loops(self) -> Loops:
        return {"the caching of discovery": self._run}

    async def _run(self) -> None:
        done: object = None
        while True:
            wanted = set(self._registry.running), now() // _LOOK_SECONDS
            if wanted != done and self._link.healthy and self._cache.object_store.pod_list():
                with contextlib.suppress(LinkError):
                    await self._fetch(wanted[0])
                    done = wanted
            await asyncio.sleep(_WAIT_SECONDS)

    async def _fetch(self, mirrored: set[Resource]) -> None:
        for key in _KEYS:
            if key not in self._cache.store.collections:
                await self._cache.refiller.fetch(caller.NODE, key, final=True)
        for resource in mirrored:
            whole = attributes_of(Query(parse_request("GET", resource.path), ReadOptions(), ""))
            if await self._authorizer.remembers(caller.NODE, whole) is None:
                await self._authorizer.allows(caller.NODE, whole)
