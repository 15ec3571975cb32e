"""What the two controllers of rollouts share: when they look, their fresh reads, and the pods that pull images."""

from __future__ import annotations

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeVar

from coordinator.manager.controller import is_lost_race
from coordinator.manager.fleet.objects import KnownPool
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.rollouts.model import NO_PULL, Plan, Pull
from coordinator.manager.rollouts.pull_pods import PullPod
from coordinator.manager.rollouts.terms import NO_TERMS, Terms
from coordinator.manager.state import NODES, ClusterState
from kubewire.client.rest import Object
from kubewire.errors import ApiError
from kubewire.reflector.informer import Collection, Informer
from kubewire.runtime.tasks import now
from poolapi.fleet import POOLS
from poolapi.releases import PULL_FOR

T = TypeVar("T")

_SOONEST, _LATEST = 0.5, 30.0
_REST_FOR_EACH_SECOND = 10
_NEW_PULL_AFTER = 60.0
_LONGEST_REFUSAL = 400


def pods_in(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods"


class RolloutController(KeyedController):
    """Keeps no cache of pods. It lists a rollout's own while that is under way, and less often the less happens."""

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self._rests_until: dict[str, float] = {}
        self._last_news: dict[str, tuple[object, float]] = {}
        self._refusals: dict[str, dict[str, str]] = {}
        """By key and by node, why the apiserver refused the last pod. It is only for messages."""
        state.nodes.handlers.append(lambda name, old, new: self._fleet_changed())
        state.pools.handlers.append(self._pool_changed)

    @abstractmethod
    def _fleet_changed(self) -> None:
        """Queues the keys that a change of a Node, or of a Pool's terms, may concern."""

    @abstractmethod
    async def _step(self, key: str) -> list[Plan]:
        """Makes and carries out the key's plans. Raises as `_sync` does."""

    def _pool_changed(self, name: str, old: KnownPool | None, new: KnownPool | None) -> None:
        if (old and old.terms) != (new and new.terms):
            self._fleet_changed()

    async def _sync(self, key: str) -> None:
        if (rest := self._rests_until.get(key, 0) - now()) > 0:
            return self._sync_in(key, rest)
        self._rests_until.pop(key, None)
        began = time.process_time()
        if not (plans := await self._step(key)):
            self._last_news.pop(key, None)
            self._refusals.pop(key, None)
            return None
        # A large rollout always has news, and must leave the other controllers their time.
        self._rests_until[key] = now() + min(_REST_FOR_EACH_SECOND * (time.process_time() - began), _LATEST)
        news = [(each.record, each.progress.reason.word, each.progress.updated) for each in plans]
        if self._last_news.get(key, (None, 0))[0] != news:
            self._last_news[key] = news, now()
        pause = min(_SOONEST + (now() - self._last_news[key][1]) / 4, _LATEST)
        due = min(each.due for each in plans) - time.time()
        return self._sync_in(key, min(due, pause if any(each.is_active for each in plans) else math.inf))

    def _terms(self, pool: str) -> Terms:
        known = self._state.pools.items.get(pool)
        return known.terms if known else NO_TERMS

    async def _list(self, where: Collection, keep: Callable[[Object], T]) -> dict[str, T]:
        """Lists what the apiserver has now, in pages. The keys are names."""
        informer = Informer(where.path, self._state.client, lambda: where, keep)
        await informer.load()
        return {key.rpartition("/")[2]: value for key, value in informer.items.items()}

    async def _refresh(self, where: Collection, absorb: Callable[[Object], None]) -> None:
        """Brings a shared cache up to now, but for deletions."""
        await self._list(where, absorb)

    async def _confirmed(self, make: Callable[[], list[Plan]]) -> list[Plan]:
        """Returns plans that replace only on nodes whose Node and Pool were read afresh."""
        state, read = self._state, set[str]()
        while True:
            plans = make()
            if not (unread := {name for plan in plans for name in plan.replace} - read):
                return plans
            if not read:
                await self._refresh(Collection(POOLS), state.pools.absorb)
            for name in sorted(unread):
                state.nodes.absorb(await state.client.call("GET", f"{NODES}/{name}"))
            read |= unread

    async def _pull_pods(self, namespace: str, rollout: str) -> dict[str, PullPod]:
        return await self._list(Collection(pods_in(namespace), labels=f"{PULL_FOR}={rollout}"), PullPod.of)

    def _pull_of(self, key: str, node: str, pod: PullPod | None) -> Pull:
        refusal = self._refusals.get(key, {}).get(node)
        return pod.pull if pod else Pull(problem=refusal) if refusal else NO_PULL

    async def _create(self, key: str, namespace: str, *attempts: Object) -> bool:
        """Creates the first form of a pod that admission takes. If it takes none, keeps why and returns False."""
        node, refusals = attempts[0]["spec"]["nodeName"], self._refusals.setdefault(key, {})
        for attempt in attempts:
            self._check_may_act()
            try:
                await self._state.client.call("POST", pods_in(namespace), attempt)
            except ApiError as error:
                if error.code in (400, 403, 422):
                    refusals[node] = f"its pod was refused: {error}"[:_LONGEST_REFUSAL]
                    continue
                if error.code != 409:
                    raise
            refusals.pop(node, None)
            return True
        return False

    async def _delete(self, namespace: str, name: str, uid: str) -> None:
        self._check_may_act()
        try:
            await self._state.client.call("DELETE", f"{pods_in(namespace)}/{name}", {"preconditions": {"uid": uid}})
        except ApiError as error:
            if not is_lost_race(error):
                raise

    async def _delete_spent(self, namespace: str, pods: Mapping[str, PullPod], wanted: set[str]) -> None:
        for name, pod in pods.items():
            tries_again = pod.gave_up and time.time() >= pod.created + _NEW_PULL_AFTER
            if not pod.leaving and (tries_again or name not in wanted):
                await self._delete(namespace, name, pod.uid)
