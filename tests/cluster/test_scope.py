"""The set of pool-scope resources changes while the hubs run."""

import time
from contextlib import AsyncExitStack

import pytest

from kubewire.runtime.tasks import TaskOwner
from lab.processes import eventually
from lab.rollout import SLICES
from lab.watchers import Watcher, list_version, watch_from
from tests.robustness.history import Client, History
from tests.robustness.promises import violations
from tests.robustness.recorders import inform, listed, record_truth
from tests.support.accounts import grant
from tests.support.definitions import DEFINITIONS, define, versions

GROUP = "birds.example.com"
GEESE = f"{GROUP}/v1/geese"


@pytest.fixture
async def hubs(own_cluster, own_site):
    made = await own_site.start_pool("abc", "--pool-scope-resources", f"/v1/services,/v1/endpoints,{SLICES}")
    for hub in made:
        for group, plural in (("", "nodes"), (GROUP, "geese")):
            await grant(
                own_cluster,
                f"system:node:{hub.name}",
                {"apiGroups": [group], "resources": [plural], "verbs": ["list", "watch"]},
            )
    return made


async def name_in_node_pool(cluster, site, *resources):
    named = [dict(zip(("group", "version", "resource"), each.split("/"), strict=True)) for each in resources]
    pools = "/apis/apps.openyurt.io/v1beta2/nodepools"
    if (await cluster.admin.get(pools)).status == 404:
        await define(cluster, "apps.openyurt.io", "nodepools", "NodePool", "v1beta2")
        for name, spec in (
            (site.pool, {}),
            ("another", {"poolScopeMetadata": [{"group": "", "version": "v1", "resource": "events"}]}),
        ):
            await cluster.admin.write(
                "POST",
                pools,
                {
                    "apiVersion": "apps.openyurt.io/v1beta2",
                    "kind": "NodePool",
                    "metadata": {"name": name},
                    "spec": spec,
                },
            )
    await cluster.admin.write("PATCH", f"{pools}/{site.pool}", {"spec": {"poolScopeMetadata": named}})

    async def taken_up():
        return all(
            [
                (await hub.status())["poolScope"][3:] == [each for each in resources if "secrets" not in each]
                for hub in site.hubs
            ]
        )

    await eventually(taken_up, "the hubs to take up the NodePool's set")


def bird(name, kind="Goose"):
    return {"apiVersion": f"{GROUP}/v1", "kind": kind, "metadata": {"name": name}}


async def touch(admin, path):
    """A follower that listed before its leader leaves the cloud only after an event or a bookmark, which is rare."""
    await admin.write("PATCH", path, {"metadata": {"labels": {"touched": str(time.monotonic_ns())}}})


async def until_shared(admin, follower, resource, path):
    async def shared():
        state = (await follower.status())["resources"].get(resource, {})
        if state.get("live") and state["source"] == "cloud":
            await touch(admin, path)
        return state.get("live") and state["source"] == "coordinator"

    await eventually(shared, f"{follower.name} to read {resource} from the pool")


async def test_nodes_and_a_custom_resource_become_pool_scope_and_then_cross_the_link_once(own_cluster, own_site, hubs):
    admin = own_cluster.admin
    paths = {"/v1/nodes": "/api/v1/nodes", GEESE: await define(own_cluster, GROUP, "geese", "Goose")}
    await admin.write("POST", paths["/v1/nodes"], {"metadata": {"name": "one"}})
    await admin.write("POST", paths[GEESE], bird("one"))
    histories = {path: History(listed(await admin.read(path))) for path in paths.values()}
    rounds = iter(range(1000))

    async def copies_of_each_change():
        """How many times the same 40 KB events crossed the site's links."""
        before, count = own_site.link_bytes, 10
        for path in [*paths.values()] * count:
            await admin.write(
                "PATCH", f"{path}/one", {"metadata": {"annotations": {"note": f"{next(rounds):8}" * 5000}}}
            )
        expected = {path: listed(await admin.read(path)).items for path in paths.values()}
        await eventually(
            lambda: all(each.cache() == expected[path] for path in histories for each in histories[path].clients),
            "every client",
        )
        return round((own_site.link_bytes - before) / (2 * count * 40_000))

    async with AsyncExitStack() as stack:
        stack.push_async_callback((tasks := TaskOwner()).close)
        for path, history in histories.items():
            tasks.spawn(record_truth(admin, path, history))
            for hub in hubs:
                history.clients.append(Client(hub.name))
                tasks.spawn(inform(hub.api, path, history.clients[-1]))
        await eventually(
            lambda: all(len(each.reads) > 1 for history in histories.values() for each in history.clients),
            "the watches",
        )
        assert await copies_of_each_change() == 3

        await name_in_node_pool(own_cluster, own_site, *paths, "/v1/secrets")
        for resource, path in paths.items():
            await hubs[0].reads_from(resource, "cloud")
            for hub in hubs[1:]:
                await until_shared(admin, hub, resource, f"{path}/one")
        assert await copies_of_each_change() == 1
        assert "Secrets cannot be pool-scope" in (await hubs[1].command("health")).out

        await name_in_node_pool(own_cluster, own_site)
        assert await copies_of_each_change() == 3
        await eventually(lambda: not any(map(violations, histories.values())), "histories that keep every promise")
    assert [(await hub.status())["resources"] for hub in hubs] == [{}, {}, {}]


@pytest.mark.long
async def test_a_definition_can_appear_change_go_and_come_back_as_another_kind(own_cluster, own_site, hubs):
    admin, follower, path = own_cluster.admin, hubs[1], f"/apis/{GEESE}"
    await name_in_node_pool(own_cluster, own_site, GEESE)
    assert (await follower.api.get(path)).status == 404

    async def agrees():
        async def equal():
            ours, theirs = [(await api.get(f"{path}?resourceVersion=0")).json for api in (follower.api, admin)]
            state = (await follower.status())["resources"][GEESE]
            shared = state["live"] and state["source"] == "coordinator"
            if state["live"] and not shared and theirs.get("items"):
                await touch(admin, f"{path}/{theirs['items'][0]['metadata']['name']}")
            return (
                shared and "items" in theirs and (ours["kind"], ours.get("items")) == (theirs["kind"], theirs["items"])
            )

        await eventually(equal, "the follower to have the apiserver's objects from the pool")

    await define(own_cluster, GROUP, "geese", "Goose")
    await admin.write("POST", path, bird("one"))
    await agrees()

    # A new default changes every object, and none of their versions.
    definition = f"{DEFINITIONS}/geese.{GROUP}"
    await admin.write(
        "PATCH", definition, {"spec": {"versions": versions(colour={"type": "string", "default": "grey"})}}
    )

    async def defaulted():
        return (await admin.get(f"{path}?resourceVersion=0")).json.get("items", [{}])[0].get("colour")

    await eventually(defaulted, "the apiserver to apply the default")
    await agrees()

    async with Watcher(follower.api, watch_from(path, await list_version(follower.api, path))) as watcher:
        await admin.write("DELETE", definition)
        await watcher.wait_until_ended()
    assert [each["type"] for each in watcher.events] == ["DELETED"]
    assert (await follower.api.get(f"{path}?resourceVersion=0")).status == 404

    await define(own_cluster, GROUP, "geese", "Gander")
    await admin.write("POST", path, bird("two", "Gander"))
    await agrees()
