"""Runs an image registry on the lab's internet, and pushes images to it."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from lab.kubeadm.network import IPV4, Internet
from lab.node.image import docker_archive
from lab.processes import Daemon

HOST = "registry.lab.invalid:5000"
"""The name at which machines reach the registry. It is in their /etc/hosts."""


class Registry:
    """Debian's docker-registry, over plain HTTP."""

    def __init__(self, folder: Path, internet: Internet) -> None:
        self._internet = internet
        self.address = f"{internet.address(1, IPV4)}:5000"
        """Where the workstation reaches it."""
        self._folder = folder

    async def start(self) -> Daemon:
        settings, storage = (
            self._folder / "registry.yaml",
            {"filesystem": {"rootdirectory": f"{self._folder}/registry"}},
        )
        settings.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": ":5000"}}))
        command = (*self._internet.inside(), "docker-registry", "serve", settings)
        daemon = Daemon(self._folder / "registry.log", *command, ready=self._listens)
        await daemon.start()
        return daemon

    async def _listens(self) -> bool:
        return bool(await self._internet.run("ss", "-Hltn"))

    async def push(self, name: str, *layers: bytes, config: Mapping[str, object]) -> str:
        """Pushes an image of these tar archives as NAME:TAG, and returns the name by which nodes pull it."""
        with tempfile.NamedTemporaryFile() as archive:
            archive.write(docker_archive(f"{HOST}/{name}", layers, config))
            archive.flush()
            flags = ("--quiet", "--dest-tls-verify=false", "--dest-compress-level=1", "--dest-compress-format=gzip")
            target = f"docker://{self.address}/{name}"
            await self._internet.run("skopeo", "copy", *flags, f"docker-archive:{archive.name}", target)
        return f"{HOST}/{name}"
