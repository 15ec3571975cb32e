"""Inspects the running kubelet, and builds the systemd drop-in that sends it through the hub."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kubewire.errors import ConfigError, describe
from kubewire.runtime.documents import read_mapping, read_text
from yurthub.cli.install import layout, units

_CERTIFICATES = "/var/lib/kubelet/pki"
# The last of a repeated flag counts. If kubelet went on renewing its certificate, it would show that one to the
# hub, which cannot forward it.
_THROUGH_THE_HUB = [
    f"--kubeconfig={layout.KUBELET_KUBECONFIG}",
    "--bootstrap-kubeconfig=",
    "--rotate-certificates=false",
]


def flag_value(arguments: Sequence[str], name: str) -> str:
    """Returns a flag's value as kubelet reads it, where the last one counts. Empty if it is not given."""
    value = ""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        written, equals, attached = argument.partition("=")
        if written.replace("_", "-") == name:
            value = attached if equals else following
    return value


@dataclass(frozen=True)
class Kubelet:
    """A running kubelet's process: its command line, environment and working directory."""

    pid: int
    arguments: list[str]
    environment: dict[str, str] = field(repr=False)
    folder: Path

    @classmethod
    def running(cls) -> Kubelet | None:
        """Returns the main process of kubelet.service, or None if it is not running. Raises ConfigError."""
        if not (pid := units.main_pid(layout.KUBELET)):
            return None
        process = Path("/proc", str(pid))
        try:
            arguments, variables = (
                os.fsdecode((process / name).read_bytes()).split("\0")[:-1] for name in ("cmdline", "environ")
            )
            folder = Path(os.readlink(process / "cwd"))
        except (FileNotFoundError, ProcessLookupError):
            return None
        except OSError as error:
            raise ConfigError(f"{error.filename}: {describe(error)}") from None
        return cls(pid, arguments, dict(each.partition("=")[::2] for each in variables), folder) if arguments else None

    def _kubeconfig(self, arguments: Sequence[str]) -> Path | None:
        value = flag_value(arguments, "--kubeconfig")
        return self.folder / value if value else None

    @property
    def kubeconfig(self) -> Path | None:
        return self._kubeconfig(self.arguments)

    @property
    def own_kubeconfig(self) -> Path | None:
        """The kubeconfig that kubelet would use without the hub's drop-in."""
        return self._kubeconfig([each for each in self.arguments if each != _THROUGH_THE_HUB[0]])

    def credential_files(self) -> list[str]:
        """Returns its own kubeconfig, and a second file that `kubeadm reset` removes if there is one.

        That is its rotated certificate, or else its configuration.
        """
        certificates = self.folder / (flag_value(self.arguments, "--cert-dir") or _CERTIFICATES)
        others = (certificates / "kubelet-client-current.pem", self.folder / flag_value(self.arguments, "--config"))
        second = [str(each) for each in others if each.is_file()][:1]
        return [str(self.own_kubeconfig), *second] if self.own_kubeconfig else []


def cluster_in(kubeconfig: Path) -> dict[str, str]:
    """Returns the cluster of the kubeconfig's current context, even if a hub cannot use the rest of the file.

    Raises ConfigError.
    """
    document = read_mapping(kubeconfig)
    with contextlib.suppress(KeyError, TypeError, AttributeError, StopIteration):
        context = next(each for each in document["contexts"] if each["name"] == document["current-context"])
        cluster = next(each for each in document["clusters"] if each["name"] == context["context"]["cluster"])
        found = {name: value for name, value in cluster["cluster"].items() if isinstance(value, str)}
        if "server" in found:
            return found
    raise ConfigError(f"{kubeconfig}: its current context names no server")


def drop_in() -> str:
    """Returns the text of kubelet's drop-in, built from the unit's current ExecStart. Raises ConfigError."""
    paths = [units.show(layout.KUBELET, "FragmentPath"), *units.show(layout.KUBELET, "DropInPaths").split()]
    others = [Path(path) for path in paths if path and path != str(layout.KUBELET_DROP_IN)]
    for path in others[1:]:
        if path.name > layout.KUBELET_DROP_IN.name and units.start_command([read_text(path)]):
            raise ConfigError(f"{path}: would undo {layout.KUBELET_DROP_IN.name}; give it a name that sorts before")
    if not (command := units.start_command([read_text(path) for path in others])):
        raise ConfigError(f"{layout.KUBELET} has no ExecStart")
    return (
        "# Written by `yurthub install`. ExecStartPre copies kubelet's own ExecStart here when that changes.\n"
        f"[Unit]\nWants={layout.SERVICE}\nAfter={layout.SERVICE}\n\n"
        f"[Service]\nExecStartPre=-{layout.HOME}/bin/yurthub reconcile --kubelet-starts\n"
        f"ExecStart=\nExecStart={command} {' '.join(_THROUGH_THE_HUB)}\n"
    )
