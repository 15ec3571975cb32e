"""The controller that rolls out each DaemonSet that asks for it."""

from __future__ import annotations

import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from coordinator.manager.node_conditions import STRATEGIC_MERGE
from coordinator.manager.rollouts import daemon_sets, model, ota_marks, planner, pull_pods
from coordinator.manager.rollouts.controller import RolloutController, pods_in
from coordinator.manager.rollouts.daemon_sets import RECORD, STATUS, STRATEGY, DaemonPod, KnownDaemonSet, annotations_of
from coordinator.manager.rollouts.model import Plan, Progress, Reason, Site, Target
from coordinator.manager.rollouts.pull_pods import PullPod
from coordinator.manager.rollouts.record import Record
from coordinator.manager.rollouts.terms import RETRY, wave_in_words
from coordinator.manager.state import ClusterState
from kubewire.client.rest import Object
from kubewire.errors import ApiError, WireError, conflict, suppress_codes
from kubewire.reflector.informer import Collection, Informer, whole_object
from kubewire.runtime.clock import rfc3339
from kubewire.runtime.logs import log
from kubewire.runtime.program import printable
from kubewire.runtime.tasks import first_of

_APPS = "/apis/apps/v1"
_JSON_PATCH = "application/json-patch+json"
_WIDTH = 120  # `kubectl describe` cuts an annotation's longer lines


@dataclass(frozen=True)
class _Seen:
    """One DaemonSet with its pods, as the apiserver had them a moment ago."""

    key: str
    daemon_set: Object
    pods: dict[str, list[DaemonPod]]
    """By node."""
    pulls: dict[str, PullPod]

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    def pull_name(self, node: str, revision: str) -> str:
        return pull_pods.name_for(self.daemon_set["metadata"]["name"], self.pods[node][0].uid, revision)


