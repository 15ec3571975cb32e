"""`yurthub uninstall`.

Pods that were given the hub's address keep it until they restart. It restarts the add-ons, and names the others.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from kubewire.api.resources import NODES
from kubewire.errors import PEER_ERRORS, ApiError, ConfigError, describe, suppress_codes
from kubewire.runtime import flags
from kubewire.runtime.documents import read_text
from poolapi import releases
from poolapi.fleet import HUBS
from poolapi.tunnel.names import ANNOTATION
from yurthub.cli.install import (
    add_ons,
    configuration,
    containerd,
    credentials,
    files,
    layout,
    preview,
    record,
    suitability,
    units,
)
from yurthub.cli.install.calls import Server
from yurthub.cli.install.install import add_common_flags
from yurthub.cli.install.kubelet import Kubelet
from yurthub.cli.install.transaction import alone, clear_up, return_to, say, transaction, write
from yurthub.cli.install.waiting import lease_renewed_at, restart, wait_for_kubelet
from yurthub.cli.node.arguments import manifests_in
from yurthub.cli.node.manifests import Manifest
from yurthub.cli.node.runtime import Runtime
from yurthub.identity.defaults import completed


def run(arguments: Sequence[str]) -> int:
    about = (
        "Puts back what was there before `install`. If kubelet does not come back, the hub stays and it exits with 1."
    )
    parser = flags.Parser(prog="yurthub uninstall", description=about)
    add_common_flags(parser)
    parser.flag("--keep-state", flags.boolean, "BOOL", f"leave the keys and cache in {layout.STATE}", default="false")
    parser.flag("--force", flags.boolean, "BOOL", "do not check that kubelet works without the hub", default="false")
    about = "restart kube-proxy, the CNI's daemon and the DNS on this node, if they use the hub"
    parser.flag("--restart-pods", flags.boolean, "BOOL", about, default="true")
    parsed = parser.parse(arguments)
    suitability.check_machine()
    with contextlib.nullcontext() if parsed.dry_run else alone():
        if not (installed := record.load(layout.RECORD, record.Record)):
            say("Nothing to do: `yurthub install` has not been run on this node.")
            return 0
        original = installed.original
        # A hub that was set up by hand comes back, and may be what kubelet's own kubeconfig names.
        was_reset = layout.AWAITING_JOIN.exists()
        checks = not (parsed.force or original.active_units or was_reset)
        if checks and (others := units.running(*layout.OTHER_SERVICES)):
            raise ConfigError(f"this would remove the program of {', '.join(others)}; stop that first, or use --force")
        handed_back, direct = ({}, None) if was_reset else _kubelets_own_way(check=checks)
        keep_state = parsed.keep_state or handed_back is None
        if handed_back is None and not parsed.keep_state:
            say(f"kubelet's own credential is in doubt, so {layout.STATE} stays: the hub's may be the only good one.")
        handed_back = handed_back or {}
        mirror = containerd.to_uninstall()
        changes = files.differing(original.files | handed_back) | mirror.files
        runtime = Runtime(None)
        dependants = [] if was_reset or original.active_units else _dependants(runtime)
        restarted = add_ons.in_order(dependants) if direct and parsed.restart_pods else []
        if names := [each.name for each in dependants if each not in restarted]:
            say(f"Restart these pods afterwards if they call the API, as they use the hub: {', '.join(names)}")
        if parsed.dry_run:
            preview.show(changes)
            mirror.preview()
            gone = [layout.RELEASES, *([layout.STATE] if str(layout.STATE) in original.absent_folders else [])]
            for folder in gone[:1] if keep_state else gone:
                say(f"Would remove {folder}")
            say(f"Would restart {', '.join(['kubelet', *(each.name for each in restarted)])}, and then stop the hub.")
            return 0
        with transaction(replace(record.Snapshot.take(changes), restarted_units=mirror.units)):
            units.stop(layout.RECONCILE_SERVICE)
            say("Restarting kubelet, to go straight to the cloud. Pods keep running.")
            write({layout.KUBELET_DROP_IN: original.files.get(layout.KUBELET_DROP_IN)} | handed_back)
            if units.exists(layout.KUBELET):
                restart(layout.KUBELET)
            if direct:
                wait_for_kubelet(*direct, parsed.timeout)
            add_ons.restart_all(restarted, runtime, parsed.timeout)
            units.stop(layout.UPGRADE_PATH, layout.UPGRADE_SERVICE)
            write(mirror.files)
            mirror.take_effect(parsed.timeout)
            return_to(original)
        files.put(layout.REJECTED_CONFIG, None)
        shutil.rmtree(releases.FOLDER, ignore_errors=True)
        clear_up(original, keep_state=keep_state)
    if not (was_reset or original.active_units):
        _clear_cloud(direct)
    say("yurthub is uninstalled.")
    return 0


def _clear_cloud(direct: tuple[Server, str] | None) -> None:
    """The Hub would go on showing a stopped hub, and the annotation would send the apiserver to a missing tunnel."""
    with contextlib.suppress(*PEER_ERRORS):
        if direct:
            server, node = direct
            server.write("PATCH", f"{NODES.path}/{node}", {"metadata": {"annotations": {ANNOTATION: None}}})
            with suppress_codes(ApiError, 403, 404):  # a cluster without the chart has no Hubs
                server.write("DELETE", f"{HUBS}/{node}")
            return
    say(f"Note: in the cloud, delete this node's Hub and its annotation {ANNOTATION}, if it has them.")


def _kubelets_own_way(*, check: bool) -> tuple[files.Files | None, tuple[Server, str] | None]:
    """Prepares kubelet to reach the cloud without the hub.

    Returns the files that kubelet needs, or None if that cannot be determined. With `check`, it tests the direct
    connection, and also returns its client and the node's name.
    """
    handed_back: files.Files | None = None
    try:
        if not (kubelet := Kubelet.running()):
            raise ConfigError("it is not running")
        kubeconfig, handed_back = credentials.for_kubelets_return(kubelet)
        if check:
            direct = Server.of(kubeconfig, kubelet.environment), credentials.node_name(kubelet)
            lease_renewed_at(*direct)
            return handed_back, direct
    except (ConfigError, *PEER_ERRORS) as error:
        if check:
            reason = f"kubelet may not work without the hub: {describe(error)}"
            raise ConfigError(f"{reason}. Nothing was changed; --force goes on regardless") from None
    return handed_back, None


def _dependants(runtime: Runtime) -> list[Manifest]:
    try:
        settings = completed(configuration.settings_in(read_text(layout.CONFIG)))
        pods = manifests_in(settings.disk_cache_path)[0].values()
        return add_ons.with_address(pods, runtime, lambda address: address == settings.pods_address)
    except ConfigError as error:
        say(f"Restart kube-proxy and other pods that call the API afterwards. Which ones is not known: {error}")
        return []
