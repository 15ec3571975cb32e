"""The controller that upgrades hubs. The Pools that want one image are one rollout, with a canary of its own.

    the release's record gives a node the turn -> a claim in its pool's ConfigMap -> the pod that hands the bundle over
    -> the node's report in its Hub -> the claim is withdrawn

The claim is in the ConfigMap that has the turn for settings, so that a site can have only one of the two.
"""

from __future__ import annotations

import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from coordinator.manager import manifests
from coordinator.manager.fleet import sites
from coordinator.manager.fleet.objects import KnownHub, SiteNode
from coordinator.manager.rollouts import daemon_sets, model, planner, pull_pods, releases
from coordinator.manager.rollouts.controller import RolloutController, pods_in
from coordinator.manager.rollouts.model import Plan, Progress, Reason, Rules, Site
from coordinator.manager.rollouts.pull_pods import PullPod
from coordinator.manager.rollouts.record import Record
from coordinator.manager.rollouts.releases import HandOverPod
from coordinator.manager.state import ClusterState
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from kubewire.errors import WireError, blaming, conflict
from kubewire.reflector.informer import Collection
from kubewire.runtime.logs import log
from poolapi import contract
from poolapi.fleet import HUBS, POOLS
from poolapi.pool_settings import APPLYING
from poolapi.releases import KEY, Claim

RECORDS = "yurthub-releases"
"""The ConfigMap that has a record under each wanted image's digest."""
_ALL = "releases"


@dataclass(frozen=True)
class _Pods:
    """The pods of all releases, by name."""

    pulls: dict[str, PullPod]
    hand_overs: dict[str, HandOverPod]


