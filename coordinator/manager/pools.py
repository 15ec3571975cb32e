"""One coordinator for each pool: its certificate, its Deployment, and the record by which hubs find it."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from datetime import timedelta
from functools import lru_cache

from cryptography import x509

from coordinator.manager import manifests
from coordinator.manager.authority import is_half_spent, pool_authority
from coordinator.manager.controller import Controller
from coordinator.manager.rosters import rosters_to_give
from kubewire.api.durations import parse_duration
from kubewire.client.rest import Object
from kubewire.errors import ConfigError
from kubewire.pki.authority import BACKDATE, Authority
from kubewire.pki.pem import KeyPair, Pem, issued_by
from kubewire.runtime.logs import log
from kubewire.runtime.tasks import Pacer
from poolapi.etcd_roster import ANNOTATION as ROSTER_ANNOTATION
from poolapi.identity import COORDINATOR, MANAGED_SERVER_NAME, PoolIdentity, pool_subject
from poolapi.members import Members


class Pools(Controller):
    """Keeps a Secret, a ConfigMap and a Deployment for each pool's coordinator, until the pool is gone."""

    name = "pools"

    async def reconcile(self) -> None:
        state, pacer = self._state, Pacer()
        # Take the time together with the members: a certificate issued after it was approved on a later view of Nodes.
        pools, as_of, authority = state.pools(), int(time.time()), pool_authority(state)
        account = next(iter(state.account.items.values()), None)
        if not (authority and account):  # with no account the chart is being removed, and all that it owns
            return
        placed: dict[str, list[manifests.Placement]] = defaultdict(list)
        for pod in state.pods.items.values():
            placed[pod.pool].append(pod)
        for pool, nodes in pools.items():
            with self._working_on(f"pool {pool}"):
                await self._run(pool, account, Members(frozenset(nodes), as_of), authority, placed[pool])
            await pacer.breathe()
        for kind in (state.config_maps, state.deployments, state.secrets):
            for held in kind.all():
                pool = held["metadata"]["labels"].get(manifests.POOL)
                if pool and pool not in pools and "deletionTimestamp" not in held["metadata"]:
                    with self._working_on(f"pool {pool}"):
                        await kind.delete(held)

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
        if _differs(state.config_maps.get(name), metadata, data):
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
