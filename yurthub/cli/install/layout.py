"""The paths of an installed hub's files. The units in systemd/ name some of them too."""

from __future__ import annotations

from pathlib import Path

SERVICE, SOCKET, KUBELET = "yurthub.service", "yurthub.socket", "kubelet.service"
CONTAINERD = "containerd.service"
RECONCILE_SERVICE, RECONCILE_PATH = "yurthub-reconcile.service", "yurthub-reconcile.path"
UPGRADE_SERVICE, UPGRADE_PATH = "yurthub-upgrade.service", "yurthub-upgrade.path"
DOCTOR_UNITS = ("yurthub-doctor.socket", "yurthub-doctor@.service")
"""They start and stop with SERVICE."""
OTHER_SERVICES = ("pool-coordinator.service", "nfd-agent-*.service")
"""Patterns of the units that the operator sets up, and that run from the same release as the hub."""

HOME = Path("/opt/yurthub")
RELEASES = HOME / "releases"
CURRENT = HOME / "current"
RECORD = HOME / "install.json"
UNDO = HOME / "undo.json"
AWAITING_JOIN = HOME / "awaiting-join"
"""Exists from `kubeadm reset` until the next `install`, and keeps the hub's units from starting."""
LOCK = Path("/run/yurthub-install.lock")
RECONCILE_LOCK = Path("/run/yurthub-reconcile.lock")
STATE = Path("/var/lib/yurthub")
CACHE_KEY_CREDENTIAL = Path("/run/credentials", SERVICE, "yurthub-cache-key")

CONFIG = Path("/etc/yurthub/config.yaml")
RUNNING_CONFIG = Path("/run/yurthub/config.yaml")
"""A copy of the file that the hub started with. It is there only while the hub runs."""
REJECTED_CONFIG = Path("/etc/yurthub/config.yaml.rejected")
ENVIRONMENT = Path("/etc/yurthub/environment")
KUBELET_KUBECONFIG = Path("/etc/yurthub/kubelet.conf")

UNITS = Path("/etc/systemd/system")
CACHE_DROP_IN = UNITS / f"{SERVICE}.d" / "10-cache-path.conf"
KUBELET_DROP_IN = UNITS / f"{KUBELET}.d" / "zz-yurthub.conf"
"""Drop-ins apply in the order of their names, and this one must be the last to set ExecStart."""
