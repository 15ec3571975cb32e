"""The controller that marks Hubs offline as `marks` decides, and deletes those whose Node is gone."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

from coordinator.manager.fleet import marks
from coordinator.manager.fleet.objects import KnownHub
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.state import NODES, ClusterState, KnownNode
from kubewire.errors import ApiError, suppress_codes
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import now
from poolapi.fleet import APPLY, HUBS


class HubMarker(KeyedController):
    """Keeps each Hub true to its Node. A key is their name."""

    name, kind, workers = "hubs", "Hub", 4

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self._heard_since: dict[str, float] = {}
        """By our own clock, because the time in a Node's condition is by the node's."""
        state.nodes.handlers.append(self._node_changed)
        state.hubs.handlers.append(lambda name, old, new: self._queue.add(name))

    def _node_changed(self, name: str, old: KnownNode | None, new: KnownNode | None) -> None:
        if not (new and new.member.heard):
            self._heard_since.pop(name, None)
        elif name not in self._heard_since:
            self._heard_since[name] = now()
        self._queue.add(name)

    def _keys(self) -> Iterable[str]:
        return self._state.hubs.items

    async def _sync(self, key: str) -> None:
        state = self._state
        if not (hub := state.hubs.items.get(key)):
            return
        node = state.nodes.items.get(key)
        if not (node and hub.belongs_to(node.uid)):
            await self._delete_if_orphaned(key, hub)
            return
        at, returned_for = time.time(), now() - max(state.hubs.listed_at, self._heard_since.get(key, now()))
        left = marks.overdue_at(hub, at - returned_for) - at
        mark = marks.wanted_mark(hub, heard=node.member.heard, overdue=left <= 0)
        if mark != hub.mark:
            query, body = {"fieldManager": marks.FIELD_MANAGER, "force": "true"}, marks.marked(key, hub, mark, at)
            state.hubs.absorb(await state.client.call("PATCH", f"{HUBS}/{key}", body, query=query, content_type=APPLY))
            if mark.reason != hub.mark.reason:
                log.info("marked a Hub", hub=key, reason=mark.reason)
        if left > 0:
            self._sync_in(key, left)

    async def _delete_if_orphaned(self, name: str, hub: KnownHub) -> None:
        """Asks the apiserver first: a new node's Hub can reach the cache before its Node does."""
        client = self._state.client
        with suppress_codes(ApiError, 404):
            if hub.belongs_to((await client.call("GET", f"{NODES}/{name}"))["metadata"]["uid"]):
                return
        self._check_may_act()
        only_this = {"preconditions": {"uid": hub.uid, "resourceVersion": hub.version}}
        await client.call("DELETE", f"{HUBS}/{name}", only_this)
        log.info("deleted a Hub whose Node is gone", hub=name)
