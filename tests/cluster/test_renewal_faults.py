"""Passing faults while a certificate is being got, and what a new certificate does to the connections."""

import asyncio
import itertools
import re

import pytest

from kubewire.pki.pem import Pem
from kubewire.runtime.tasks import TaskOwner
from lab.joining import invite
from lab.processes import eventually
from tests.cluster.test_access import user_of
from tests.support.certificates import is_healthy, requests_of, status_when


@pytest.fixture(scope="module")
def cluster(kubeadm_cluster):
    return kubeadm_cluster


async def test_a_hub_stays_with_its_apiserver_when_its_certificate_changes(cluster, site):
    hub, second = await site.make_hub("a"), await site.link()
    hub.process.command += ["--server-addr", f"{hub.link.url},{second.url}"]
    await hub.link.cut()
    await hub.start()
    await is_healthy(hub)
    await hub.link.restore()
    hub.link.stall()
    cluster.kubeconfig(hub.kubeconfig, hub.link.url, cluster.node_identity(hub.name).embedded())
    await eventually(lambda: "took up a changed credential" in hub.process.log(), "the new certificate")
    assert await user_of(hub.api) == f"system:node:{hub.name}"
    assert hub.link.connections == 0


@pytest.mark.long
@pytest.mark.parametrize("step", range(1, 32, 2))
async def test_a_reset_at_any_step_of_a_renewal_leaves_nothing_behind(cluster, site, step):
    hub = await site.add_hub("a", join=(await invite(cluster)).flags)
    await is_healthy(hub)
    await hub.process.stop()
    own = hub.folder / "pki" / "node.pem"
    earlier = Pem.read(own).certificates()[0]
    own.write_text(re.sub(r"purpose \w+", "purpose other", own.read_text(), count=1))
    pieces, was_reset, tasks = itertools.count(1), asyncio.Event(), TaskOwner()

    async def reset():
        await hub.link.cut()
        await hub.link.restore()
        was_reset.set()

    hub.link.tap = lambda: lambda _up, _data: next(pieces) == step and tasks.spawn(reset())
    await hub.start()
    await eventually(lambda: Pem.read(own).certificates()[0] != earlier, "a new certificate")
    while not was_reset.is_set():
        await hub.api.get("/version")
    await status_when(hub, lambda now: not now["problems"] and not now["certificates"]["node"]["reason"], "no problem")
    assert await user_of(hub.api) == f"system:node:{hub.name}"
    assert (len(await requests_of(hub, "node")), (await hub.status())["cloud"]["protocol"]) == (2, "HTTP/2")
