"""Makes the lab's internet, and the router through which each site reaches it. Both carry IPv4 and IPv6."""

from __future__ import annotations

import asyncio
import ctypes
import itertools
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.node.machine import PATH
from lab.processes import Daemon, run

IPV4, IPV6 = "IPv4", "IPv6"
_PUBLIC = {IPV4: "198.51.100.{}", IPV6: "2001:db8::{}"}
_PRIVATE = {IPV4: "192.168.1.{}", IPV6: "fd00:1::{}"}
_cables = itertools.count(1)
_redials = itertools.cycle(range(150, 250))
_CLONE_NEWNET = 0x40000000


def add_address(address: str, interface: str) -> str:
    """Returns the step for `ip -batch` that gives an interface its address."""
    return (
        f"address add {address}/64 dev {interface} nodad"
        if ":" in address
        else f"address add {address}/24 dev {interface}"
    )


class Switch:
    """A bridge in a network namespace of its own. It has address 1 of its range, and is its machines' gateway."""

    def __init__(self, log: Path, ranges: dict[str, str]) -> None:
        self._holder = Daemon(log, "unshare", "--net", "sleep", "infinity", ready=self._is_apart)
        self._ranges = ranges

    def address(self, number: int, family: str) -> str:
        return self._ranges[family].format(number)

    async def start(self) -> None:
        await self._holder.start()
        await self.ip("link set lo up", "link add switch address 02:00:00:00:00:01 type bridge", "link set switch up")
        await self.ip(*(add_address(self.address(1, family), "switch") for family in self._ranges))

    async def close(self) -> None:
        await self._holder.kill()

    def _is_apart(self) -> bool:
        return os.readlink(f"/proc/{self._holder.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def inside(self) -> list[object]:
        """Returns a command prefix that runs a command in this network, with this computer's files."""
        return ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]

    def listen(self, port: int) -> socket.socket:
        """Returns a socket that listens in this network."""

        def make() -> socket.socket:
            with open(f"/proc/{self._holder.pid}/ns/net") as network:
                if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "cannot enter the network")
            return socket.create_server(("", port))

        with ThreadPoolExecutor(1) as thread:  # which ends, and so takes its network with it
            return thread.submit(make).result()

    async def run(self, *command: object, stdin: str = "") -> str:
        return (await run(*self.inside(), *command, stdin=stdin, env={"PATH": PATH})).checked()

    async def ip(self, *steps: str) -> None:
        await self.run("ip", "-batch", "-", stdin="\n".join(steps) + "\n")

    async def plug(self, pid: int, number: int) -> None:
        """Gives that process's network an `eth0` on this switch, with the same MAC address at each boot."""
        port, peer = f"port{next(_cables)}", f"name eth0 address 02:00:00:00:01:{number:02x} netns {pid}"
        await self.ip(f"link add {port} type veth peer {peer}", f"link set {port} master switch up")


class Internet(Switch):
    """The network that the cloud, the registry and every site's router are plugged into."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "internet.log", _PUBLIC)


class Router(Switch):
    """A site's LAN, with NAT to the internet. All sites use the same private addresses."""

    def __init__(self, folder: Path, internet: Internet, number: int) -> None:
        super().__init__(folder / f"router-{number}.log", _PRIVATE)
        self._internet, self._number = internet, number
        self.public_address = internet.address(number, IPV4)
        """Until it redials."""

    async def start(self) -> None:
        await super().start()
        await self._internet.plug(self._holder.pid, self._number)
        await self.ip(*(add_address(self._internet.address(self._number, each), "eth0") for each in _PUBLIC))
        await self.ip("link set eth0 up")
        await self.run("sysctl", "-w", "net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")
        rules = """
            table inet router {
                chain out { type nat hook postrouting priority srcnat; oifname eth0 masquerade; }
                chain link { type filter hook forward priority filter; }
            }
        """
        await self.run("nft", "-f", "-", stdin=rules)

    async def cut(self) -> None:
        """Drops all that would cross the link, with no error to either side."""
        await self.run(
            "nft", "add rule inet router link iifname eth0 drop; add rule inet router link oifname eth0 drop"
        )

    async def mend(self) -> None:
        await self.run("nft", "flush chain inet router link")

    async def redial(self, seconds: float) -> None:
        """Cuts the link for a while. It comes back with another IPv4 address, so no connection survives."""
        await self.cut()
        await asyncio.sleep(seconds)
        await self.run("ip", "-4", "address", "flush", "dev", "eth0")
        await self.ip(add_address(self._internet.address(next(_redials), IPV4), "eth0"))
        await self.mend()

    async def count(self, *ports: int) -> None:
        """Begins to count the IP bytes that the link carries from and to these ports of the internet's."""
        listed = ", ".join(map(str, ports))
        rules = f"""
            add table inet counts; delete table inet counts
            table inet counts {{
                chain link {{
                    type filter hook forward priority filter + 1
                    iifname eth0 tcp sport {{ {listed} }} counter
                    oifname eth0 tcp dport {{ {listed} }} counter
                }}
            }}
        """
        await self.run("nft", "-f", "-", stdin=rules)

    async def counted(self) -> list[int]:
        """Returns the bytes towards the site, and those from it."""
        listed = json.loads(await self.run("nft", "--json", "list chain inet counts link"))["nftables"]
        return [each["rule"]["expr"][-1]["counter"]["bytes"] for each in listed if "rule" in each]

    async def queued(self) -> int:
        """Returns the bytes that wait in the queue of a throttled link."""
        return int(json.loads(await self.run("tc", "-s", "-j", "qdisc", "show", "dev", "switch"))[0]["backlog"])

    async def throttle(self, bits_a_second: int | None, queue: str = "200ms") -> None:
        """Limits what the site receives. None lifts the limit."""
        limit = ("tbf", "rate", bits_a_second, "burst", "16kb", "latency", queue) if bits_a_second else ("pfifo",)
        await self.run("tc", "qdisc", "replace", "dev", "switch", "root", *limit)
