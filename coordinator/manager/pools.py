"""One coordinator for each pool: its certificate, its Deployment, and the record by which hubs find it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import lru_cache

from cryptography import x509

from coordinator.manager import manifests
from coordinator.manager.authority import SECRET, is_half_spent, pool_authority
from coordinator.manager.keyed_controller import KeyedController
from coordinator.manager.rosters import rosters_to_give
from coordinator.manager.state import NODES, ClusterState, KnownNode, pool_label
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from kubewire.errors import ConfigError
from kubewire.pki.authority import BACKDATE, Authority
from kubewire.pki.pem import KeyPair, Pem, issued_by
from kubewire.runtime.logs import log
from poolapi import pool_settings, releases
from poolapi.contract import OPENYURT_POOL_LABEL, POOL_LABEL, pool_object_name
from poolapi.etcd_roster import ANNOTATION as ROSTER_ANNOTATION
from poolapi.identity import COORDINATOR, MANAGED_SERVER_NAME, PoolIdentity, pool_subject
from poolapi.members import Members


class Pools(KeyedController):
    """Keeps a Secret, a ConfigMap and a Deployment for each pool's coordinator, until the pool is gone."""

    name, kind, workers = "pools", "pool", 2

    def __init__(self, state: ClusterState, may_act: Callable[[], bool]) -> None:
        super().__init__(state, may_act)
        self._kinds = state.config_maps, state.deployments, state.secrets
        self._placed: dict[str, dict[str, manifests.Placement]] = {}
        """The coordinators' pods, by pool and by key."""
        for handlers in (state.membership_handlers, state.question_handlers, *(it.pool_handlers for it in self._kinds)):
            handlers.append(self._queue.add)
        state.pods.handlers.append(self._pod_changed)
        state.nodes.handlers.append(self._node_changed)

    def _pod_changed(self, key: str, old: manifests.Placement | None, new: manifests.Placement | None) -> None:
        if old:
            del self._placed[old.pool][key]
            if not self._placed[old.pool]:
                del self._placed[old.pool]
            self._queue.add(old.pool)
        if new:
            self._placed.setdefault(new.pool, {})[key] = new
            self._queue.add(new.pool)

    def _node_changed(self, name: str, old: KnownNode | None, new: KnownNode | None) -> None:
        """A Node that was deleted and registers again may be in no pool, and still run a coordinator."""
        if not old and self._state.nodes.lists:
            for pod in self._state.pods.items.values():
                if pod.node == name:
                    self._queue.add(pod.pool)

    def _keys(self) -> Iterable[str]:
        return [*self._state.members, *(pool_label(held) for kind in self._kinds for held in kind.all())]

    def _shared_inputs(self) -> object:
        return self._state.settings, self._state.secrets.get(SECRET), [*self._state.account.items.values()]

    async def _sync(self, key: str) -> None:
        state, authority = self._state, pool_authority(self._state)
        account = next(iter(state.account.items.values()), None)
        if not (authority and account):  # with no account the chart is being removed, and all that it owns
            return
        if nodes := state.members.get(key):
            # Take the time with the members: a certificate issued after it was approved on a later view of Nodes.
            members = Members(frozenset(nodes), int(time.time()))
            await self._run(key, account, members, authority, list(self._placed.get(key, {}).values()))
        else:
            await self._remove(key)

    async def _remove(self, pool: str) -> None:
        found = ((kind, kind.get(pool_object_name(pool))) for kind in self._kinds)
        left = [(kind, held) for kind, held in found if held and "deletionTimestamp" not in held["metadata"]]
        if left and not await self._has_node(pool):
            for kind, held in left:
                self._check_may_act()
                await kind.delete(held)

    async def _has_node(self, pool: str) -> bool:
        """Asks the apiserver, since after a failover the cache can have a new pool's objects before it has its Node."""
        selectors = [f"{POOL_LABEL}={pool}"]
        if self._state.settings.trust_open_yurt_label:
            selectors.append(f"!{POOL_LABEL},{OPENYURT_POOL_LABEL}={pool}")
        for selector in selectors:
            if (await self._state.client.call("GET", NODES, query={"labelSelector": selector, "limit": 1}))["items"]:
                return True
        return False

    async def _run(
        self, pool: str, account: Object, members: Members, authority: Authority, placed: list[manifests.Placement]
    ) -> None:
        state = self._state
        metadata = manifests.pool_metadata(pool, account)
        name = metadata["name"]

        secret = state.secrets.get(name)
        data = manifests.encoded(self._files(pool, manifests.decoded(secret), members, authority))
        if _differs(secret, metadata, data):
            await state.secrets.put({"metadata": metadata, "type": "kubernetes.io/tls", "data": data})

        count = manifests.replicas(len(members.nodes), state.settings)
        data = manifests.record(authority.pem, placed, count) | state.questions_for(pool)
        config_map = state.config_maps.get(name)
        others = (pool_settings.KEY, releases.KEY)  # they are for `fleet` and `rollouts` to change
        data |= {key: text for key, text in ((config_map or {}).get("data") or {}).items() if key in others}
        if _differs(config_map, metadata, data):
            await state.config_maps.put({"metadata": metadata, "data": data})
            log.info("published a pool's ConfigMap", pool=pool, servers=data["servers"])

        wanted = manifests.deployment(pool, count, metadata, state.settings)
        held = state.deployments.get(name)
        digest = wanted["metadata"]["annotations"][manifests.DIGEST]
        if not held or (held["metadata"].get("annotations") or {}).get(manifests.DIGEST) != digest:
            await state.deployments.put(wanted)
        await self._tend_pods(placed, members, count)

    async def _tend_pods(self, placed: list[manifests.Placement], members: Members, count: int) -> None:
        state, pods = self._state, f"/api/v1/namespaces/{self._state.settings.namespace}/pods"
        for pod, roster in rosters_to_give(placed, count, int(time.time())):
            change = {"metadata": {"uid": pod.uid, "annotations": {ROSTER_ANNOTATION: roster}}}
            state.pods.absorb(await state.client.call("PATCH", f"{pods}/{pod.name}/status", change))
        # Kubernetes checks a pod's affinity only when it schedules it.
        for pod in placed:
            if pod.url and not pod.leaving and pod.node in state.nodes.items and pod.node not in members.nodes:
                await state.client.call("DELETE", f"{pods}/{pod.name}", {"preconditions": {"uid": pod.uid}})
                log.info("deleted a coordinator whose node has left its pool", pool=pod.pool, node=pod.node)

    def _files(self, pool: str, held: dict[str, bytes], members: Members, authority: Authority) -> dict[str, bytes]:
        certificate, key, identity = held.get("tls.crt", b""), held.get("tls.key", b""), PoolIdentity(pool, COORDINATOR)
        leaf = _leaf(certificate, key, authority.certificate)
        if not leaf or PoolIdentity.of(leaf) != identity or is_half_spent(leaf, leaf.not_valid_before_utc + BACKDATE):
            life = timedelta(seconds=parse_duration(self._state.settings.pool_certificate_lifetime))
            names = [identity.name, x509.DNSName(MANAGED_SERVER_NAME)]
            certificate, key = authority.issue(pool_subject(identity), names, life, serves=True)
            log.info("issued a coordinator's certificate", pool=pool)
        else:
            issued = (leaf.not_valid_before_utc + BACKDATE).timestamp()
            self._sync_in(pool, (issued + leaf.not_valid_after_utc.timestamp()) / 2 - time.time())
        listed = held.get("members", b"")
        if Members.parse(listed.decode(errors="replace")).nodes != members.nodes:
            listed = str(members).encode()
        return {"ca.crt": authority.pem, "tls.crt": certificate, "tls.key": key, "members": listed}


def _differs(held: Object | None, metadata: Object, data: dict[str, str]) -> bool:
    owners = metadata.get("ownerReferences")
    return not held or held.get("data") != data or held["metadata"].get("ownerReferences") != owners


@lru_cache(maxsize=8192)
def _leaf(certificate: bytes, key: bytes, authority: x509.Certificate) -> x509.Certificate | None:
    with contextlib.suppress(ConfigError):
        if issued_by(leaf := KeyPair(Pem("", certificate), Pem("", key)).check(), authority):
            return leaf
    return None
