"""Runs a real containerd that only pulls, and asks it for images as kubelet does."""

from __future__ import annotations

import asyncio
from pathlib import Path

from kubewire.errors import MachineError
from lab.processes import Daemon
from yurthub.cli.node import grpc
from yurthub.cli.node.runtime import Runtime


def _field(number: int, content: bytes) -> bytes:
    size = len(content)
    return bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + content


class Containerd:
    """One containerd with its own folders. It needs root, and makes no container."""

    def __init__(self, folder: Path, registry_settings: str = "") -> None:
        folder.mkdir()
        self.config, self.socket, self.root = folder / "config.toml", folder / "sock", folder / "root"
        self.config.write_text(f"""
version = 2
root = "{self.root}"
state = "{folder}/state"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "{self.socket}"
[plugins."io.containerd.grpc.v1.cri"]
cni = {{ bin_dir = "{folder}/cni", conf_dir = "{folder}/cni" }}
containerd = {{ snapshotter = "native" }}
{registry_settings}""")
        self.runtime = Runtime(self.socket)
        command = ("unshare", "--mount", "containerd", "--config", self.config)
        self.process = Daemon(folder / "containerd.log", *command, ready=self._answers)

    async def _answers(self) -> bool:
        try:
            await asyncio.to_thread(self.runtime.pods)
        except MachineError:
            return False
        return True

    async def pull(self, image: str, user: str = "", password: str = "") -> str:
        """Returns why the pull failed, or "" if it did not."""
        login = _field(2, _field(1, user.encode()) + _field(2, password.encode())) if user else b""
        request = _field(1, _field(1, image.encode())) + login
        try:
            await asyncio.to_thread(grpc.call, self.socket, "/runtime.v1.ImageService/PullImage", request, 200)
        except MachineError as error:
            return str(error)
        return ""
