"""Runs a site's coordinators with an etcd beside each, as processes on addresses of loopback.

It does what the manager and kubelet do for their pods: it lists them in a roster, and keeps starting each etcd.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import shutil
import time
import uuid
from pathlib import Path

import aiohttp

from coordinator.manager.manifests import Placement
from coordinator.manager.rosters import rosters_to_give
from kubewire.runtime.files import replace_file
from kubewire.runtime.tasks import TaskOwner
from lab.api import Api
from lab.processes import Daemon, as_flags, eventually, free_port
from lab.site import Site

_RESTART_SECONDS = 0.3
HOSTS = [f"127.0.0.{number}" for number in range(11, 16)]


class EtcdPod:
    """One coordinator and its etcd. Its folder is the pod's emptyDir."""

    def __init__(self, pods: EtcdPods, host: str) -> None:
        site, uid = pods.site, str(uuid.uuid4())
        self.host, self.data = host, site.folder / f"pod-{uid}" / "data"
        self.roster_file = self.data.with_name("roster")
        replace_file(self.roster_file, b"")
        url = f"https://{host}:{site.coordinator_port}"
        self.placement = Placement(False, f"{time.time():020.6f}", uid, site.pool, url, uid, "")
        settings = {"pool": site.pool, "pki-dir": site.pki / "coordinator", "data-dir": self.data}
        settings |= {"bind-address": host, "port": site.coordinator_port}
        settings |= {"etcd-roster": self.roster_file, "etcd-port": pods.etcd_port}
        self.probes = Api(f"http://{host}:{pods.etcd_port + 2}")
        command = (site.bin / "pool-coordinator", "serve", *as_flags(settings))
        self.coordinator = Daemon(self.data.with_name("coordinator.log"), *command, ready=self.reason)
        self.config = self.data / "etcd" / "config.json"
        self.etcd = Daemon(self.data.with_name("etcd.log"), pods.binary, "--config-file", self.config)
        self._kubelet = TaskOwner()
        site.on_close(self.probes.close)
        site.on_close(self.power_off)

    async def power_on(self) -> None:
        await self.coordinator.start()
        self._kubelet.spawn(self._keep_starting_etcd())

    async def power_off(self) -> None:
        await self._kubelet.close()
        await asyncio.gather(self.coordinator.kill(), self.etcd.kill())

    def wipe(self) -> None:
        shutil.rmtree(self.data)

    async def reason(self) -> str:
        return (await self.probes.get("/readyz")).body.decode().strip()

    async def _keep_starting_etcd(self) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                if not self.etcd.running and (await self.probes.get("/startupz")).status == 200:
                    await self.etcd.start(wait=False)
            await asyncio.sleep(_RESTART_SECONDS)


class EtcdPods:
    """The pods of one site's Deployment of coordinators."""

    def __init__(self, site: Site, binary: Path, replicas: int) -> None:
        self.site, self.binary, self.replicas = site, binary, replicas
        self.etcd_port = free_port()  # no other lab has it, nor listens on these addresses
        self.pods: list[EtcdPod] = []

    async def add(self, host: str) -> EtcdPod:
        self.pods.append(pod := EtcdPod(self, host))
        self.publish()
        await pod.power_on()
        return pod

    async def delete(self, pod: EtcdPod) -> None:
        if pod.coordinator.running:
            (await pod.probes.get("/prestop")).checked()
        await pod.power_off()
        self.pods.remove(pod)
        self.publish()

    def evict(self, pod: EtcdPod) -> None:
        """Marks a pod as being deleted, as stays the case while its node is silent."""
        pod.placement = dataclasses.replace(pod.placement, leaving=True)
        self.publish()

    def publish(self) -> None:
        by_uid = {each.placement.uid: each for each in self.pods}
        for placed, text in rosters_to_give([each.placement for each in self.pods], self.replicas, int(time.time())):
            by_uid[placed.uid].placement = dataclasses.replace(placed, roster=text)
            replace_file(by_uid[placed.uid].roster_file, text.encode())

    async def settled(self, voters: int) -> None:
        """Waits until every running pod is ready, and that many of them vote."""

        async def is_settled() -> bool:
            replies = [await each.probes.get("/readyz") for each in self.pods if each.coordinator.running]
            voting = [each for each in replies if f"a quorum of its {voters} voters".encode() in each.body]
            return len(voting) == voters and all(each.status == 200 for each in replies)

        await eventually(is_settled, f"etcd to have {voters} voters", 120, longest_pause=0.3)


async def start_etcd_pods(site: Site, binary: Path, count: int, *nodes: str) -> EtcdPods:
    """Starts that many pods, and issues the nodes' certificates. Hubs added later are given all of `HOSTS`."""
    await site.issue_certificates(*nodes, hosts=HOSTS)
    site.coordinator_url = ",".join(f"https://{each}:{site.coordinator_port}" for each in HOSTS)
    pods = EtcdPods(site, binary, count)
    await asyncio.gather(*(pods.add(each) for each in HOSTS[:count]))
    await pods.settled(count - (count + 1) % 2)
    return pods
