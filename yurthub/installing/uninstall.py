"""`yurthub uninstall`."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kubewire import flags
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.kubeconfig import load_kubeconfig
from yurthub.installing import credentials, files, layout, preview, record, suitability, units
from yurthub.installing.calls import Server
from yurthub.installing.install import add_common_flags
from yurthub.installing.kubelet import Kubelet
from yurthub.installing.record import Record, Snapshot
from yurthub.installing.transaction import alone, clear_up, return_to, say, transaction, write
from yurthub.installing.waiting import lease_renewed_at, restart, wait_for_kubelet


def run(arguments: Sequence[str]) -> int:
    about = "Puts back what was there before `install`. If kubelet does not come back, the hub stays and it exits with 1."
    parser = flags.Parser(prog="yurthub uninstall", description=about)
    add_common_flags(parser)
    parser.flag("--keep-state", flags.boolean, "BOOL", f"leave the keys and cache in {layout.STATE}", default="false")
    parser.flag("--force", flags.boolean, "BOOL", "do not check that kubelet works without the hub", default="false")
    parsed = parser.parse(arguments)
    suitability.check_machine()
    with contextlib.nullcontext() if parsed.dry_run else alone():
        if not (installed := record.load(layout.RECORD, Record)):
            say("Nothing to do: `yurthub install` has not been run on this node.")
            return 0
        original = installed.original
        if not parsed.force and not original.active_units:
            _check_that_nothing_else_runs()
        kubelet = Kubelet.running()
        # A hub that was set up by hand comes back, and may be what kubelet's own kubeconfig names.
        checks = not parsed.force and not original.active_units
        handed_back = credentials.for_kubelets_return(kubelet) if kubelet else {}
        direct = _kubelets_own_way(kubelet, handed_back) if checks else None
        changes = files.differing(original.files | handed_back)
        if parsed.dry_run:
            preview.show(changes)
            gone = [layout.RELEASES, *([layout.STATE] if str(layout.STATE) in original.absent_folders else [])]
            for folder in gone[:1] if parsed.keep_state else gone:
                say(f"Would remove {folder}")
            say("Would restart kubelet, and then stop the hub. Pods keep running.")
            return 0
        with transaction(Snapshot.take({*changes, layout.KUBELET_DROP_IN})):
            say("Restarting kubelet, to go straight to the cloud. Pods keep running.")
            write({layout.KUBELET_DROP_IN: original.files.get(layout.KUBELET_DROP_IN)} | handed_back)
            if units.exists(layout.KUBELET):
                restart(layout.KUBELET)
            if direct:
                wait_for_kubelet(*direct, parsed.timeout)
            return_to(original)
        credentials.remove_pods_address(original)
        clear_up(original, keep_state=parsed.keep_state)
    say("yurthub is uninstalled.")
    return 0


def _check_that_nothing_else_runs() -> None:
    listed = units.systemctl("list-units", "--plain", "--no-legend", "--state=active,activating", *layout.OTHER_SERVICES)
    if names := [line.split()[0] for line in listed.splitlines()]:
        raise ConfigError(f"this would remove the program of {', '.join(names)}; stop that first, or use --force")


def _kubelets_own_way(kubelet: Kubelet | None, handed_back: files.Files) -> tuple[Server, str]:
    """To the cloud, and the node's name. Raises ConfigError unless it works now."""
    try:
        if not kubelet or not kubelet.own_kubeconfig:
            raise ConfigError("it is not running")
        kubeconfig = credentials.kubelets_own(kubelet.own_kubeconfig, handed_back)
        server, node = Server.of(kubeconfig, kubelet.environment), credentials.node_name(kubelet, kubeconfig)
        lease_renewed_at(server, node)
    except (ConfigError, *PEER_ERRORS) as error:
        reason = f"kubelet may not work without the hub: {describe(error)}"
        raise ConfigError(f"{reason}. Nothing was changed; --force goes on regardless") from None
    return server, node
