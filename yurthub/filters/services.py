"""The filters that hide a Service from kube-proxy."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from kubewire.api.resources import SERVICES
from kubewire.codec.editing import Json
from kubewire.codec.objects import CachedObject
from yurthub.filters.interface import FilterInputs, JsonFilter, ObjectKind

_DISCARD = "svc.openyurt.io/discard"
_TUNNEL = "kube-system/x-tunnel-server-internal-svc"
_LISTEN = "nodeport.openyurt.io/listen"


def _annotation(body: Json, name: str) -> str | None:
    return (body["metadata"].get("annotations") or {}).get(name)


def _type(body: Json) -> str | None:
    return (body.get("spec") or {}).get("type")


class DiscardCloudService(JsonFilter[str]):
    """Hides LoadBalancer Services that are annotated to be discarded, and the tunnel server's internal Service."""

    name = "discardcloudservice"
    components = ("kube-proxy",)
    resources = (SERVICES,)

    def depends_on(self, inputs: FilterInputs) -> Any:
        return ()

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> str | None:
        return entry.key if entry.key == _TUNNEL or _DISCARD.encode() in entry.raw else None

    def apply(self, body: Json, setting: str) -> bool:
        return not (setting == _TUNNEL or (_type(body) == "LoadBalancer" and _annotation(body, _DISCARD) == "true"))


class _Place(NamedTuple):
    """This node's pool, wrapped so that an unknown pool (None) is still a setting."""

    pool: str | None


class NodePortIsolation(JsonFilter[_Place]):
    """Hides a NodePort or LoadBalancer Service whose `nodeport.openyurt.io/listen` annotation excludes this pool."""

    name = "nodeportisolation"
    components = ("kube-proxy",)
    resources = (SERVICES,)

    def depends_on(self, inputs: FilterInputs) -> Any:
        return None if inputs.pool == "" else _Place(inputs.pool)

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> _Place | None:
        return _Place(inputs.pool) if inputs.pool != "" and _LISTEN.encode() in entry.raw else None

    def apply(self, body: Json, setting: _Place) -> bool:
        listen = _annotation(body, _LISTEN)
        if listen is None or _type(body) not in ("NodePort", "LoadBalancer"):
            return True
        terms = [each.strip() for each in listen.split(",")]
        if setting.pool is None:
            return bool(_allows(terms, "*")) and not any(each.startswith("-") for each in terms)
        allowed = _allows(terms, setting.pool)
        return bool(_allows(terms, "*") if allowed is None else allowed)


def _allows(terms: list[str], name: str) -> bool | None:
    """Whether the first term that mentions `name` allows it. None if no term mentions it."""
    return next((each == name for each in terms if each.removeprefix("-") == name), None)