class DaemonSetRollouts(RolloutController):
    """A key is a DaemonSet's `namespace/name`. It replaces a pod by deleting it, and Kubernetes makes the new one."""

    name, kind, workers = "rollouts", "DaemonSet", 2

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, lambda: may_act() and state.settings.rollouts.daemon_sets and self._informer.live)
        self._start_over()

    def _start_over(self) -> None:
        where = Collection(f"{_APPS}/daemonsets")
        self._informer = Informer("DaemonSets", self._state.client, lambda: where, KnownDaemonSet.of)
        self._informer.handlers.append(self._daemon_set_changed)
        self._informer.on_state = self._state.note_change
        self._complete: dict[str, object] = {}
        """What each DaemonSet asked for when its rollout was complete. Until that changes, no pod of it is read."""
        self.progress: dict[str, Progress] = {}

    @property
    def problems(self) -> list[str]:
        return [*filter(None, [self._informer.problem]), *super().problems]

    async def follow(self) -> None:
        """Runs the informer of DaemonSets while the chart gives the right to."""
        state = self._state
        while True:
            await state.changed.until(lambda: state.settings.rollouts.daemon_sets)
            await first_of(self._informer.run(), state.changed.until(lambda: not state.settings.rollouts.daemon_sets))
            self._start_over()

    def _keys(self) -> Iterable[str]:
        return [key for key, each in self._informer.items.items() if each.concerns_us]

    def _daemon_set_changed(self, key: str, old: KnownDaemonSet | None, new: KnownDaemonSet | None) -> None:
        if new and new.concerns_us:
            self._queue.add(key)
        else:
            self.progress.pop(key, None)
            self._complete.pop(key, None)
            if old and old.concerns_us:
                self._queue.add(key)

    def _fleet_changed(self) -> None:
        for key in self.progress.keys() - self._complete.keys():
            self._queue.add(key)

    async def _step(self, key: str) -> list[Plan]:
        known = self._informer.items.get(key)
        if not (known and known.concerns_us) or (known.is_updated and self._complete.get(key) == known.asked):
            return []
        self._complete.pop(key, None)
        daemon_set = await self._state.client.call("GET", self._path(key))
        annotations = annotations_of(daemon_set)
        if "deletionTimestamp" in daemon_set["metadata"]:
            return []
        if STRATEGY not in annotations:
            await self._let_go(await self._read(key, daemon_set))
            return []
        try:
            rules = daemon_sets.rules_of(daemon_set, self._state.settings.rollouts)
            before = _record_in(annotations)
        except ValueError as error:
            await self._mark(await self._read(key, daemon_set), {})
            await self._show(key, daemon_set, Progress(Reason(model.INVALID, str(error))), annotations.get(RECORD))
            return []
        where = Collection(self._path(key, "controllerrevisions"), labels=daemon_sets.selector_of(daemon_set))
        if not (revision := daemon_sets.current_hash(daemon_set, (await self._list(where, whole_object)).values())):
            return []  # its observedGeneration will change
        seen, retry = await self._read(key, daemon_set), annotations.get(RETRY, "")
        (plan,) = await self._confirmed(
            lambda: [planner.plan(revision, retry, before, self._sites(seen, revision, before), rules, time.time())]
        )
        await self._show(key, daemon_set, plan.progress, str(plan.record), confirm=bool(plan.replace))
        await self._carry_out(seen, plan, offers=rules.on_request)
        if plan.progress.reason.word == model.COMPLETE and not seen.pulls:
            self._complete[key] = KnownDaemonSet.of(daemon_set).asked
        return [plan]

    def _path(self, key: str, others: str = "") -> str:
        namespace, _, name = key.partition("/")
        return f"{_APPS}/namespaces/{namespace}/{others or f'daemonsets/{name}'}"

    async def _read(self, key: str, daemon_set: Object) -> _Seen:
        namespace, uid, by_node = daemon_set["metadata"]["namespace"], daemon_set["metadata"]["uid"], defaultdict(list)
        pulls = await self._pull_pods(namespace, uid)
        where = Collection(pods_in(namespace), labels=daemon_sets.selector_of(daemon_set))
        for pod in (await self._list(where, DaemonPod.of)).values():
            if pod.owner == uid and pod.node:
                by_node[pod.node].append(pod)
        return _Seen(key, daemon_set, dict(by_node), pulls)

    def _sites(self, seen: _Seen, revision: str, before: Record | None) -> list[Site]:
        state, by_pool = self._state, defaultdict[str, list[Target]](list)
        turns, ours = (before.turns, {*before.turns, *before.failed, *before.mend}) if before else ({}, set())
        # A node has no pod for a moment in its turn. It has none for good if the template no longer selects it.
        lacks_pods = daemon_sets.lacks_pods(seen.daemon_set, len(seen.pods))
        for name in sorted({*seen.pods, *(turns if lacks_pods else ())} & state.nodes.items.keys()):
            node, pods = state.nodes.items[name], seen.pods.get(name, [])
            # A Node that is not Ready is skipped, unless the rollout may be why.
            online = node.member.heard and (node.ready or name in ours)
            updated = bool(pods) and pods[0].is_updated(seen.daemon_set, revision)
            pull = self._pull_of(seen.key, name, seen.pulls.get(seen.pull_name(name, revision)) if pods else None)
            by_pool[state.pool_of(name)].append(
                daemon_sets.target(name, pods, online=online, updated=updated, pull=pull)
            )
        alone = [Site(f"node/{each.name}", [each], is_pool=False) for each in by_pool.pop("", ())]
        return [*(Site(pool, nodes, self._terms(pool)) for pool, nodes in by_pool.items()), *alone]

    async def _carry_out(self, seen: _Seen, plan: Plan, *, offers: bool) -> None:
        revision, workload = plan.record.revision, seen.daemon_set["spec"]["template"]["spec"]
        for node in plan.replace:
            pod = seen.pods[node][0]
            await self._delete(seen.namespace, pod.name, pod.uid)
            log.info("deleted a pod, for its new version", pod=f"{seen.namespace}/{pod.name}", node=node)
        marks = {}
        for node in plan.offered if offers else ():
            pull = self._pull_of(seen.key, node, seen.pulls.get(seen.pull_name(node, revision)))
            marks[node] = ota_marks.offer(revision, pull)
        await self._mark(seen, marks)
        old = (node for node, pods in seen.pods.items() if not pods[0].is_updated(seen.daemon_set, revision))
        await self._delete_spent(seen.namespace, seen.pulls, {seen.pull_name(node, revision) for node in old})
        for node in plan.pull:
            # With a controller of its own, no DaemonSet adopts it. It also goes when the pod that it is for does.
            pod, uid = seen.pods[node][0], seen.daemon_set["metadata"]["uid"]
            owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid, "controller": True}
            wanted = pull_pods.pull_pod(seen.pull_name(node, revision), uid, node, workload, owner)
            attempts = pull_pods.attempts(wanted, workload, has_pull_secrets=pod.has_pull_secrets)
            if not await self._create(seen.key, seen.namespace, *attempts):
                break  # the others are in the same namespace

    async def _mark(self, seen: _Seen, marks: Mapping[str, ota_marks.Marks]) -> None:
        for node, pods in seen.pods.items():
            if (pod := pods[0]).marks != (wanted := marks.get(node, ())) and not pod.leaving:
                self._check_may_act()
                path, patch = (
                    f"{pods_in(seen.namespace)}/{pod.name}/status",
                    ota_marks.patch(pod.uid, wanted, time.time()),
                )
                with suppress_codes(ApiError, 404):
                    await self._state.client.call("PATCH", path, patch, content_type=STRATEGIC_MERGE)

    async def _let_go(self, seen: _Seen) -> None:
        """Removes all that the manager has added for a DaemonSet that no longer asks."""
        await self._mark(seen, {})
        await self._delete_spent(seen.namespace, seen.pulls, set())
        await self._annotate(seen.key, seen.daemon_set, {RECORD: None, STATUS: None})

    async def _show(
        self, key: str, daemon_set: Object, progress: Progress, record: str | None, *, confirm: bool = False
    ) -> None:
        """Stores the record and the status. With `confirm`, it makes the request even if they are as they were."""
        held, text = annotations_of(daemon_set), _in_words(progress)
        if confirm or (held.get(RECORD), held.get(STATUS)) != (record, text):
            await self._annotate(key, daemon_set, {RECORD: record, STATUS: text})
        if key in self._informer.items:
            self.progress[key] = progress
        if _is_news(held.get(STATUS, ""), text):
            log.info("a rollout has moved on", daemon_set=key, reason=progress.reason.word, why=progress.reason.message)
            events = f"/api/v1/namespaces/{daemon_set['metadata']['namespace']}/events"
            with suppress_codes(ApiError, 403, 429):  # a quota on Events must not hold up the rollout
                await self._state.client.call("POST", events, _event(daemon_set, progress.reason.word, text))

    async def _annotate(self, key: str, daemon_set: Object, wanted: Mapping[str, str | None]) -> None:
        """Writes only over the template and the record that were read. Kubernetes' counts may have changed since."""

        def path(name: str) -> str:
            return f"/metadata/annotations/{name.replace('/', '~1')}"

        metadata, held = daemon_set["metadata"], annotations_of(daemon_set)
        same = ("uid", "generation") if RECORD in held else ("resourceVersion",)
        steps = [{"op": "test", "path": f"/metadata/{each}", "value": metadata[each]} for each in same]
        steps += [{"op": "test", "path": path(it), "value": held[it]} for it in (RECORD, STRATEGY) if it in held]
        steps += [{"op": "add", "path": path(it), "value": text} for it, text in wanted.items() if text is not None]
        steps += [{"op": "remove", "path": path(it)} for it, text in wanted.items() if text is None and it in held]
        self._check_may_act()
        try:
            await self._state.client.call("PATCH", f"{self._path(key)}/status", steps, content_type=_JSON_PATCH)
        except ApiError as error:
            # A test that fails and a refusal by admission have the same code.
            now = await self._state.client.call("GET", self._path(key)) if error.code == 422 else daemon_set
            if now["metadata"]["resourceVersion"] != metadata["resourceVersion"]:
                raise conflict("the DaemonSet has changed") from None
            raise


