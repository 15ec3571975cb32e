"""Makes the images that kubeadm asks for, from conda-forge's and Debian's programs."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Mapping
from pathlib import Path

from lab.kubeadm.registry import HOST, Registry
from lab.node.image import BUSYBOX, layer, libraries
from lab.node.machine import PATH
from lab.processes import run
from lab.programs import DNS_PACKAGES, program

SANDBOX = f"{HOST}/pause:3.10.1"
TOOLS = f"{HOST}/tools:1"
"""busybox, with iptables, nft and ip. It is also the first layer of the other images."""
ETCD_TAG, DNS_TAG = "3.5.16-0", f"v{DNS_PACKAGES[0].rpartition('=')[2]}"
_FIREWALL = [f"{family}{verb}" for family in ("iptables", "ip6tables") for verb in ("", "-save", "-restore")]
_ENVIRONMENT = {"Env": [f"PATH=/usr/local/bin:{PATH}"]}


def _installed(name: str) -> Path:
    found = shutil.which(name, path=PATH)
    assert found
    return Path(found)


class Images:
    """Pushes images that each add some programs to `TOOLS`."""

    def __init__(self, registry: Registry) -> None:
        self._registry, self._tools = registry, b""

    async def push(self, name: str, programs: Mapping[str, Path], **config: object) -> str:
        """`programs` are by their paths in the image. Returns the name by which nodes pull it."""
        files = {path.lstrip("/"): source.read_bytes() for path, source in programs.items()}
        own = layer(files | await libraries(programs.values()), {})
        return await self._registry.push(name, self._tools, own, config=_ENVIRONMENT | config)

    async def push_kubernetes(self, version: str, etcd: Path) -> None:
        await self._push_tools()
        names = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")
        programs = {name: await program(name) for name in names}
        dns = {"/coredns": await program("coredns", DNS_PACKAGES)}
        await asyncio.gather(
            *(self.push(f"{name}:{version}", {f"/usr/local/bin/{name}": path}) for name, path in programs.items()),
            self.push(f"etcd:{ETCD_TAG}", {"/usr/local/bin/etcd": etcd}),
            self.push(f"coredns:{DNS_TAG}", dns, Entrypoint=["/coredns"]),
        )

    async def _push_tools(self) -> None:
        programs = {f"usr/sbin/{name}": _installed(name) for name in ("xtables-nft-multi", "nft", "ip")}
        programs |= {str(each)[1:]: each for each in Path("/usr/lib").glob("*/xtables/*.so")}
        files = {path: source.read_bytes() for path, source in (programs | {"bin/busybox": BUSYBOX}).items()}
        commands = (await run(BUSYBOX, "--list")).checked().split()
        links = {f"bin/{name}": "busybox" for name in commands if name not in ("busybox", "ip")}
        links |= {f"usr/sbin/{name}": "xtables-nft-multi" for name in _FIREWALL}
        files["etc/protocols"] = Path("/etc/protocols").read_bytes()
        self._tools = layer(files | await libraries(programs.values()), links, ("tmp", "www"))
        for name in (TOOLS, SANDBOX):
            waits = _ENVIRONMENT | {"Cmd": ["sleep", "2147483647"], "Labels": {"name": name}}
            await self._registry.push(name.removeprefix(f"{HOST}/"), self._tools, config=waits)
