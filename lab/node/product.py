"""Lets a node's pods run this checkout. The lab builds no image of it: pods mount the checkout and the lab's Python."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path
from typing import Any

FOLDERS = {
    "/opt/python": Path(sys.base_prefix),
    "/opt/packages": Path(sysconfig.get_path("purelib")),
    "/opt/product": Path(__file__).parent.parent.parent,
}
LIBRARY_LINKS = {"lib": "usr/lib", "lib64": "usr/lib64"}
POOL_COORDINATOR = f"""#!/bin/sh
export PYTHONHOME=/opt/python LD_LIBRARY_PATH=/opt/python/lib PYTHONPATH=/opt/product:/opt/packages
exec /opt/python/bin/python{sysconfig.get_python_version()} -m coordinator "$@"
"""


def host_folders(*paths: str) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns hostPath volumes and their mounts, for these paths and for the libraries in /usr."""
    named = {f"host-{number}": path for number, path in enumerate(("/usr", *paths))}
    return (
        [{"name": name, "hostPath": {"path": path}} for name, path in named.items()],
        [{"name": name, "mountPath": path, "readOnly": True} for name, path in named.items()],
    )


def chart_values(image: str) -> dict[str, Any]:
    (repository, tag), (volumes, mounts) = image.split(":"), host_folders(*FOLDERS)
    mounted = {"extraVolumes": volumes, "extraVolumeMounts": mounts}
    return {
        "image": {"repository": repository, "tag": tag, "pullPolicy": "Never"},
        "manager": dict(mounted),
        "coordinator": dict(mounted),
    }
