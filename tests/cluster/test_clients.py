"""Real kubectl and real client-go, through a follower."""

import asyncio
import json
import os
import random
from contextlib import AsyncExitStack

import pytest

from lab.api import JSON, PROTOBUF
from lab.processes import eventually, spawn
from lab.rollout import Rollout, slices_in
from tests.support.accounts import grant
from tests.support.objects import RESOURCES, Objects, path, small_slice

PIPE = asyncio.subprocess.PIPE


async def end(child):
    child.kill()
    await child.communicate()


async def test_kubectl_gets_tables_applies_watches_and_pages(cluster, follower, namespace):
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["create", "patch", "delete"]}
    await grant(cluster, f"system:node:{follower.name}", rule, only_in=namespace)
    await Rollout(cluster.admin, namespace, large=0, small=25).create()
    kubeconfig = await follower.client_kubeconfig()

    async def kubectl(*arguments, through=kubeconfig, stdin=""):
        return await cluster.kubectl("-n", namespace, *arguments, kubeconfig=through, stdin=stdin)

    def without_ages(table):
        return [line.split()[:-1] for line in table.splitlines()]

    table = (await kubectl("get", "endpointslices", "--chunk-size=10")).checked()
    assert without_ages(table)[0] == ["NAME", "ADDRESSTYPE", "PORTS", "ENDPOINTS"]
    assert without_ages(table) == without_ages((await kubectl("get", "endpointslices", through=None)).checked())

    before = await follower.management.metric("yurthub_requests_total", answered_by="mirror")
    paged = await kubectl("get", "endpointslices", "--chunk-size=10", "-o", "yaml")
    assert paged.checked() == (await kubectl("get", "endpointslices", "-o", "yaml", through=None)).checked()
    assert await follower.management.metric("yurthub_requests_total", answered_by="mirror") == before + 3

    async with AsyncExitStack() as stack:
        watching = []
        for output in ("wide", "name"):
            command = await cluster.kubectl_command(kubeconfig)
            watching.append(
                await spawn(*command, "-n", namespace, "get", "endpointslices", "-w", "-o", output, stdout=PIPE)
            )
            stack.push_async_callback(end, watching[-1])
            await watching[-1].stdout.readuntil(b"svc-0024")
        manifest = {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice"}
        for labels, flags, said in (
            ("1", [], "created"),
            ("2", [], "configured"),
            ("3", ["--server-side", "--force-conflicts"], "applied"),
        ):
            applied = await kubectl(
                "apply", *flags, "-f", "-", stdin=json.dumps(manifest | small_slice("applied", {"n": labels}))
            )
            assert said in applied.checked()
        for child in watching:
            await child.stdout.readuntil(b"applied")
    assert (await cluster.admin.read(f"{slices_in(namespace)}/applied"))["metadata"]["labels"] == {"n": "3"}
    (await kubectl("delete", "endpointslice", "applied")).checked()
    assert "NotFound" in (await kubectl("get", "endpointslice", "applied", "-o", "json")).err


@pytest.mark.timeout(900)  # the first case builds client-go
@pytest.mark.parametrize("watch_list", [False, True], ids=["list", "watchlist"])
@pytest.mark.parametrize("accept", [JSON, PROTOBUF], ids=["json", "protobuf"])
async def test_client_go_informers_end_equal_to_the_apiserver(
    cluster, follower, namespace, informers, accept, watch_list
):
    rng = random.Random(namespace)
    objects = Objects(rng)

    async def churn(writes):
        for _ in range(writes):
            resource, name = rng.choice(RESOURCES), rng.choice("abcdef")
            method, target, body = rng.choice(
                [
                    ("POST", path(resource, namespace), objects.make(resource, name)),
                    (
                        "PATCH",
                        path(resource, namespace, name),
                        {"metadata": {"labels": objects.labels(), "finalizers": None}},
                    ),
                    ("DELETE", path(resource, namespace, name), None),
                ]
            )
            await cluster.admin.call(method, target, body)

    await churn(60)
    env = {"KUBE_FEATURE_WatchListClient": str(watch_list).lower()}
    command = (informers, "--kubeconfig", await follower.client_kubeconfig(), "--accept", accept)
    child = await spawn(*command, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=2**26)
    report = {}

    def comparable(items):
        bare = (
            {key: value for key, value in item.items() if key not in ("kind", "apiVersion")} for item in items or []
        )
        return {item["metadata"]["uid"]: item for item in bare}

    async def equal():
        child.stdin.write(b"\n")
        report.update(json.loads(await child.stdout.readline()))
        truth = [comparable((await cluster.admin.read(path(resource)))["items"]) for resource in RESOURCES]
        return all(truth) and truth == [comparable(report[plural]) for _, plural in RESOURCES]

    try:
        assert await child.stdout.readline() == b"synced\n"
        await churn(120)
        await eventually(equal, "the informers to equal the apiserver")
    finally:
        await end(child)
    if os.environ.get("YURTHUB_TEST_CLIENT_GO"):
        watch_list = watch_list or report["watchList"]  # from 0.38 it cannot be switched off
    # One way of filling for each informer, with no falling back and no starting again.
    queries = [each["query"] for each in report["requests"]]
    assert len(queries) == (3 if watch_list else 6)
    assert sum("sendInitialEvents=true" in query for query in queries) == (3 if watch_list else 0)
    assert {(each["status"], each["contentType"].partition(";")[0]) for each in report["requests"]} == {(200, accept)}
    assert not [
        each
        for _, plural in RESOURCES
        for each in follower.cloud_requests("watch", plural)
        if "allowWatchBookmarks=true" in each.uri
    ]
