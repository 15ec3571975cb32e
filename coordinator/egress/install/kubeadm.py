"""Points the apiserver at the egress proxy, or no longer. Pure.

The manifest decides how the apiserver runs now. `kubeadm upgrade` and `kubeadm join` write it anew from the
ClusterConfiguration, so that gets the same changes. Each change can be undone with no record of what was there before.
"""

from __future__ import annotations

import copy
import re
from typing import Any, cast

import yaml

from coordinator.egress.install import layout
from kubewire.client.rest import Object
from kubewire.errors import ConfigError

SELECTOR_FLAG = "egress-selector-config-file"
_TYPES_FLAG = "kubelet-preferred-address-types"
_KUBEADMS_TYPES = "InternalIP,ExternalIP,Hostname"
_BY_NAME = "Hostname,"
_VOLUMES: list[dict[str, Any]] = [
    {
        "name": f"{layout.NAME}-{name}",
        "hostPath": str(path),
        "mountPath": str(mounted),
        "readOnly": True,
        "pathType": kind,
    }
    for name, path, mounted, kind in (
        ("selector", layout.SELECTOR, layout.SELECTOR, "File"),
        ("socket", layout.SOCKET.parent, layout.SOCKET.parent, "DirectoryOrCreate"),
        ("hosts", layout.HOSTS, "/etc/hosts", "File"),
    )
]


def container_of(manifest: Object) -> Object:
    """Raises ConfigError."""
    for each in (manifest.get("spec") or {}).get("containers") or ():
        if each.get("name") == "kube-apiserver" and each.get("command") and not each.get("args"):
            return cast(Object, each)
    raise ConfigError(f"{layout.MANIFEST}: is not the manifest that kubeadm writes")


def flags_of(manifest: Object) -> dict[str, str]:
    parts = (each[2:].partition("=") for each in container_of(manifest)["command"] if each.startswith("--"))
    return {name: value for name, _, value in parts}


def _changed_flags(present: dict[str, str], default_types: str, *, on: bool) -> dict[str, str | None]:
    """Returns the flags to set, with None for those to remove. Raises ConfigError."""
    selector = present.get(SELECTOR_FLAG, "")
    if on and selector not in ("", str(layout.SELECTOR)):
        raise ConfigError(f"the apiserver already has an egress selector, {selector}, and can have only one")
    if on == (selector == str(layout.SELECTOR)):
        return {}
    # Without the flag, the apiserver prefers Hostname by itself.
    types = present.get(_TYPES_FLAG, default_types)
    types = types and (_BY_NAME + types if on else types.removeprefix(_BY_NAME))
    return {SELECTOR_FLAG: str(layout.SELECTOR) if on else None, _TYPES_FLAG: None if types == default_types else types}


def _without_ours(listed: list[Object] | None) -> list[Object]:
    return [each for each in listed or () if each.get("name") not in {it["name"] for it in _VOLUMES}]


def _refuse_other_hosts_file(mounts: list[Object]) -> None:
    if any(each.get("mountPath") == "/etc/hosts" for each in mounts):
        raise ConfigError(
            "the apiserver's pod already mounts a file as /etc/hosts; move its lines to the machine's own"
        )


def edit_manifest(manifest: Object, *, on: bool) -> Object:
    """Raises ConfigError."""
    edited = copy.deepcopy(manifest)
    spec, container = edited["spec"], container_of(edited)
    changed = _changed_flags(flags_of(edited), "", on=on)
    container["command"] = [each for each in container["command"] if each[2:].partition("=")[0] not in changed]
    container["command"] += [f"--{name}={value}" for name, value in changed.items() if value]
    mounts, volumes = _without_ours(container.get("volumeMounts")), _without_ours(spec.get("volumes"))
    if on:
        _refuse_other_hosts_file(mounts)
        if spec.get("hostAliases"):
            raise ConfigError("the apiserver's pod has hostAliases; move them to the machine's /etc/hosts")
        if len(mounts) + len(_VOLUMES) == len(container.get("volumeMounts") or ()):
            return edited  # in another order, they would restart the apiserver for nothing
        mounts += [{name: each[name] for name in ("name", "mountPath", "readOnly")} for each in _VOLUMES]
        volumes += [
            {"name": it["name"], "hostPath": {"path": it["hostPath"], "type": it["pathType"]}} for it in _VOLUMES
        ]
    container["volumeMounts"], spec["volumes"] = mounts, volumes
    return edited


def edit_configuration(configuration: Object, *, on: bool) -> Object:
    """Edits a ClusterConfiguration of v1beta3, whose arguments are a map, or a later one. Raises ConfigError."""
    edited = copy.deepcopy(configuration)
    apiserver = edited.get("apiServer") or {}
    is_map = str(edited.get("apiVersion")).endswith("/v1beta3")
    given: Any = apiserver.get("extraArgs") or {}
    pairs = list(given.items()) if is_map else [(each["name"], each["value"]) for each in given]
    changed = _changed_flags(dict(pairs), _KUBEADMS_TYPES, on=on)
    pairs = [each for each in pairs if each[0] not in changed] + [each for each in changed.items() if each[1]]
    volumes = _without_ours(apiserver.get("extraVolumes"))
    if on:
        _refuse_other_hosts_file(volumes)
    apiserver["extraArgs"] = dict(pairs) if is_map else [{"name": name, "value": value} for name, value in pairs]
    apiserver["extraVolumes"] = volumes + copy.deepcopy(_VOLUMES if on else [])
    return edited | {"apiServer": {name: value for name, value in apiserver.items() if value not in ([], {})}}


class _Dumper(yaml.SafeDumper):
    """Also quotes the strings that Kubernetes would take for a boolean or a number, and PyYAML would not."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"[yYnN]\Z"), "yYnN")
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\.?[0-9]"), "-+.0123456789")


def as_yaml(document: object) -> str:
    return yaml.dump(document, Dumper=_Dumper)
