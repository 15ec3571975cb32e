"""The controller that keeps a Pool object for each pool, with the status that `overview` gives it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from coordinator.manager.fleet import sites
from coordinator.manager.fleet.overview import pool_status
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.rollouts import release_status
from coordinator.manager.state import ClusterState
from kubewire.errors import ApiError, suppress_codes
from poolapi.fleet import API_VERSION, POOLS

_TYPE = {"apiVersion": API_VERSION, "kind": "Pool"}


class PoolKeeper(KeyedController):
    """Creates a Pool with its first node, and deletes it with its last unless it has a spec. It never writes a spec."""

    name, kind, workers = "overview", "Pool", 2

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        sites.on_change(state, self._queue.add)
        state.release_handlers.append(self._queue.add)

    def _keys(self) -> Iterable[str]:
        return [*self._state.members, *self._state.pools.items]

    async def _sync(self, key: str) -> None:
        state, path = self._state, f"{POOLS}/{key}"
        known, nodes = state.pools.items.get(key), sites.site_nodes(state, key)
        if not known:
            if nodes:
                with suppress_codes(ApiError, 409):  # an operator was first, and the informer will say so
                    state.pools.absorb(await state.client.call("POST", POOLS, _TYPE | {"metadata": {"name": key}}))
        elif not (nodes or known.has_spec):
            # The version is what saves a spec that has just been given.
            only_this = {"preconditions": {"uid": known.uid, "resourceVersion": known.version}}
            await state.client.call("DELETE", path, only_this)
        else:
            plan = sites.plan_for(state, key, nodes, sites.config_map_of(state, key))
            release = release_status.overview(nodes, known.terms, state.settings, state.release_reasons.get(key))
            status = pool_status(nodes, plan, known.generation, known.status, time.time(), known.terms, release)
            if status != known.status:
                body = _TYPE | {"metadata": {"name": key, "resourceVersion": known.version}, "status": status}
                state.pools.absorb(await state.client.call("PUT", f"{path}/status", body))
