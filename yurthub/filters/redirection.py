"""The filters that send pods to the hub in place of the apiserver. None acts unless the pods' port is there."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import ClassVar

from kubewire.api.resources import CONFIG_MAPS, ENDPOINT_SLICES, PODS, SERVICES
from kubewire.codec.editing import Json
from kubewire.codec.objects import CachedObject
from yurthub.filters.interface import FilterInputs, JsonFilter, ObjectKind, PodsAddress

_KUBECONFIG_LINE = re.compile(r"^([ \t]*+)(?=kubeconfig:)", re.MULTILINE)


class _Redirection(JsonFilter[PodsAddress]):
    """The base of the filters that show the pods' port as the apiserver's address, by default to kubelet."""

    components: ClassVar[tuple[str, ...]] = ("kubelet",)

    def depends_on(self, inputs: FilterInputs) -> PodsAddress | None:
        return inputs.pods_port

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> PodsAddress | None:
        return self.depends_on(inputs)


def _set_https_port(holder: Json, port: int) -> None:
    for each in holder.get("ports") or ():
        if each.get("name") == "https":
            each["port"] = port


class MasterService(_Redirection):
    """Gives the `kubernetes` Service the hub's address, which kubelet puts into each pod's environment."""

    name = "masterservice"
    resources = (SERVICES,)
    only = ("default", "kubernetes")

    def apply(self, body: Json, setting: PodsAddress) -> bool:
        spec = body.setdefault("spec", {})
        spec.update(clusterIP=setting.host, clusterIPs=[setting.host])
        _set_https_port(spec, setting.port)
        return True


class InClusterConfig(_Redirection):
    """Comments out the kubeconfig in kube-proxy's ConfigMap, so that it uses the address in its environment."""

    name = "inclusterconfig"
    resources = (CONFIG_MAPS,)
    only = ("kube-system", "kube-proxy")

    def apply(self, body: Json, setting: PodsAddress) -> bool:
        if text := (body.get("data") or {}).get("config.conf"):
            body["data"]["config.conf"] = _KUBECONFIG_LINE.sub(r"\1#", text)
        return True


class ServiceEnvUpdater(_Redirection):
    """Rewrites KUBERNETES_SERVICE_HOST and _PORT in pods that set them themselves, as a CNI's pods often do."""

    name = "serviceenvupdater"
    resources = (PODS,)
    verbs = ("get", "list", "watch", "patch")

    def setting(
        self, kind: ObjectKind, entry: CachedObject, inputs: FilterInputs, services: Container[str]
    ) -> PodsAddress | None:
        return inputs.pods_port if b"KUBERNETES_SERVICE_" in entry.raw else None

    def apply(self, body: Json, setting: PodsAddress) -> bool:
        values = {"KUBERNETES_SERVICE_HOST": setting.host, "KUBERNETES_SERVICE_PORT": str(setting.port)}
        spec = body.get("spec") or {}
        for container in (*(spec.get("initContainers") or ()), *(spec.get("containers") or ())):
            for variable in container.get("env") or ():
                if value := values.get(variable.get("name")):
                    variable["value"] = value
                    variable.pop("valueFrom", None)
        return True


class ForwardKubeSvcTraffic(_Redirection):
    """Points the `kubernetes` Service's endpoints at the hub, for pods that use that Service's name or cluster IP."""

    name = "forwardkubesvctraffic"
    components = ("kube-proxy",)
    resources = (ENDPOINT_SLICES,)
    only = ("default", "kubernetes")

    def depends_on(self, inputs: FilterInputs) -> PodsAddress | None:
        return inputs.pods_port if inputs.pods_port and inputs.pods_port.has_service_names else None

    def apply(self, body: Json, setting: PodsAddress) -> bool:
        if body.get("addressType") == ("IPv6" if ":" in setting.host else "IPv4"):
            body["endpoints"] = [{"addresses": [setting.host], "conditions": {"ready": True}}]
            _set_https_port(body, setting.port)
        return True
