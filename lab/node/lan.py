"""Simulates a site's LAN: a switch, in a network namespace of its own, that nodes are plugged into at each boot."""

from __future__ import annotations

import os

from lab.node.network import Network
from lab.processes import Daemon, as_flags, run
from lab.site import Site

ADDRESS = "10.200.0.254"
"""The switch's own address, at which it can run the coordinator."""


class Lan:
    """Connects lab nodes through a Linux bridge, and can unplug each of them."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._holder = Daemon(site.folder / "lan.log", "unshare", "--net", "sleep", "infinity", ready=self._is_apart)
        self._cables = 0
        self._plugged: dict[int, str] = {}

    async def start(self) -> None:
        """Creates the switch, which is removed with the site."""
        self._site.on_close(self._holder.kill)
        await self._holder.start()
        await self._ip(f"""
            link set lo up
            link add switch address 02:00:00:00:00:fe type bridge
            address add {ADDRESS}/24 dev switch
            link set switch up
        """)

    def _is_apart(self) -> bool:
        return os.readlink(f"/proc/{self._holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def inside(self) -> list[object]:
        """Returns a command prefix that runs a command on the switch."""
        return ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]

    async def _ip(self, steps: str) -> None:
        (await run(*self.inside(), "ip", "-batch", "-", stdin=steps)).checked()

    async def plug(self, network: Network) -> None:
        """Connects a node with a new veth pair. The pair of an earlier boot went with that boot's namespace."""
        self._cables += 1
        port = self._plugged[network.number] = f"port{self._cables}"
        await self._ip(
            f"link add {port} type veth peer name cable netns {network.machine.pid}\nlink set {port} master switch up"
        )
        # The same at each boot, as a real one is, or the others would go on sending to the old.
        steps = f"link set eth0 address 02:00:00:00:00:{network.number:02x}\nlink set cable master eth0 up"
        (await network.machine.run("ip", "-batch", "-", stdin=steps)).checked()

    async def set_cable(self, network: Network, *, up: bool) -> None:
        await self._ip(f"link set {self._plugged[network.number]} {'up' if up else 'down'}")

    async def start_coordinator(self, *short_names: str) -> Daemon:
        """Starts the site's coordinator on the switch. Hubs that are made with `pooled` from now on use it."""
        site = self._site
        await site.issue_certificates(*short_names, hosts=(ADDRESS,))
        settings = {"pool": site.pool, "pki-dir": site.pki / "coordinator", "data-dir": site.folder / "coordinator"}
        flags = as_flags(settings | {"bind-address": ADDRESS, "port": site.coordinator_port})

        async def listens() -> bool:
            return bool((await run(*self.inside(), "ss", "-Hltn")).checked())

        command = (*self.inside(), site.bin / "pool-coordinator", "serve", *flags)
        site.coordinator = Daemon(site.folder / "coordinator.log", *command, ready=listens)
        site.coordinator_url = f"https://{ADDRESS}:{site.coordinator_port}"
        site.on_close(site.coordinator.kill)
        await site.coordinator.start()
        return site.coordinator


async def start_lan(site: Site) -> Lan:
    lan = Lan(site)
    await lan.start()
    return lan
