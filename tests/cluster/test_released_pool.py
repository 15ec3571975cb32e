"""Hubs and a coordinator of the last release share a pool with this checkout's."""

import pytest

from lab.processes import eventually
from lab.released import has_release, unpack_release
from lab.rollout import slices_in
from lab.watchers import list_version
from tests.support.needs import need
from tests.support.objects import small_slice

SLICES = "discovery.k8s.io/v1/endpointslices"


@pytest.fixture(scope="module")
async def released(tmp_path_factory):
    need(await has_release(), "the repository's history")
    return await unpack_release(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("coordinator", ["released", "new"])
async def test_each_release_leads_the_other(site, cluster, namespace, released, coordinator):
    own = site.bin
    await site.issue_certificates("old", "new")
    site.bin = released if coordinator == "released" else own
    site.coordinator = site.make_coordinator(site.coordinator_port, "--data-dir", site.folder / "coordinator")
    site.bin = own
    await site.start_coordinator()
    old = await site.add_hub("old", pooled=True, program=[released / "yurthub"])
    assert await site.leader() is old
    new = await site.add_hub("new", pooled=True)
    path = slices_in(namespace)

    async def shared_by(leader, follower):
        assert await site.leader() is leader
        version = await list_version(follower.api, path)
        await follower.reads_from(SLICES, "coordinator")
        await cluster.admin.write("POST", path, small_slice(leader.name))

        async def arrived():
            listed = await follower.api.read(f"{path}?resourceVersion={version}")
            return leader.name in [each["metadata"]["name"] for each in listed["items"]]

        async def hears_of_both():
            return (await follower.status())["site"]["nodes"] == sorted([old.name, new.name])

        await eventually(arrived, f"{follower.name} to get the slice")
        await eventually(hears_of_both, f"{follower.name} to hear of its neighbour's pods")
        assert (await follower.status())["resources"][SLICES]["source"] == "coordinator"

    await shared_by(old, new)
    await old.process.stop()
    assert await site.leader() is new
    await old.start()
    await shared_by(new, old)
