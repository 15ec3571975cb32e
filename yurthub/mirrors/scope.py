"""Tracks which resources are pool-scope."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from kubewire.api.resources import NODES, Resource
from kubewire.codec.objects import decode_json
from kubewire.errors import PEER_ERRORS, ApiError, WireError
from kubewire.mirror import Mirror
from kubewire.reflector.apiserver_source import ApiserverSource
from kubewire.reflector.listwatch import run_forever
from kubewire.reflector.reflector import Reflector
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Backoff, first_of
from poolapi.protocol import MOST_RESOURCES
from yurthub.component import Component, Loops
from yurthub.config import Settings, pool_scope_resource
from yurthub.config.values import DEFAULT_POOL_SCOPE
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.store import CacheStore
from yurthub.identity.component import NodeIdentity
from yurthub.upstream.client import CloudClient

NODE_POOLS = Resource("apps.openyurt.io", "v1beta2", "nodepools")
_LONGEST_PAUSE = 60.0
_LONGEST_PAUSE_WITHOUT = 300.0  # most clusters never have NodePools, and each look costs the link


class _Named(msgspec.Struct):
    group: str = ""
    version: str = ""
    resource: str = ""


class _Spec(msgspec.Struct, rename="camel"):
    pool_scope_metadata: list[_Named] | None = None


class _NodePool(msgspec.Struct):
    spec: _Spec | None = None


def _key(pool: str) -> Key:
    return Key(Kind.STATE, HUB, name=f"scope of {pool}")


class PoolScope(Component):
    """The set of pool-scope resources: those of --pool-scope-resources, and those that the pool's NodePool names."""

    def __init__(self, settings: Settings, cloud: CloudClient, store: CacheStore, identity: NodeIdentity) -> None:
        """Starts with the resources that the NodePool named when it was last read."""
        self._fixed = self.resources = settings.pool_scope_resources
        self.optional = (NODES,) if self._fixed == DEFAULT_POOL_SCOPE else ()
        """The resources that nobody has asked to share, and that an earlier chart may not grant."""
        self._identity, self._cloud, self._store = identity, cloud, store
        self.problem = ""
        self.on_change: list[Callable[[], None]] = []
        self._recall(identity.pool or "")

    def loops(self) -> Loops:
        return {"the pool's scope": self._follow_pools}

    def _recall(self, pool: str) -> None:
        saved = self._store.collections.get(_key(pool))
        self._set(pool, [Resource.parse(each) for each in saved.about.decode().split()] if saved else [], [])

    async def _follow_pools(self) -> None:
        identity = self._identity
        while True:
            pool = identity.pool
            moved = identity.changed.until(lambda: identity.pool != pool)  # noqa: B023
            await first_of(moved, *([self._follow(pool)] if pool else []))
            self._recall(identity.pool or "")

    def status(self) -> dict[str, Any]:
        return {"poolScope": list(map(str, self.resources))}

    def problems(self) -> Iterable[str]:
        return [self.problem]

    def __contains__(self, resource: object) -> bool:
        return resource in self.resources

    async def _follow(self, pool: str) -> None:
        """Watches the NodePool, which a cluster need not have. While it cannot be read, the set stays as it was."""

        def take() -> None:
            if reflector.live:  # so that a replay of old changes does not start and stop mirrors
                self._take(mirror, pool)

        async def attempt() -> None:
            backoff.ceiling = _LONGEST_PAUSE
            try:
                await source.feed(reflector, self._cloud.until_ready if self.resources != self._fixed else None)
            except PEER_ERRORS as error:
                log.debug("the NodePool cannot be read", error=str(error))
                if isinstance(error, ApiError) and error.code == 403:
                    self._report(f"NodePool {pool} cannot be read: {error}")
                elif isinstance(error, ApiError) and error.code == 404:
                    self._set(pool, [], [])
                    backoff.ceiling = _LONGEST_PAUSE_WITHOUT
                raise

        mirror, backoff = Mirror(take), Backoff(0.5, _LONGEST_PAUSE)
        reflector = Reflector(NODE_POOLS, mirror, take, only_name=pool)
        source = ApiserverSource(self._cloud, NODE_POOLS)
        await run_forever(attempt, backoff, steady_seconds=_LONGEST_PAUSE)

    def _take(self, mirror: Mirror, pool: str) -> None:
        entry, named, refusals = mirror.get(pool), [], []
        try:
            spec = decode_json(entry.raw, _NodePool).spec if entry else None
        except WireError as error:
            self._report(f"NodePool {pool}: {error}")
            return
        for each in (spec and spec.pool_scope_metadata) or ():
            try:
                named.append(pool_scope_resource(f"{each.group}/{each.version}/{each.resource}"))
            except ValueError as error:
                refusals.append(f"NodePool {pool}: {error}")
        self._set(pool, named, refusals)

    def _set(self, pool: str, named: list[Resource], refusals: list[str]) -> None:
        if named:
            self._store.replace(_key(pool), " ".join(map(str, named[:MOST_RESOURCES])).encode(), 0, {})
        else:
            self._store.drop(_key(pool))
        resources = tuple(dict.fromkeys([*self._fixed, *named]))
        if len(resources) > MOST_RESOURCES:
            refusals.insert(0, f"only the first {MOST_RESOURCES} pool-scope resources are shared")
        self._report(refusals[0] if refusals else "")
        if resources[:MOST_RESOURCES] != self.resources:
            self.resources = resources[:MOST_RESOURCES]
            log.info("the pool-scope resources have changed", resources=",".join(map(str, self.resources)))
            for changed in self.on_change:
                changed()

    def _report(self, problem: str) -> None:
        if problem and problem != self.problem:
            log.warning("the NodePool is not followed in full", error=problem)
        self.problem = problem
