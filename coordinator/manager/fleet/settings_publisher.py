"""The controller that writes the settings' key of each pool's ConfigMap, as `turns` decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from urllib.parse import quote

from coordinator.manager.fleet import sites
from coordinator.manager.fleet.turns import Plan
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.state import NODES, ClusterState
from kubewire.client.rest import Object
from kubewire.errors import ApiError, suppress_codes
from kubewire.runtime.logs import log
from poolapi.fleet import HUBS, POOLS
from poolapi.pool_settings import KEY


class SettingsPublisher(KeyedController):
    """Rolls settings out to each pool. The caches only say when to look: each write rests on objects read afresh."""

    name, kind, workers = "settings", "the settings of pool", 4

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        sites.on_change(state, self._queue.add)

    def _keys(self) -> Iterable[str]:
        return self._state.members

    async def _sync(self, key: str) -> None:
        state = self._state
        held = sites.config_map_of(state, key)
        if not (held and key in state.pools.items and self._change(key, held)):
            return
        await self._read_afresh(key, held)
        self._check_may_act()
        if change := self._change(key, held):
            plan, data = change
            await state.config_maps.replace(held, {"metadata": held["metadata"], "data": data})
            revision, turn = (plan.rollout.revision, plan.rollout.turn) if plan.rollout else ("", "")
            log.info("published a pool's settings", pool=key, revision=revision, turn=turn, reason=plan.reason)

    def _change(self, pool: str, held: Object) -> tuple[Plan, dict[str, str]] | None:
        """Returns the plan and the ConfigMap's new data, or None if there is nothing to write."""
        if not (nodes := sites.site_nodes(self._state, pool)):
            return None
        plan, before = sites.plan_for(self._state, pool, nodes, held), held.get("data") or {}
        data = {name: text for name, text in before.items() if name != KEY}
        if plan.rollout:
            data[KEY] = str(plan.rollout)
        return None if data == before else (plan, data)

    async def _read_afresh(self, pool: str, held: Object) -> None:
        """Brings the caches up to now for this pool. Raises a 404 if they hold something that is gone."""
        state = self._state
        await state.read_settings()
        state.pools.absorb(await state.client.call("GET", f"{POOLS}/{pool}"))
        published = sites.published_in(held)
        if published and published.turn and state.pool_of(published.turn) != pool:
            with suppress_codes(ApiError, 404):  # the last leader may have known a node that we do not know yet
                state.nodes.absorb(await state.client.call("GET", f"{NODES}/{quote(published.turn, safe='')}"))
        for name in sorted(state.members.get(pool, ())):
            try:
                state.hubs.absorb(await state.client.call("GET", f"{HUBS}/{name}"))
            except ApiError as error:
                if error.code != 404 or name in state.hubs.items:
                    raise
