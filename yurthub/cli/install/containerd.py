"""Finds the running containerd, and makes `install` and `uninstall`'s changes to it. Its pods keep running."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kubewire.errors import ConfigError
from yurthub.cli.install import containerd_files, files, layout, units
from yurthub.cli.install.files import File, Files
from yurthub.cli.install.kubelet import flag_value
from yurthub.cli.install.record import Snapshot
from yurthub.cli.install.transaction import explain, say, transaction, write
from yurthub.cli.install.waiting import restart, wait_until
from yurthub.cli.node.runtime import Runtime
from yurthub.config import Settings
from yurthub.config.settings import CONTAINERD_FILE
from yurthub.images.hosts import FILE
from yurthub.images.setup import ContainerdSetup, MirrorCertificate

_SETUP = layout.STATE / CONTAINERD_FILE
_DEFAULT_CONFIG = "/etc/containerd/config.toml"
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


@dataclass(frozen=True)
class Change:
    """The files of containerd's that differ from what is wanted, with the hub's record of them."""

    files: Files = field(default_factory=dict)
    restarts: bool = False
    note: str = ""

    @property
    def units(self) -> list[str]:
        return [layout.CONTAINERD] * self.restarts

    def preview(self) -> None:
        if self.note:
            say(f"Note: {self.note}")
        if self.restarts:
            say("Would restart containerd. Pods keep running.")

    def take_effect(self, seconds: float) -> None:
        """Restarts containerd if it must, once the files are written. Raises NotBackError."""
        if self.note:
            say(f"Note: {self.note}")
        # An empty folder would hide `_default` from its registry.
        emptied = [path.parent for path, file in self.files.items() if not file and path.name == FILE]
        files.remove_if_empty([*emptied, *(each.parent for each in emptied)])
        if self.restarts:
            say("Restarting containerd. Pods keep running.")
            restart(layout.CONTAINERD)
            wait_until("containerd did not come back", _lacking, seconds)


def _lacking() -> str:
    try:
        Runtime(None).pods()
    except ConfigError as error:
        return str(error)
    return ""


def _process(pid: int, name: str) -> list[str]:
    return os.fsdecode(Path("/proc", str(pid), name).read_bytes()).split("\0")[:-1]


def version_of(program: str) -> tuple[int, int]:
    """Raises ConfigError or OSError."""
    said = subprocess.run([program, "--version"], capture_output=True, text=True, errors="replace").stdout
    if not (found := re.search(r" v?(\d+)\.(\d+)\.", said)):
        raise ConfigError("containerd does not say its version")
    return int(found[1]), int(found[2])


def _for_mirror(settings: Settings) -> Change:
    described, pid = Runtime(None).settings(), units.main_pid(layout.CONTAINERD)
    if not (pid and (own_root := described.get("containerdRootDir"))):
        raise ConfigError(f"kubelet's runtime is not {layout.CONTAINERD}")
    arguments = _process(pid, "cmdline")
    named = flag_value(arguments, "--config") or flag_value(arguments, "-c") or flag_value(arguments, "-config")
    config = Path(os.readlink(f"/proc/{pid}/cwd"), named or _DEFAULT_CONFIG)
    tls = earlier.tls if (earlier := ContainerdSetup.read(layout.STATE)) else MirrorCertificate.create()
    plan = containerd_files.plan(
        config, settings.image_mirror_secure_port, tls.authority, version_of(f"/proc/{pid}/exe")
    )
    changes = files.differing(plan.files)
    if locked := [each for each in changes if not os.access(files.nearest_existing(each.parent), os.W_OK)]:
        raise ConfigError(f"{locked[0]} cannot be written")
    if (restarts := config.resolve() in changes) and units.show(layout.CONTAINERD, "KillMode") != "process":
        raise ConfigError(f"{config} needs a config_path, and without KillMode=process a restart would stop the pods")
    variables = dict(each.partition("=")[::2] for each in _process(pid, "environ"))
    setup = ContainerdSetup(
        tls=tls,
        config=str(config),
        config_path=plan.config_path,
        content=str(Path(own_root, "io.containerd.content.v1.content", "blobs", "sha256")),
        environment={name: value for name, value in variables.items() if name.upper() in _PROXY_VARIABLES},
        sandbox_image=described.get("sandboxImage") or "",
        mirror_port=settings.image_mirror_secure_port,
    )
    return Change(changes | files.differing({_SETUP: File(msgspec.json.encode(setup), 0o600)}), restarts)


def to_install(settings: Settings) -> Change:
    if not (settings.image_registries or "image_registries" in settings.defaulted):
        return to_uninstall()
    try:
        return _for_mirror(settings)
    except (ConfigError, OSError) as error:
        return Change(note=f"the container runtime is left as it is, and may pull images for itself: {explain(error)}.")


def to_uninstall() -> Change:
    """Raises ConfigError or OSError."""
    if not (setup := ContainerdSetup.read(layout.STATE)):
        return Change()
    changes = containerd_files.undone(Path(setup.config), setup.config_path)
    # A containerd that is not restarted goes on reading the folder, and finds the operator's own files there.
    is_safe = units.is_active(layout.CONTAINERD) and units.show(layout.CONTAINERD, "KillMode") == "process"
    loses_path, note = Path(setup.config).resolve() in changes, ""
    if loses_path and (own := containerd_files.operators_files(setup.config_path)):
        note = f"the config_path that `install` added is taken out. Add your own if containerd is to read {own[0]}."
    return Change(changes | files.differing({_SETUP: None}), is_safe and loses_path, note)


def would_be_left_behind_by(program: Path) -> bool:
    """Whether containerd is set up for a mirror that this release of `yurthub` does not have."""
    return (
        _SETUP.exists()
        and b"--image-mirror-port" not in subprocess.run([program, "--help"], capture_output=True).stdout
    )


def take_out(seconds: float) -> None:
    """Undoes containerd's setup, in a transaction of its own. Raises UndoneError."""
    change = to_uninstall()
    with transaction(msgspec.structs.replace(Snapshot.take(change.files), restarted_units=change.units)):
        write(change.files)
        change.take_effect(seconds)
