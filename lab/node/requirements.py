"""Checks that this computer can run a lab node."""

from __future__ import annotations

import os
import shutil
import subprocess
from functools import cache

from lab.node.image import BUSYBOX
from lab.node.machine import PATH
from lab.node.network import CNI_PLUGINS

_COMMANDS = {
    "containerd": "containerd",
    "runc": "runc",
    "nftables": "nft",
    "iproute2": "ip",
    "util-linux": "nsenter",
    "mount": "mount",
}
_KERNEL = {
    "bridges and veth pairs": "ip link add type bridge && ip link add type veth",
    "nftables with NAT": "nft 'table ip t { chain c { type nat hook postrouting priority 0; masquerade; }; }'",
    "overlayfs in user namespaces (Linux 5.11)": (
        "mount -n -t tmpfs none /opt && cd /opt && mkdir a b c && mount -n -t overlay -o lowerdir=a:b none c"
    ),
}


def _succeeds(*command: str) -> bool:
    return subprocess.run(command, env={"PATH": PATH}, capture_output=True).returncode == 0


def _works_in_namespaces(script: str) -> bool:
    return _succeeds("unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "sh", "-c", script)


@cache
def _kernel_lacks() -> tuple[str, ...]:
    if not _works_in_namespaces("mount -n -t proc proc /proc"):
        return ("permission to make user, network, mount and pid namespaces (a container must be privileged)",)
    return tuple(f"a kernel with {what}" for what, probe in _KERNEL.items() if not _works_in_namespaces(probe))


def missing() -> list[str]:
    """Returns what is lacking, in words for a user. It tests the kernel only once everything else is there."""
    packages = [package for package, command in _COMMANDS.items() if not shutil.which(command, path=PATH)]
    if not (CNI_PLUGINS / "bridge").exists():
        packages.append("containernetworking-plugins")
    # ldd fails on a static program.
    if not BUSYBOX.exists() or _succeeds("ldd", str(BUSYBOX)):
        packages.append("busybox-static")
    lacking = [] if os.geteuid() == 0 else ["root"]
    lacking += [f"the Debian package {package}" for package in packages]
    return lacking or list(_kernel_lacks())
