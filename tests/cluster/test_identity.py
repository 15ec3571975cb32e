"""A hub with no flags for its name and its pool, and one whose credential comes from a plugin."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import load_kubeconfig
from lab.fleet import relabel
from lab.manager import register
from lab.processes import eventually
from poolapi.contract import POOL_LABEL
from tests.cluster.conftest import checked_site
from tests.support.accounts import EVERYTHING, make_account
from tests.support.managed import DEPLOYMENTS, CoordinatorPod, managed_cluster, when_there

SERVICES = "/api/v1/services?resourceVersion=0"


@pytest.fixture(scope="module")
async def managed(tmp_path_factory):
    async with managed_cluster(tmp_path_factory.mktemp("identity")) as running:
        yield running


async def unnamed_hub(site, short, *flags):
    hub = await site.make_hub(short, *flags)
    at = hub.process.command.index("--node-name")
    del hub.process.command[at : at + 2]
    await hub.start()
    return hub


async def shows(hub, **wanted):
    async def does():
        found = await hub.status()
        return found.items() >= wanted.items() and found

    return await eventually(does, f"{hub.name} to show {wanted}")


@pytest.mark.long
async def test_a_hub_follows_its_label_into_a_pool_and_out_and_remembers_it_offline(managed):
    async with checked_site(managed) as site:
        hub, deployment = await unnamed_hub(site, "a"), f"{DEPLOYMENTS}/pool-{site.pool}"
        await register(managed, hub.name, site.pool)
        await when_there(managed, deployment, lambda found: found["spec"]["replicas"] == 0)
        await shows(hub, node=hub.name, pool=site.pool, role="standalone", health="healthy")

        await register(managed, site.node_name("b"), site.pool)
        await when_there(managed, deployment, lambda found: found["spec"]["replicas"] == 2)
        await CoordinatorPod(site, "127.0.0.1").start()
        await shows(hub, role="leader", health="healthy")
        await hub.link.cut()
        await hub.process.stop()
        await hub.start()
        await shows(hub, pool=site.pool, role="follower")

        await hub.link.restore()
        await relabel(managed, f"/api/v1/nodes/{hub.name}", {POOL_LABEL: None})
        await shows(hub, pool=None, role="standalone", health="healthy")


@pytest.mark.parametrize(
    ("flags", "label", "said"),
    [
        (["--nodepool-name", "shpo"], "shop", "the Node's label says shop"),
        (["--node-name", "other"], "shop", "takes this node for other, but its certificate says"),
        (["--enable-coordinator", "--nodepool-name", "shop"], "", "the Node is in no pool"),
    ],
)
async def test_a_flag_that_disagrees_with_the_cluster_is_a_fault(managed, flags, label, said):
    async with checked_site(managed) as site:
        await register(managed, site.node_name("a"), label)
        hub = await unnamed_hub(site, "a", *flags)

        async def faults():
            return (await hub.status())["identity"]["faults"]

        assert said in (await eventually(faults, "the fault"))[0]
        health, doctor = (
            await hub.command("health"),
            await hub.command("doctor", "--root-dir", hub.folder, "--checks=identity"),
        )
        assert (health.code, said in health.out, doctor.code, said in doctor.out) == (1, True, 1, True)


async def test_the_cache_of_a_hub_that_went_by_the_host_name_is_kept(site):
    hub = await unnamed_hub(site, "a")
    await hub.api.read(SERVICES)
    await hub.process.stop()
    origin = hub.folder / "cache" / "origin.json"
    origin.write_text(
        origin.read_text().replace(hub.name, json.loads((hub.folder / "identity.json").read_text())["hostName"])
    )
    await hub.link.cut()
    await hub.start()
    assert (await hub.api.read(SERVICES))["items"]


def use_plugin(cluster, path, server):
    """Returns a function that sets what the plugin gives. With no status, it fails."""
    answer, version = path.with_name("answer"), "client.authentication.k8s.io/v1"
    cluster.kubeconfig(path, server, {"exec": {"apiVersion": version, "command": "cat", "args": [str(answer)]}})

    def give(**status):
        answer.unlink(missing_ok=True)
        if status:
            answer.write_text(json.dumps({"apiVersion": version, "status": status}))

    return give


async def test_a_plugins_credential_is_renewed_and_the_hub_starts_offline_while_the_plugin_fails(site, namespace):
    cluster, hub = site.cluster, await site.make_hub("a")
    give, account = (
        use_plugin(cluster, hub.kubeconfig, hub.link.url),
        await make_account(cluster, namespace, "a", EVERYTHING),
    )

    async def is_taken_for(user):
        review = await hub.api.call(
            "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {"kind": "SelfSubjectReview"}
        )
        return review.status == 201 and review.json["status"]["userInfo"]["username"] == user

    give(token=account.token, expirationTimestamp=(datetime.now(UTC) + timedelta(seconds=3)).isoformat())
    await hub.start()
    await eventually(lambda: is_taken_for(account.user), "the plugin's token to be used")
    give(clientCertificateData=hub.identity.certificate.read_text(), clientKeyData=hub.identity.key.read_text())
    await eventually(lambda: is_taken_for(f"system:node:{hub.name}"), "its certificate to be used")
    listed = await hub.api.read(SERVICES)
    await hub.process.stop()

    give()
    await hub.start()
    assert (await hub.api.read(SERVICES))["items"] == listed["items"]
    assert "the credential plugin cat: it exited with 1" in (await hub.command("health")).out
    give(token=account.token)
    await eventually(lambda: is_taken_for(account.user), "the plugin to be tried again")
    assert account.token not in hub.process.log()


async def test_the_other_programs_run_a_plugin_again_after_a_401(cluster, admin_account, tmp_path):
    give = use_plugin(cluster, tmp_path / "kubeconfig", cluster.url)
    give(token="refused")
    client = ApiClient.from_files(lambda: load_kubeconfig(tmp_path / "kubeconfig"), "test")
    (refusal,) = await asyncio.gather(client.call("GET", SERVICES), return_exceptions=True)
    give(token=admin_account.token)
    assert (refusal.code, bool((await client.call("GET", SERVICES))["items"])) == (401, True)
    await client.close()
