"""Puts a new node into the pool that its join token names.

Kubernetes removes a CSR an hour after it was granted, and the Node may register later than that, so each such CSR is
noted in a ConfigMap. It counts once: a Node that is deleted and registers again is not back in its pool.
"""

from __future__ import annotations

import contextlib
import time

import msgspec

from coordinator.manager.controller import Controller
from coordinator.manager.manifests import own_metadata
from coordinator.manager.policy import invited
from kubewire.runtime.logs import log
from poolapi import contract

CONFIG_MAP = "yurthub-invitations"
_KEPT_SECONDS = 30 * 86400
_MOST = 2000  # within a ConfigMap's 1 MiB, at the longest names


class _Invitation(msgspec.Struct, frozen=True):
    """Records that a node got its certificate with a pool's join token, and whether that has been acted on."""

    node: str
    pool: str
    at: int
    used: bool = False


class PoolLabeler(Controller):
    """Labels each new Node with the pool that its join token names. It is not an admission webhook."""

    name = "admission"

    async def reconcile(self) -> None:
        state = self._state
        stored = (state.config_maps.get(CONFIG_MAP) or {}).get("data") or {}
        noted: dict[str, _Invitation] = {}
        for uid, text in stored.items():
            with contextlib.suppress(msgspec.DecodeError):
                noted[uid] = msgspec.json.decode(text, type=_Invitation)
        requests = {each["metadata"]["uid"]: each for each in state.requests.items.values()}
        for uid in requests.keys() - noted.keys():
            if found := invited(requests[uid]):
                noted[uid] = _Invitation(*found, int(time.time()))

        newest_first = sorted(noted, key=lambda uid: (-noted[uid].at, uid))
        for uid in newest_first:
            if not noted[uid].used and noted[uid].node in state.nodes.items:
                with self._working_on(f"Node {noted[uid].node}"):
                    await self._label(noted[uid])
                    noted[uid] = msgspec.structs.replace(noted[uid], used=True)

        def matters(uid: str) -> bool:
            return uid in requests or (not noted[uid].used and time.time() - noted[uid].at < _KEPT_SECONDS)

        data = {uid: msgspec.json.encode(noted[uid]).decode() for uid in list(filter(matters, newest_first))[:_MOST]}
        if data != stored:
            with self._working_on(f"ConfigMap {CONFIG_MAP}"):
                await state.config_maps.put({"metadata": own_metadata(CONFIG_MAP), "data": data})

    async def _label(self, invitation: _Invitation) -> None:
        """Gives the Node its pool label. An existing label is the administrator's choice, and stays."""
        client, path = self._state.client, f"/api/v1/nodes/{invitation.node}"
        metadata = (await client.call("GET", path))["metadata"]
        if contract.POOL_LABEL not in (metadata.get("labels") or {}):
            change = {"resourceVersion": metadata["resourceVersion"], "labels": {contract.POOL_LABEL: invitation.pool}}
            await client.call("PATCH", path, {"metadata": change})
            log.info("put a node into its token's pool", node=invitation.node, pool=invitation.pool)
