"""Finds out whether NFD still runs on a node, with no right that a node lacks."""

from __future__ import annotations

import math
import re

from kubewire.api.resources import PODS
from kubewire.api.selectors import is_label_value
from kubewire.client.apiclient import ApiClient
from kubewire.client.rest import Object
from kubewire.errors import ApiError, suppress_codes
from kubewire.reflector.informer import Collection
from kubewire.reflector.metadata import collection_path
from kubewire.runtime.tasks import now
from nfd_agent.api.resources import NODE_FEATURES
from nfd_agent.features.node_feature import NODE_LABEL, writer_of

_WORKER = re.compile(r"(^|[/\s])nfd-worker($|\s)")
_RESTART_SECONDS = 300.0


class NfdPresence:
    """Looks for NFD's worker: its pod on this node, or the NodeFeature object from which NFD's master labels it.

    Once it has found one, it asks only whether that still exists, which costs a thin link a few hundred bytes.
    """

    def __init__(self, client: ApiClient, node_name: str, recheck_seconds: float) -> None:
        self._client, self._node_name, self._recheck_seconds = client, node_name, recheck_seconds
        self._sign, self._target, self._checked_at, self._seen_at = "", "", -math.inf, -math.inf
        self.is_forbidden = False
        """Whether the last look could not tell if the worker's object exists, because the node may not ask."""
        self.has_vendors_objects = False

    async def sign(self) -> str:
        """Names the object that shows NFD to be running. Empty if none is seen. Raises one of PEER_ERRORS."""
        if now() >= self._checked_at + self._recheck_seconds:
            if not (self._sign and await self._still_exists()):
                self._sign, self._target = await self._worker_pod() or await self._worker_object() or ("", "")
            self._checked_at = now()
            self._seen_at = now() if self._sign else self._seen_at
        return self._sign

    @property
    def may_be_restarting(self) -> bool:
        """Whether the worker's pod went only lately, and nothing else can show that NFD is gone."""
        return self.is_forbidden and self._checked_at < self._seen_at + _RESTART_SECONDS

    async def _still_exists(self) -> bool:
        table = Collection("", names_only=True).accept("")
        with suppress_codes(ApiError, 403, 404):  # a node may not ask for a pod that is no longer its own
            return bool((await self._client.call("GET", self._target, accept=table)).get("rows"))
        return False

    async def _worker_pod(self) -> tuple[str, str] | None:
        query = {"fieldSelector": f"spec.nodeName={self._node_name}"}
        for pod in filter(_runs_worker, (await self._client.call("GET", PODS.path, query=query)).get("items") or ()):
            namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
            return f"the pod {namespace}/{name}", f"{collection_path(PODS, namespace)}/{name}?includeObject=None"
        return None

    async def _worker_object(self) -> tuple[str, str] | None:
        objects = await self._node_features()
        self.is_forbidden = objects is None
        self.has_vendors_objects = any(writer_of(each) == "vendor" for each in objects or ())
        for found in (each for each in objects or () if writer_of(each) == "worker"):
            namespace, name = found["metadata"]["namespace"], found["metadata"]["name"]
            where = Collection(collection_path(NODE_FEATURES, namespace), only_name=name, names_only=True)
            return f"the NodeFeature {namespace}/{name}", where.target({})
        return None

    async def _node_features(self) -> list[Object] | None:
        """Returns None if there may be some that the node may not list."""
        if not is_label_value(self._node_name):
            return []
        query = {"labelSelector": f"{NODE_LABEL}={self._node_name}"}
        with suppress_codes(ApiError, 404):
            with suppress_codes(ApiError, 403):
                return (await self._client.call("GET", NODE_FEATURES.path, query=query)).get("items") or []
            # The apiserver forbids even a kind that it does not have. Anyone may ask which it has.
            served = await self._client.call("GET", f"/apis/{NODE_FEATURES.api_version}")
            if any(each["name"] == NODE_FEATURES.name for each in served["resources"]):
                return None
        return []


def _runs_worker(pod: Object) -> bool:
    words = [word for each in pod["spec"]["containers"] for word in (*each.get("command", ()), *each.get("args", ()))]
    return (pod.get("status") or {}).get("phase") not in ("Succeeded", "Failed") and any(map(_WORKER.search, words))
