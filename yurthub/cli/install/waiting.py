"""Waits for the hub and kubelet to work after a restart."""

from __future__ import annotations

import time
from collections.abc import Callable

from kubewire.errors import PEER_ERRORS, ConfigError, MachineError, describe
from yurthub.cli.install import layout, units
from yurthub.cli.install.calls import Server
from yurthub.cli.install.transaction import NotBackError

_PAUSE_SECONDS = 0.5


def wait_until(what: str, lacking: Callable[[], str], seconds: float) -> None:
    """Polls `lacking`, which returns what is still missing, until it returns "". Raises NotBackError on timeout."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            reason = lacking()
        except (ConfigError, *PEER_ERRORS) as error:
            reason = describe(error)
        if not reason:
            return
        if time.monotonic() > deadline:
            raise NotBackError(f"{what} within {seconds:g}s: {reason}")
        time.sleep(_PAUSE_SECONDS)


def restart(unit: str) -> None:
    """Raises NotBackError."""
    try:
        units.systemctl("restart", unit)
    except MachineError as error:
        raise NotBackError(f"{unit} did not start: {units.last_words(unit) or error}") from None


def lease_renewed_at(server: Server, node: str) -> str:
    lease = server.call(f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}")
    return str(lease.get("spec", {}).get("renewTime"))


def wait_for_kubelet(server: Server, node: str, seconds: float) -> None:
    """Waits until one kubelet process has renewed the node's Lease twice. One that then crashes can manage it once."""
    seen: dict[int, set[str]] = {}

    def lacking() -> str:
        if not (pid := units.main_pid(layout.KUBELET)):
            return "it is not running"
        seen.setdefault(pid, set()).add(lease_renewed_at(server, node))
        if len(seen[pid]) > 2:
            return ""
        return "it keeps restarting" if len(seen) > 1 else "it does not renew the node's Lease"

    try:
        wait_until("kubelet did not come back", lacking, seconds)
    except NotBackError as error:
        raise NotBackError(f"{error} (its log ends: {units.last_words(layout.KUBELET) or 'empty'})") from None
