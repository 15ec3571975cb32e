"""Computes the files that an installed node should have."""

from __future__ import annotations

import re
from pathlib import Path

import yaml

from kubewire.runtime import flags
from yurthub.cli.install import environment, kubelet, layout, ports
from yurthub.cli.install.bundle import COMMANDS, Bundle
from yurthub.cli.install.files import File, Files
from yurthub.config import Settings
from yurthub.credentials.kubelet import SERVER_NAME, kubelet_folder


def _text(text: str, mode: int = 0o644) -> File:
    return File(text.encode(), mode)


def programs(bundle: Bundle) -> Files:
    links: Files = {layout.CURRENT: File(link=f"{layout.RELEASES.name}/{bundle.name}")}
    for name in COMMANDS:
        links[layout.HOME / "bin" / name] = File(link=f"../{layout.CURRENT.name}/bin/{name}")
    links[Path("/usr/local/bin/yurthub")] = File(link=str(layout.HOME / "bin" / "yurthub"))
    return links


def socket_unit(shipped: str, settings: Settings) -> str:
    listening = "".join(f"ListenStream={port}\n" for port in ports.of_hub(settings))
    return re.sub(r"(?m)(^ListenStream=.*\n)+", lambda _: listening, shipped)


def hub_units(bundle: Bundle, settings: Settings) -> Files:
    service, socket, cache = layout.UNITS / layout.SERVICE, layout.UNITS / layout.SOCKET, settings.disk_cache_path
    quoted = str(cache).replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
    return {
        service: _text(bundle.unit(layout.SERVICE)),
        socket: _text(socket_unit(bundle.unit(layout.SOCKET), settings)),
        **{layout.UNITS / name: _text(bundle.unit(name)) for name in layout.DOCTOR_UNITS},
        # What `systemctl enable` would make.
        layout.UNITS / "multi-user.target.wants" / layout.SERVICE: File(link=str(service)),
        layout.UNITS / "sockets.target.wants" / layout.SOCKET: File(link=str(socket)),
        layout.CACHE_DROP_IN: None
        if cache.is_relative_to(layout.STATE)
        else _text(f'[Service]\nReadWritePaths="-{quoted}"\n'),
    }


def reconcile_units(bundle: Bundle, running: kubelet.Kubelet) -> Files:
    watched = str(running.own_kubeconfig).replace("%", "%%")
    texts = {name: bundle.unit(name) for name in (layout.RECONCILE_SERVICE, layout.RECONCILE_PATH, layout.UPGRADE_PATH)}
    found: Files = {layout.AWAITING_JOIN: None}
    found[layout.UNITS / layout.UPGRADE_SERVICE] = _text(bundle.unit(layout.UPGRADE_SERVICE))
    for name, text in texts.items():
        found[layout.UNITS / name] = _text(text.replace("=/etc/kubernetes/kubelet.conf", f"={watched}"))
        found[layout.UNITS / "multi-user.target.wants" / name] = File(link=str(layout.UNITS / name))
    return found


def proxy_settings(running: kubelet.Kubelet, settings: Settings) -> Files:
    """Returns the hub's environment file with kubelet's proxy settings, unless the operator has provided one."""
    carried = environment.proxy_settings(running.environment)
    # A hub that joins by token does not read kubelet's kubeconfig, whose proxy comes before any variable.
    unread = None if settings.kubeconfig or settings.bootstrap_file else running.own_kubeconfig
    if unread and unread.exists() and (url := kubelet.cluster_in(unread).get("proxy-url")):
        carried = {"HTTPS_PROXY": url}
    if layout.ENVIRONMENT.exists() or not carried:
        return {}
    return {layout.ENVIRONMENT: _text(environment.render(carried), 0o600)}


def for_kubelet(settings: Settings) -> Files:
    folder = kubelet_folder(layout.STATE)
    server = f"https://{flags.authority(flags.reachable(settings.bind_proxy_address), settings.proxy_secure_port)}"
    user = {"client-certificate": str(folder / "tls.crt"), "client-key": str(folder / "tls.key")}
    cluster = {"server": server, "tls-server-name": SERVER_NAME, "certificate-authority": str(folder / "ca.crt")}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "yurthub",
        "clusters": [{"name": "yurthub", "cluster": cluster}],
        "users": [{"name": "kubelet", "user": user}],
        "contexts": [{"name": "yurthub", "context": {"cluster": "yurthub", "user": "kubelet"}}],
    }
    return {
        layout.KUBELET_KUBECONFIG: _text(yaml.safe_dump(document, sort_keys=False), 0o600),
        layout.KUBELET_DROP_IN: _text(kubelet.drop_in()),
    }
