"""The paths on a control-plane node."""

from pathlib import Path

NAME = "yurthub-egress"
"""Of the units, the folders and the proxy's user."""

PROGRAMS = Path("/opt") / NAME
SETTINGS = Path("/etc") / NAME
SELECTOR = SETTINGS / "selector.yaml"
KUBECONFIG = SETTINGS / "kubeconfig"
AUTHORITY, CERTIFICATE, KEY = SETTINGS / "ca.crt", SETTINGS / "client.crt", SETTINGS / "client.key"
HOSTS = Path("/var/lib") / NAME / "hosts"
SOCKET = Path("/run") / NAME / "socket"
SERVICE_UNIT, SOCKET_UNIT = (Path(f"/etc/systemd/system/{NAME}.{kind}") for kind in ("service", "socket"))

MANIFEST = Path("/etc/kubernetes/manifests/kube-apiserver.yaml")
ADMIN_KUBECONFIG = Path("/etc/kubernetes/admin.conf")
