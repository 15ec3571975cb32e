"""OpenYurt's routes for upgrades on request."""

import pytest

from tests.support.accounts import grant, make_account
from tests.support.offline import bare_pod, config_map, go_online, names, reboot_offline
from tests.support.openyurt import manifest, ota_path, set_conditions

NEWER = ("True", "v2")


@pytest.fixture(scope="module")
async def hub(shared_site):
    (shared_site.folder / "manifests").mkdir()
    return await shared_site.add_hub("a", "--static-pod-dir", shared_site.folder / "manifests")


async def owned_pod(cluster, namespace, name, node, kind="DaemonSet", **conditions):
    await bare_pod(cluster, namespace, name, node)
    path = f"/api/v1/namespaces/{namespace}/pods/{name}"
    owner = {"apiVersion": "v1" if kind == "Node" else "apps/v1", "kind": kind, "name": node, "uid": "1"}
    await cluster.admin.write("PATCH", path, {"metadata": {"ownerReferences": [owner]}})
    await set_conditions(cluster, namespace, name, **conditions)
    return path


async def post(hub, namespace, name, action="upgrade", headers=None):
    return (await hub.management.call("POST", ota_path(namespace, name, action), headers=headers)).status


def on_pods(*verbs):
    return {"apiGroups": [""], "resources": ["pods"], "verbs": list(verbs)}


async def test_a_daemon_sets_pod_is_upgraded_only_when_it_and_its_image_are_ready(cluster, hub, namespace):
    path = await owned_pod(cluster, namespace, "till", hub.name, PodNeedUpgrade=("False", "v1"), Ready=("True", ""))
    await owned_pod(cluster, namespace, "far", "elsewhere", PodNeedUpgrade=NEWER)
    await owned_pod(cluster, namespace, "web", hub.name, "ReplicaSet", PodNeedUpgrade=NEWER)
    for name, code in (("till", 403), ("far", 403), ("web", 400), ("a%3Fb", 400), ("%2E%2E", 400)):
        assert await post(hub, namespace, name) == code, name
    assert (await hub.management.get(ota_path(namespace, "till"))).status == 405
    assert await post(hub, namespace, "till", "imagepull") == 403

    await set_conditions(cluster, namespace, "till", PodNeedUpgrade=NEWER)
    assert await post(hub, namespace, "till", "imagepull") == 200
    conditions = {each["type"]: each for each in (await cluster.admin.read(path))["status"]["conditions"]}
    assert conditions.keys() == {"Ready", "PodNeedUpgrade", "PodImageReady"}
    assert {"status": "False", "message": "controllerrevision: v2"}.items() < conditions["PodImageReady"].items()
    assert await post(hub, namespace, "till") == 403
    await set_conditions(cluster, namespace, "till", PodImageReady=("True", "v1"))
    assert await post(hub, namespace, "till") == 403
    await set_conditions(cluster, namespace, "till", PodImageReady=NEWER)
    assert await post(hub, namespace, "till", "imagepull") == 200  # an image that is there stays so
    assert await post(hub, namespace, "till") == 200
    assert names(await cluster.admin.get(f"/api/v1/namespaces/{namespace}/pods")) == ["far", "web"]


async def test_a_static_pods_file_is_replaced_only_for_who_may_delete_the_pod(cluster, shared_site, hub, namespace):
    name, file = f"scale-{hub.name}", shared_site.folder / "manifests" / "scale.yaml"
    old, new = manifest(namespace, "scale", "1"), manifest(namespace, "scale", "2")
    file.write_text(old)
    path = await owned_pod(cluster, namespace, name, hub.name, "Node", PodNeedUpgrade=NEWER)
    reads = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}
    await grant(cluster, f"system:node:{hub.name}", reads, only_in=namespace)
    assert await post(hub, namespace, name) == 404
    await config_map(cluster, namespace, "yurt-static-set-scale", scale=new)
    account = await make_account(cluster, namespace, "clerk", on_pods("get"))
    assert (await post(hub, namespace, name, headers=account.headers), file.read_text()) == (403, old)
    await grant(cluster, account.user, on_pods("delete"))
    assert (await post(hub, namespace, name, headers=account.headers), file.read_text()) == (200, new)
    assert "deletionTimestamp" not in (await cluster.admin.read(path))["metadata"]


async def test_strangers_and_pages_are_refused_and_a_token_has_its_own_rights(cluster, site, hub, namespace):
    strict = await site.add_hub("a", "--node-users=")
    path = await owned_pod(cluster, namespace, "till", strict.name, PodNeedUpgrade=NEWER)
    await owned_pod(cluster, namespace, "near", hub.name, PodNeedUpgrade=NEWER)
    account = await make_account(cluster, namespace, "clerk")
    for headers, code in (({}, 403), (account.headers, 403), ({"Authorization": "Bearer wrong"}, 401)):
        assert (await strict.management.get("/pods", headers)).status == code
        for action in ("upgrade", "imagepull"):
            assert await post(strict, namespace, "till", action, headers) == code
    for headers in ({"Origin": "http://example.com"}, {"Host": "example.com:10267"}, {"Host": "["}):
        assert (await hub.management.get("/pods", headers)).status == 403
        assert await post(hub, namespace, "near", headers=headers) == 403
    await grant(cluster, account.user, on_pods("list", "get", "delete"))
    assert names(await strict.management.get("/pods", account.headers)) == ["till"]
    assert await post(strict, namespace, "till", "imagepull", account.headers) == 403
    assert await post(strict, namespace, "till", headers=account.headers) == 200
    assert (await cluster.admin.get(path)).status == 404


async def test_offline_the_pods_are_listed_and_none_is_upgraded(cluster, hub, namespace):
    path = await owned_pod(cluster, namespace, "cold", hub.name, PodNeedUpgrade=NEWER)
    online = await hub.management.get("/pods", {"Accept": "*/*"})
    assert (online.json["kind"], "cold" in names(online)) == ("PodList", True)
    await reboot_offline(hub)
    assert (await hub.management.read("/pods"))["items"] == online.json["items"]
    assert await post(hub, namespace, "cold") == 503
    await go_online(hub)
    assert (await cluster.admin.get(path)).status == 200
