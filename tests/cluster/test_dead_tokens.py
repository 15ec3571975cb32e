"""A caller that the apiserver refuses costs the link little, gets the apiserver's answer, and harms no other."""

import base64

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import SLICES_PATH
from lab.watchers import Watcher, list_version
from tests.support.accounts import EVERYTHING, make_account


@pytest.fixture(scope="module")
async def hub(shared_site):
    started = await shared_site.add_hub("a")
    await eventually(started.reaches_cloud, "the link to be up")
    return started


async def test_retries_get_the_apiservers_401_and_leave_the_shared_connection_alone(cluster, hub, namespace):
    path, cloud = f"/api/v1/namespaces/{namespace}/configmaps", cluster.client(None)
    good = await make_account(cluster, namespace, "good", EVERYTHING)
    dead = {"Authorization": f"Bearer {good.token[:-8]}AAAAAAAA"}
    targets = [(target, dead | {"Accept": each}) for target in (path, SLICES_PATH) for each in (JSON, PROTOBUF)]
    wanted = [await cloud.get(*each) for each in targets]
    watch = f"{path}?watch=1&resourceVersion={await list_version(cluster.admin, path)}"
    async with Watcher(hub.api, watch, headers=good.headers) as watcher:
        connections, before = hub.link.connections, hub.link.bytes
        for _ in range(50):
            for asked, theirs in zip(targets, wanted, strict=True):
                ours = await hub.api.get(*asked)
                assert (ours.status, ours.headers["Content-Type"], ours.body) == (401, asked[1]["Accept"], theirs.body)
        assert hub.link.bytes - before < 50_000
        for count in range(5):
            assert (await hub.api.get(f"/apis/group{count}/v1/things", dead)).status == 401
            (await hub.api.call("POST", path, {"metadata": {"name": f"n{count}"}}, good.headers)).checked()
        await watcher.wait_for(5)
    assert hub.link.connections - connections <= 2, "one for the dead token, and one in place of that which it retired"


async def test_a_token_that_becomes_valid_is_accepted(cluster, hub):
    fields = {"token-id": "latest", "token-secret": "0123456789abcdef", "usage-bootstrap-authentication": "true"}
    token = {"Authorization": "Bearer latest.0123456789abcdef"}
    for _ in range(20):
        assert (await hub.api.get("/version", token)).status == 401
    secret = {"metadata": {"name": "bootstrap-token-latest"}, "type": "bootstrap.kubernetes.io/token"}
    secret["data"] = {name: base64.b64encode(value.encode()).decode() for name, value in fields.items()}
    await cluster.admin.write("POST", "/api/v1/namespaces/kube-system/secrets", secret)

    async def is_accepted():
        return (await hub.api.get("/version", token)).status == 200

    await eventually(is_accepted, "the token to be accepted")
    assert [await is_accepted() for _ in range(5)] == [True] * 5


async def test_anonymous_requests_share_one_connection(site):
    hub = await site.add_hub("a", "--node-users=")
    await eventually(hub.reaches_cloud, "the link to be up")
    connections = hub.link.connections
    for _ in range(10):
        assert [(await hub.api.get(each)).status for each in ("/api/v1/secrets", "/version")] == [403, 200]
    assert hub.link.connections - connections == 1
