"""Offline, each caller gets what the cloud gave to that same identity, and nothing else."""

import base64
import json

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually
from lab.rollout import slices_in
from lab.watchers import Watcher
from tests.support.accounts import READ_SLICES, grant, make_account
from tests.support.offline import (
    bare_pod,
    cache_command,
    config_map,
    entries,
    go_online,
    names,
    own_pods,
    reboot_offline,
)

READ_MAPS = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch"]}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def forged(token, **claims):
    head, payload, signature = token.split(".")
    changed = json.loads(base64.urlsafe_b64decode(payload + "==")) | claims
    return ".".join([head, base64.urlsafe_b64encode(json.dumps(changed).encode()).decode().rstrip("="), signature])


def token_request(pod, **spec):
    bound = {"kind": "Pod", "apiVersion": "v1", "name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]}
    return {"spec": {"boundObjectRef": bound, "expirationSeconds": 3607} | spec}


@pytest.fixture
async def hub(site):
    return await site.add_hub("a")


@pytest.fixture
async def maps(cluster, namespace):
    await config_map(cluster, namespace, "one")
    return f"/api/v1/namespaces/{namespace}/configmaps"


@pytest.fixture
def tokens(namespace):
    return f"/api/v1/namespaces/{namespace}/serviceaccounts/app/token"


async def kubelet_gets_token(hub, tokens, request):
    async def issued():  # the node authorizer takes a moment to learn of a pod
        reply = await hub.api.call("POST", tokens, request)
        return reply.status == 201 and reply.json["status"]["token"]

    return await eventually(issued, "a token")


async def test_no_caller_reads_anothers_entries(cluster, hub, namespace, maps, admin_account):
    reader, other = [await make_account(cluster, namespace, name, READ_MAPS) for name in ("reader", "other")]
    as_other = admin_account.headers | {"Impersonate-User": other.user}
    node_only = "/apis/node.k8s.io/v1/runtimeclasses"
    assert names(await hub.api.get(maps, reader.headers)) == ["one"]
    for target, headers in ((f"{maps}?labelSelector=a", as_other), ("/version", other.headers), (node_only, {})):
        (await hub.api.get(target, headers)).checked()
    await reboot_offline(hub)
    assert names(await hub.api.get(maps, reader.headers)) == ["one"]
    assert names(await hub.api.get(f"{maps}?labelSelector=a", as_other)) == []
    strangers = {
        "the node": {},
        "another account with the same rights": other.headers,
        "an admin": admin_account.headers,
        "an admin who says that it is the reader": admin_account.headers | {"Impersonate-User": reader.user},
        "an account that says so": other.headers | {"Impersonate-User": reader.user},
        "the reader's claims, changed": bearer(forged(reader.token, jti="another")),
        "another's token with the reader's name": bearer(forged(other.token, sub=reader.user)),
        "the reader's token without its signature": bearer(reader.token.rpartition(".")[0] + "."),
        "an empty token": {"Authorization": "Bearer "},
        "the reader's name as a token": bearer(reader.user),
    }
    for who, headers in strangers.items():
        for target in (
            maps,
            f"{maps}/one",
            f"{maps}?watch=1",
            f"{maps}?labelSelector=a",
            *([node_only] if headers else []),
        ):
            assert (who, target, (await hub.api.get(target, headers)).status) == (who, target, 503)


async def test_a_rotated_token_keeps_its_pods_entries_until_the_pod_is_deleted(cluster, hub, namespace, maps, tokens):
    pod = await bare_pod(cluster, namespace, "pod", hub.name)
    for rule in (READ_MAPS, READ_SLICES):
        await grant(cluster, f"system:serviceaccount:{namespace}:app", rule)
    version = (await hub.api.read(own_pods(hub)))["metadata"]["resourceVersion"]
    first = await kubelet_gets_token(hub, tokens, token_request(pod))
    reads = (maps, slices_in(namespace))

    async def statuses(token):
        return [(await hub.api.get(target, bearer(token))).status for target in reads]

    assert await statuses(first) == [200, 200]
    rotated = await kubelet_gets_token(hub, tokens, token_request(pod))
    not_through_the_hub = (await cluster.admin.write("POST", tokens, token_request(pod)))["status"]["token"]
    assert len({first, rotated, not_through_the_hub}) == 3
    await reboot_offline(hub)
    assert [await statuses(each) for each in (first, rotated, not_through_the_hub)] == [
        [200, 200],
        [200, 200],
        [503, 503],
    ]

    await go_online(hub)
    async with Watcher(hub.api, f"{own_pods(hub)}&watch=1&resourceVersion={version}") as kubelet:
        await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/pods/pod")
        await eventually(lambda: [each for each in kubelet.events if each["type"] == "DELETED"], "the pod to go")
    await reboot_offline(hub)
    assert [await statuses(each) for each in (first, rotated)] == [[503, 503]] * 2
    assert (await hub.api.call("POST", tokens, token_request(pod))).status == 503


async def test_a_token_for_another_audience_is_no_identity(cluster, hub, namespace, maps, admin_account):
    account = await make_account(cluster, namespace, "app", READ_MAPS)
    target = f"/api/v1/namespaces/{namespace}/serviceaccounts/app/token"
    reply = await hub.api.call("POST", target, {"spec": {"audiences": ["vault"]}}, admin_account.headers)
    (await hub.api.get(maps, account.headers)).checked()
    await hub.link.cut()
    assert (await hub.api.get(maps, bearer(reply.checked().json["status"]["token"]))).status == 503


async def test_a_401_forgets_the_token_and_a_403_the_entry(cluster, hub, namespace, maps):
    deleted = await make_account(cluster, namespace, "deleted", READ_MAPS)
    demoted = await make_account(cluster, namespace, "demoted")
    revoke = await grant(cluster, demoted.user, READ_MAPS)
    for account in (deleted, demoted):
        (await hub.api.get(maps, account.headers)).checked()
    await revoke()
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/deleted")

    async def refused():
        return [(await hub.api.get(f"{maps}/one", each.headers)).status for each in (deleted, demoted)] == [401, 403]

    await eventually(refused, "the apiserver to refuse both")
    await reboot_offline(hub)
    assert [(await hub.api.get(maps, each.headers)).status for each in (deleted, demoted)] == [503, 503]


async def test_only_the_very_same_token_request_of_the_same_caller_is_replayed(
    cluster, hub, namespace, tokens, admin_account
):
    pod, twin = [await bare_pod(cluster, namespace, name, hub.name) for name in ("pod", "twin")]
    await kubelet_gets_token(hub, tokens, token_request(pod))
    last = await hub.api.call("POST", tokens, token_request(pod))
    await reboot_offline(hub)
    replayed = await hub.api.call("POST", tokens, token_request(pod))
    assert (replayed.status, replayed.body) == (201, last.body)
    recreated = {"metadata": pod["metadata"] | {"uid": twin["metadata"]["uid"]}}
    others = [
        (tokens, token_request(twin), {}),
        (tokens, token_request(recreated), {}),
        (tokens, token_request(pod, audiences=["vault"]), {}),
        (tokens, token_request(pod, expirationSeconds=600), {}),
        (tokens.replace("/app/", "/default/"), token_request(pod), {}),
        (tokens, token_request(pod), admin_account.headers),
        (tokens, token_request(pod), {"Accept": PROTOBUF}),
        (tokens, b"not JSON", {"Content-Type": JSON}),
    ]
    assert [(await hub.api.call("POST", *each)).status for each in others] == [503] * len(others)


async def test_a_pod_deleted_during_an_outage_costs_the_node_only_that_pod(cluster, site, hub, namespace, maps, tokens):
    pod, _ = [await bare_pod(cluster, namespace, name, hub.name) for name in ("goes", "stays")]
    await hub.api.read(own_pods(hub))
    await kubelet_gets_token(hub, tokens, token_request(pod))
    await cluster.admin.write("DELETE", target := f"/api/v1/namespaces/{namespace}/pods/goes")

    async def refused():  # the node authorizer's answer for a pod that is gone
        return (await hub.api.get(target)).status == 403

    await eventually(refused, "a 403")
    await reboot_offline(hub)
    assert "stays" in names(await hub.api.get(own_pods(hub)))

    # Even if the list that had the pod is lost, the next one shows that it has gone.
    await go_online(hub)
    (listed,) = await entries(site, hub, kind="list", resource="/v1/pods")
    (await cache_command(site, hub, "prune", "--force", listed["id"])).checked()
    await hub.api.read(own_pods(hub))
    await reboot_offline(hub)
    assert (await hub.api.call("POST", tokens, token_request(pod))).status == 503


async def test_a_token_request_that_was_last_forbidden_is_not_replayed(cluster, hub, namespace, tokens):
    account = await make_account(cluster, namespace, "app")
    revoke = await grant(
        cluster, account.user, {"apiGroups": [""], "resources": ["serviceaccounts/token"], "verbs": ["create"]}
    )

    async def status():
        return (await hub.api.call("POST", tokens, {"spec": {}}, account.headers)).status

    assert await status() == 201
    await revoke()
    assert await status() == 403
    await reboot_offline(hub)
    assert await status() == 503


async def test_an_informer_that_has_only_been_watching_can_list_after_a_reboot(cluster, hub):
    version = (await cluster.admin.read(services := "/api/v1/services"))["metadata"]["resourceVersion"]
    async with Watcher(hub.api, f"{services}?watch=1&resourceVersion={version}"):
        await hub.reads_from("/v1/services", "cloud")
    await reboot_offline(hub)
    assert "kubernetes" in names(await hub.api.get(f"{services}?resourceVersion=0"))


async def test_a_listed_namespace_is_found_by_its_name(hub, namespace, admin_account):
    await hub.api.get("/api/v1/namespaces", admin_account.headers)
    await reboot_offline(hub)
    assert (await hub.api.get(f"/api/v1/namespaces/{namespace}", admin_account.headers)).status == 200
