"""Replaces the manifest from which kubelet runs a static pod."""

from __future__ import annotations

import re
from pathlib import Path

from kubewire.client.rest import Object
from kubewire.errors import ApiError, ConfigError, describe, forbidden
from kubewire.runtime.documents import read_file, read_mapping
from kubewire.runtime.files import replace_file

CONFIG_MAP_PREFIX = "yurt-static-set-"


def replace_manifest(folder: Path, backups: Path, namespace: str, name: str, config_map: Object) -> None:
    """Replaces a static pod's manifest with the one in the ConfigMap, and keeps a backup. Raises ApiError.

    The file must already hold this pod, so that one ConfigMap cannot overwrite another pod's manifest.
    """
    data = config_map.get("data") or {}
    if len(data) != 1 or not re.fullmatch(r"[A-Za-z0-9][-A-Za-z0-9_.]{0,200}", stem := next(iter(data))):
        raise forbidden(f"ConfigMap {CONFIG_MAP_PREFIX}{name} must have one key, the manifest's name without .yaml")
    manifest = folder / f"{stem}.yaml"
    staged = folder / f".{manifest.name}"  # kubelet passes over a name with a dot in front
    try:
        if _pod_in(manifest) != (namespace, name):
            raise forbidden(f"{manifest} is not the manifest of pod {namespace}/{name}")
        replace_file(staged, data[stem].encode(), manifest.stat().st_mode & 0o777)
        try:
            if _pod_in(staged) != (namespace, name):
                raise forbidden(f"ConfigMap {CONFIG_MAP_PREFIX}{name} does not hold a manifest of that pod")
            # On a repeated request, the backup must stay the previous version.
            if (earlier := read_file(manifest)) != read_file(staged):
                replace_file(backups / f"{stem}.bak", earlier)
                staged.replace(manifest)
        finally:
            staged.unlink(missing_ok=True)
    except (OSError, ConfigError) as error:
        raise ApiError(500, "InternalError", f"{manifest} cannot be replaced: {describe(error)}") from None


def _pod_in(path: Path) -> tuple[str, str] | None:
    """Returns the namespace and name of the pod in a manifest, or None if it holds no pod. Raises ConfigError."""
    document = read_mapping(path)
    metadata = document.get("metadata")
    if document.get("kind") != "Pod" or not isinstance(metadata, dict):
        return None
    return metadata.get("namespace") or "default", metadata.get("name", "")