class ReleaseRollouts(RolloutController):
    """Has one key, since a Pool can move from one release to another in the middle of a turn."""

    name, kind = "releases", "the hubs'"

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self.progress: dict[str, Progress] = {}
        """By the start of each image's digest."""
        self._may_have_pods = True
        state.hubs.handlers.append(self._hub_changed)
        state.config_maps.pool_handlers.append(lambda pool: self._fleet_changed())

    def _keys(self) -> Iterable[str]:
        return [_ALL]

    def _fleet_changed(self) -> None:
        if self._state.settings.rollouts.hubs:
            self._queue.add(_ALL)

    def _hub_changed(self, name: str, old: KnownHub | None, new: KnownHub | None) -> None:
        before, after = (it and (it.status.health, it.status.installation, it.status.settings) for it in (old, new))
        if before != after:
            self._fleet_changed()

    def _wanted(self, pool: str) -> str:
        settings = self._state.settings
        return releases.wanted_by(self._terms(pool), settings) if settings.rollouts.hubs else ""

    def _claims(self) -> dict[str, Claim]:
        found = ((pool, sites.claim_in(sites.config_map_of(self._state, pool))) for pool in self._state.members)
        return {pool: claim for pool, claim in found if claim}

    def _stored(self) -> dict[str, str]:
        return (self._state.config_maps.get(RECORDS) or {}).get("data") or {}

    async def _step(self, key: str) -> list[Plan]:
        state, namespace = self._state, self._state.settings.namespace
        has_work = self._stored() or self._claims() or any(map(self._wanted, state.members))
        if not (has_work or (self._may_have_pods and state.settings.rollouts.hubs)) or not state.account.items:
            self._publish([])
            return []
        hand_overs = await self._list(Collection(pods_in(namespace), labels=releases.HAND_OVER), HandOverPod.of)
        pods = _Pods(await self._pull_pods(namespace, _ALL), hand_overs)
        self._may_have_pods = bool(pods.pulls or pods.hand_overs or has_work)
        plans, versions = self._plans(pods), {}
        if _records(plans) != self._stored() or any(each.replace for each in plans) or self._spent_claims(plans):
            versions = await self._read_afresh()
            plans = await self._confirmed(lambda: self._plans(pods))
        # The caches move on during each request, so all that follows is decided here, at once.
        spent, claims = self._spent_claims(plans), self._claims()
        begun = {state.pool_of(node): self._new_claim(node) for plan in plans for node in plan.replace}
        pulls = [(node, self._wanted(state.pool_of(node))) for plan in plans for node in plan.pull]
        needed = self._needed_pulls()
        await self._store(_records(plans))
        self._publish(plans)
        for pool in spent | begun.keys():
            claim = claims.pop(pool, None)
            if pool not in begun and claim and releases.hand_over_name(claim) in pods.hand_overs:
                continue  # its pod goes first, so that it cannot run once the site has moved on
            await self._claim(versions.get(pool), begun.get(pool))
        await self._tend_pods(pods, [*claims.values(), *begun.values()], pulls, needed)
        if claims or spent or pods.hand_overs:
            return [replace(each, is_active=each.is_active or bool(spent)) for each in plans] or self._look_again()
        return plans

    def _look_again(self) -> list[Plan]:
        """For a claim or a pod that outlasts every rollout."""
        self._sync_in(_ALL, 5)
        return []

    async def _read_afresh(self) -> dict[str, Object | None]:
        """Returns each pool's ConfigMap from before the Hubs were read. A claim may replace only that version.

        Those Hubs show whether one took up a turn for settings that was then withdrawn.
        """
        state = self._state
        await state.read_settings()
        where = Collection(contract.config_maps(state.settings.namespace), labels=manifests.MANAGED)
        await self._refresh(where, state.config_maps.absorb)
        versions = {pool: sites.config_map_of(state, pool) for pool in state.members}
        await self._refresh(Collection(POOLS), state.pools.absorb)
        await self._refresh(Collection(HUBS), state.hubs.absorb)
        return versions

    def _plans(self, pods: _Pods) -> list[Plan]:
        state, groups, plans = self._state, defaultdict[str, list[Site]](list), []
        for pool in sorted(state.members):
            if image := self._wanted(pool):
                groups[releases.digest(image)].append(self._site(pool, image, pods))
        asked = state.settings.rollouts
        soak, deadline = parse_duration(asked.soak), max(parse_duration(asked.ready_deadline), releases.LEAST_DEADLINE)
        for digest, group in groups.items():
            with blaming(f"remove the key {digest} of ConfigMap {RECORDS}, which cannot be read", WireError):
                before = Record.parse(text) if (text := self._stored().get(digest)) else None
            rules = Rules(soak, deadline, daemon_sets.most_at_once("10%", sum(len(each.nodes) for each in group)))
            retry, before = releases.retried({it: self._terms(it) for it in state.members}, group, before)
            plans.append(planner.plan(digest, retry, before, [it for it in group if it.nodes], rules, time.time()))
        return plans

    def _site(self, pool: str, image: str, pods: _Pods) -> Site:
        """Leaves out the nodes whose hub is not from a bundle. The Pool's status names them."""
        nodes, config_map = sites.site_nodes(self._state, pool), sites.config_map_of(self._state, pool)
        claim, terms, targets = sites.claim_in(config_map), self._terms(pool), []
        for node in nodes:
            if node.status.installation:
                own = claim if claim and claim.node == node.name else None
                pod = pods.hand_overs.get(releases.hand_over_name(own)) if own else None
                pull = self._pull_of(_ALL, node.name, None if own else pods.pulls.get(_pull_name(node.name, image)))
                targets.append(releases.target(node, image, terms, own, pod, pull))
        published = sites.published_in(config_map)
        applying = [each for each in nodes if _is_applying(each) or (published and published.turn == each.name)]
        busy = f"{applying[0].name} is applying settings" if applying else ""
        if claim:
            busy = f"the upgrade of {claim.node} is not over"
        elif not config_map:
            busy = f"pool {pool} has no ConfigMap yet"
        return Site(pool, targets, terms, busy, away=not all(each.online for each in applying))

    def _spent_claims(self, plans: list[Plan]) -> set[str]:
        """Returns the pools whose claim has had its outcome, or will have none."""
        state, spent = self._state, set()
        failed = {name for each in plans for name in each.record.failed}
        followed = {name for each in plans for name in each.record.turns}
        for pool, claim in self._claims().items():
            if state.pool_of(claim.node) != pool:
                spent.add(pool)
                continue
            node = sites.site_node(state, claim.node, pool)
            is_forgotten = claim.node not in followed and time.time() > claim.at + releases.LEAST_DEADLINE
            is_given_up = node.heard and (claim.node in failed or is_forgotten)
            if not releases.is_installing(node) and (releases.has_begun(node, claim) or is_given_up):
                spent.add(pool)
        return spent

    def _new_claim(self, node: str) -> Claim:
        pool = self._state.pool_of(node)
        retry = releases.retry_of(self._terms(pool))
        return Claim(node, self._wanted(pool), secrets.token_hex(8), retry, int(time.time()))

    def _needed_pulls(self) -> set[str]:
        wanted = ((pool, image) for pool in self._state.members if (image := self._wanted(pool)))
        nodes = ((node, image) for pool, image in wanted for node in sites.site_nodes(self._state, pool))
        return {_pull_name(node.name, image) for node, image in nodes if not releases.runs(node, image)}

    def _owner(self) -> Object:
        """The chart's ServiceAccount, so that all of this goes with the chart."""
        owners: list[Object] = manifests.pool_metadata("", next(iter(self._state.account.items.values())))[
            "ownerReferences"
        ]
        return owners[0]

    async def _store(self, records: dict[str, str]) -> None:
        if records != self._stored():
            self._check_may_act()
            metadata = manifests.own_metadata(RECORDS) | {"ownerReferences": [self._owner()]}
            await self._state.config_maps.put({"metadata": metadata, "data": records})

    async def _claim(self, held: Object | None, claim: Claim | None) -> None:
        if not held:
            raise conflict("the pool is newer than the last read")
        data = {name: text for name, text in (held.get("data") or {}).items() if name != KEY}
        self._check_may_act()
        wanted = {"metadata": held["metadata"], "data": data | ({KEY: str(claim)} if claim else {})}
        await self._state.config_maps.replace(held, wanted)
        if claim:
            log.info("began a hub's upgrade", node=claim.node, image=claim.image, attempt=claim.attempt)

    async def _tend_pods(
        self, pods: _Pods, claims: list[Claim], pulls: list[tuple[str, str]], needed: set[str]
    ) -> None:
        settings, namespace, owner = self._state.settings, self._state.settings.namespace, self._owner()
        open_claims = {releases.hand_over_name(each): each for each in claims}
        for name, pod in pods.hand_overs.items():
            if name not in open_claims and not pod.leaving:
                await self._delete(namespace, name, pod.uid)
        for name, claim in open_claims.items():
            if name not in pods.hand_overs and settings.rollouts.hubs:
                await self._create(_ALL, namespace, releases.hand_over_pod(claim, settings, owner))
        await self._delete_spent(namespace, pods.pulls, needed)
        for node, image in pulls:
            pull = pull_pods.pull_pod(_pull_name(node, image), _ALL, node, releases.workload(image, settings), owner)
            if not await self._create(_ALL, namespace, pull):
                break

    def _publish(self, plans: list[Plan]) -> None:
        before, self.progress = self.progress, {releases.short(it.record.revision): it.progress for it in plans}
        for release, progress in self.progress.items():
            word, message = progress.reason
            if word in model.NEED_ATTENTION and (release not in before or before[release].reason.word != word):
                log.warning("a release does not get on", release=release, reason=word, why=message)
        reasons: dict[str, tuple[str, Reason]] = {
            pool: (each.record.revision, reason) for each in plans for pool, reason in each.progress.sites.items()
        }
        self._state.tell_of_releases(reasons)


def _records(plans: list[Plan]) -> dict[str, str]:
    return {each.record.revision: str(each.record) for each in plans}


def _pull_name(node: str, image: str) -> str:
    return pull_pods.name_for("yurthub-release", node, image)


def _is_applying(node: SiteNode) -> bool:
    return node.status.settings is not None and node.status.settings.state == APPLYING