def _record_in(annotations: Mapping[str, str]) -> Record | None:
    """Raises ValueError."""
    try:
        return Record.parse(annotations[RECORD]) if RECORD in annotations else None
    except WireError as error:
        raise ValueError(f"the annotation {RECORD} cannot be read ({error}); remove it to begin again") from None


def _in_words(progress: Progress) -> str:
    word, message = progress.reason
    wave = "" if word in (model.COMPLETE, model.INVALID) else f" in {wave_in_words(progress.wave)}"
    counts = f": {progress.updated} of {progress.nodes} nodes updated" if progress.nodes else ""
    return "\n".join([f"{word}{wave}{counts}", *textwrap.wrap(printable(message), _WIDTH, break_on_hyphens=False)])


def _is_news(before: str, text: str) -> bool:
    """Whether it is worth an Event: a new wave, or a reason that lasts. The steps from node to node are not."""

    def gist(status: str) -> tuple[str, str]:
        word, _, wave = status.partition("\n")[0].partition(":")[0].partition(" ")
        return "" if word in (model.PROGRESSING, model.PULLING, model.SOAKING, model.FOR_NODES) else word, wave

    return gist(before) != gist(text)


def _event(daemon_set: Object, reason: str, text: str) -> Object:
    metadata, at = daemon_set["metadata"], rfc3339(time.time())
    about = {key: metadata[key] for key in ("namespace", "name", "uid")}
    return {
        "metadata": {"generateName": f"{metadata['name'][:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": "apps/v1", "kind": "DaemonSet"} | about,
        "type": "Warning" if reason in model.NEED_ATTENTION else "Normal",
        "reason": reason,
        "message": text.replace("\n", "; ", 1).replace("\n", " "),
        "source": {"component": "yurthub-manager"},
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }
