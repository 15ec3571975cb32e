"""Checks the hub, kubelet and the machine that they run on."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from kubewire.errors import ConfigError
from kubewire.limits import MIB
from yurthub.cli.doctor.findings import CannotTell, Findings, fault, ok, warning
from yurthub.cli.doctor.node import Node
from yurthub.cli.install import files, kubelet, layout, ports, units
from yurthub.diskcache.space import why_full

_INSTALL = "Run `yurthub install`."


def configuration(node: Node) -> Findings:
    if layout.AWAITING_JOIN.exists():
        fix = (
            "Run `kubeadm join`, and the hub returns by itself. If it does not, see `journalctl -u yurthub-reconcile`."
        )
        yield fault("the node was reset, and the hub waits for it to join again", fix)
        return
    try:
        node.load_settings()
        node.load_servers()
    except ConfigError as error:
        yield fault(str(error), "Correct that, and run `yurthub install`. On a new node, run it from the bundle.")
        return
    if layout.UNDO.exists():
        yield fault("an install or uninstall is running, or was cut short", "Run it again: it first undoes the rest.")
    else:
        yield ok(f"it is that of the node {node.settings.node_name}")


def hub(node: Node) -> Findings:
    status = node.status
    if layout.AWAITING_JOIN.exists():
        raise CannotTell("it does not run until the node has joined")
    if "node" not in status:
        last = units.last_words(layout.SERVICE) if node.has_unit else ""
        fix = "Mend the other faults, then `systemctl restart yurthub`." if node.has_unit else _INSTALL
        yield fault(f"no hub answers at {status['problems'][0]}{f'; its log ends: {last}' if last else ''}", fix)
    elif status["problems"]:
        for problem in (
            each for each in status["problems"] if each not in status.get("identity", {}).get("faults", ())
        ):
            yield warning(f"it is degraded: {problem}", "See the other checks, and `yurthub status`.")
    else:
        yield ok(f"release {status['release']} is healthy, as {status['role']}")


def identity(node: Node) -> Findings:
    if "identity" not in node.status:
        raise CannotTell("the hub is of an earlier release" if "node" in node.status else "no hub answers")
    for each in node.status["identity"]["faults"]:
        yield fault(each, f"Change that in {layout.CONFIG} or on the Node, and run `yurthub install`.")
    if not node.status["identity"]["faults"]:
        where = f"pool {node.status['pool']}" if node.status["pool"] else "no pool"
        yield ok(f"nothing in the cluster disagrees that this is {node.status['node']}, in {where}")


def own_ports(node: Node) -> Findings:
    try:
        wanted = ports.of_hub(node.settings)
    except ConfigError as error:
        raise CannotTell(str(error)) from None
    own = ports.processes_of_units()
    if not own and "node" in node.status:
        own = ports.processes_on(wanted[0])
    conflicts = {port: conflict for port in wanted if (conflict := ports.conflict(port, own))}
    for port, conflict in conflicts.items():
        yield fault(conflict, f"Stop that program, or move the hub with `yurthub install {port.flag} PORT`.")
    if not conflicts:
        yield ok(f"nothing else listens on {', '.join(map(str, wanted))}")


def disk(node: Node) -> Findings:
    settings = node.settings
    folders = {
        files.nearest_existing(each).stat().st_dev: each for each in (settings.root_dir, settings.disk_cache_path)
    }
    for folder in folders.values():
        usage = os.statvfs(files.nearest_existing(folder))
        free = usage.f_bavail * usage.f_frsize
        growth = settings.cache_max_size - node.status.get("cache", {}).get("bytes", 0)
        if usage.f_flag & os.ST_RDONLY:
            yield fault(f"the disk of {folder} is read-only", "Look for disk errors in `dmesg`, and mount it writable.")
        elif full := why_full(folder, usage):
            yield fault(full, "Free some space. Until then the hub can save neither its cache nor a new certificate.")
        elif folder == settings.disk_cache_path and free < growth:
            message = f"the disk of {folder} has {free // MIB} MiB free, and the cache may grow by {growth // MIB}"
            yield warning(message, "Free some space, or lower --cache-max-size.")
        else:
            yield ok(f"the disk of {folder} has {free // MIB} MiB free")


def kubelets_way(node: Node) -> Findings:
    if not units.exists(layout.KUBELET):
        raise CannotTell(f"there is no {layout.KUBELET}")
    running = kubelet.Kubelet.running()
    if not running:
        yield fault("kubelet is not running", "See `journalctl -u kubelet`.")
        return
    if not running.kubeconfig:
        raise CannotTell(f"the process of {layout.KUBELET} has no --kubeconfig")
    server = kubelet.cluster_in(running.kubeconfig)["server"]
    address, settings = urlsplit(server), node.settings
    own_hosts = ("127.0.0.1", "::1", "localhost", settings.bind_proxy_address, settings.dummy_if_ip)
    if address.hostname not in own_hosts or address.port not in (settings.proxy_port, settings.proxy_secure_port):
        yield fault(f"kubelet bypasses the hub: {running.kubeconfig} sends it to {server}", _INSTALL)
    elif layout.KUBELET_DROP_IN.exists() and str(layout.KUBELET_KUBECONFIG) not in units.show(
        layout.KUBELET, "ExecStart"
    ):
        yield fault(
            f"kubelet's next start would bypass the hub: a drop-in overrides {layout.KUBELET_DROP_IN}", _INSTALL
        )
    elif (
        running.kubeconfig == layout.KUBELET_KUBECONFIG
        and layout.RECORD.exists()
        and not layout.KUBELET_DROP_IN.exists()
    ):
        yield fault(f"kubelet's next start would bypass the hub: {layout.KUBELET_DROP_IN} is gone", _INSTALL)
    elif units.show(layout.KUBELET, "NeedDaemonReload") == "yes":
        yield fault(
            "kubelet's unit has changed on disk, so its next start is not known", "Run `systemctl daemon-reload`."
        )
    else:
        yield ok(f"it goes through the hub at {server}")


def coordinator(node: Node) -> Findings:
    if "node" not in node.status:
        raise CannotTell("no hub answers")
    if not (found := node.status["coordinator"]):
        raise CannotTell("this hub uses none")
    if found["healthy"]:
        yield ok(f"{found['server']} answers, and the leader is {node.status['leader'] or 'not chosen yet'}")
    else:
        fix = "Check the coordinator's pod or unit, and that the site's LAN lets this node reach its port."
        yield warning(f"the hub uses the link by itself: {node.status['reason']}", fix)
