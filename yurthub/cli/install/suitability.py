"""Preflight checks for `install`. Each function changes nothing, and raises a ConfigError that gives the reason."""

from __future__ import annotations

import dataclasses
import os
import shutil
from pathlib import Path

from kubewire.errors import ConfigError
from kubewire.limits import MIB
from yurthub.cli.install import files, layout, ports, units
from yurthub.cli.install.bundle import LOCATION_VARIABLE, Bundle
from yurthub.cli.install.kubelet import Kubelet
from yurthub.config import Settings

_WITH_KUBELET_BUILT_IN = {
    "k3s": ("k3s", "k3s-agent"),
    "RKE2": ("rke2-server", "rke2-agent"),
    "k0s": ("k0sworker", "k0scontroller"),
    "MicroK8s": ("snap.microk8s.daemon-kubelite",),
}
_OPENYURT_PODS = (Path("/etc/kubernetes/manifests/yurthub.yaml"), Path("/etc/kubernetes/manifests/yurt-hub.yaml"))
_HIDDEN_FROM_THE_UNIT = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_ROOM_TO_WORK = 32 * MIB


def check_machine() -> None:
    if os.geteuid():
        raise ConfigError("this needs root")
    if not units.booted():
        raise ConfigError("this machine does not run systemd; start `yurthub` with the supervisor that it has")


def own_bundle() -> Bundle:
    if not (folder := os.environ.get(LOCATION_VARIABLE)):
        raise ConfigError("this yurthub is not from a bundle; unpack what `make dist` builds, and run its bin/yurthub")
    bundle = Bundle.read(Path(folder))
    if damage := bundle.damage(bundle.folder):
        raise ConfigError(f"{damage}; unpack the bundle again")
    return bundle


def running_kubelet() -> Kubelet:
    for distribution, names in _WITH_KUBELET_BUILT_IN.items():
        if any(units.is_active(f"{name}.service") for name in names):
            raise ConfigError(f"{distribution} runs kubelet itself and rewrites its kubeconfig, so it is not supported")
    other_unit = units.exists(layout.SERVICE) and not layout.CONFIG.exists() and not layout.RECORD.exists()
    for found in [*filter(os.path.exists, _OPENYURT_PODS), *([layout.SERVICE] if other_unit else [])]:
        raise ConfigError(f"another hub, such as OpenYurt's, is set up here ({found}); remove it first")
    if not units.exists(layout.KUBELET):
        raise ConfigError(f"there is no {layout.KUBELET}; join the node to its cluster first, as with `kubeadm join`")
    if not (kubelet := Kubelet.running()):
        raise ConfigError("kubelet is not running, so nothing would show that it works through the hub; start it first")
    if not kubelet.kubeconfig:
        raise ConfigError(f"the process of {layout.KUBELET} has no --kubeconfig: it is a wrapper, or in no cluster")
    return kubelet


def check_settings(settings: Settings) -> None:
    if not settings.proxy_secure_port:
        raise ConfigError("--proxy-secure-port cannot be 0: kubelet will use that port")
    for field in dataclasses.fields(settings):
        path = getattr(settings, field.name)
        if not isinstance(path, Path):
            continue
        flag = f"--{field.name.replace('_', '-')}"
        if not str(path).isprintable():
            raise ConfigError(f"{flag}: the path has a control character")
        if hidden := next(filter(path.resolve().is_relative_to, _HIDDEN_FROM_THE_UNIT), ""):
            raise ConfigError(f"{flag}: the unit hides {hidden} from the hub; move {path} to {layout.CONFIG.parent}")
    if not settings.disk_cache_path.is_relative_to(layout.STATE) and not settings.disk_cache_path.is_dir():
        raise ConfigError(f"--disk-cache-path: make {settings.disk_cache_path} first; the unit cannot")
    own = ports.processes_of_units()
    for port in ports.of_hub(settings):
        if conflict := ports.conflict(port, own):
            raise ConfigError(conflict)


def check_room(to_copy: int) -> None:
    for folder, needed in ((layout.RELEASES, to_copy and to_copy + _ROOM_TO_WORK), (layout.STATE, MIB)):
        if (free := shutil.disk_usage(files.nearest_existing(folder)).free) < needed:
            raise ConfigError(f"{folder} needs {needed // MIB} MiB, and its disk has {free // MIB} MiB free")
