"""Lists the filters, and decides which ones each component gets."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from kubewire.api.resources import Resource
from yurthub.config.values import FILTER_NAMES
from yurthub.filters.interface import Filter
from yurthub.filters.readmission import Readmission
from yurthub.filters.redirection import ForwardKubeSvcTraffic, InClusterConfig, MasterService, ServiceEnvUpdater
from yurthub.filters.services import DiscardCloudService, NodePortIsolation
from yurthub.filters.site_dns import SiteDns
from yurthub.filters.topology import ServiceTopology

CONFIG_MAP = "yurt-hub-cfg"
FILTERS: tuple[Filter[Any], ...] = (
    ServiceTopology(),
    MasterService(),
    DiscardCloudService(),
    InClusterConfig(),
    NodePortIsolation(),
    ForwardKubeSvcTraffic(),
    ServiceEnvUpdater(),
    SiteDns(),
    Readmission(),
)
RESOURCES = frozenset(resource for each in FILTERS for resource in each.resources)
NOT_IN_THE_CLOUD = (DiscardCloudService.name, ForwardKubeSvcTraffic.name, ServiceEnvUpdater.name)
MOST_COMPONENTS = 64
_DISABLED = "disabled_resource_filters"


def component_of(user_agent: str) -> str:
    """Returns the component's name: the User-Agent up to the first slash, in lower case.

    A caller chooses its own User-Agent, so filters are not access control.
    """
    return user_agent.partition("/")[0].strip().lower()


def relevant(data: Mapping[str, str]) -> dict[str, str]:
    return {
        key: value for key, value in data.items() if key == _DISABLED or key.removeprefix("filter_") in FILTER_NAMES
    }


def _listed(text: str) -> list[str]:
    return [each for each in map(component_of, text.replace("\n", ",").split(",")) if each]


class FilterConfiguration:
    """Maps components to their filters, from OpenYurt's defaults and what the `yurt-hub-cfg` ConfigMap adds."""

    def __init__(self, data: Mapping[str, str], disabled: Collection[str]) -> None:
        self.data, self.problem = data, ""
        off = _listed(data.get(_DISABLED, ""))
        if unknown := [each for each in off if each not in (*FILTER_NAMES, "*")]:
            self.problem = f"ConfigMap {CONFIG_MAP}: {_DISABLED}: there is no filter {unknown[0][:60]!r}"
        self.components: dict[str, list[str]] = {}
        """The components that each enabled filter applies to, by the filter's name."""
        self._filters: dict[tuple[str, Resource], tuple[Filter[Any], ...]] = {}
        for each in FILTERS:
            if not {each.name, "*"}.isdisjoint([*off, *disabled]):
                continue
            # OpenYurt 1.2 also took the key with a prefix.
            added = _listed(f"{data.get(each.name, '')},{data.get(f'filter_{each.name}', '')}")
            components = list(dict.fromkeys([*each.components, *added]))
            if len(components) > MOST_COMPONENTS:
                self.problem = f"ConfigMap {CONFIG_MAP}: {each.name}: only {MOST_COMPONENTS} components are filtered"
            self.components[each.name] = components[:MOST_COMPONENTS]
            for component in self.components[each.name]:
                for resource in each.resources:
                    self._filters[component, resource] = (*self.filters(component, resource), each)

    def filters(self, component: str, resource: Resource) -> tuple[Filter[Any], ...]:
        return self._filters.get((component, resource), ())
