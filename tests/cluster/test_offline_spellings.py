"""Offline, a read is recognised however its client spells it."""

import pytest
import yaml

from lab.api import JSON, PROTOBUF
from lab.rollout import SLICES_PATH, slices_in
from tests.support.objects import small_slice
from tests.support.offline import bare_pod, config_map, metadata_only, reboot_offline

YAML, CBOR = "application/yaml", "application/cbor"
MAPS, PODS = "/api/v1/namespaces/spelt/configmaps", "/api/v1/namespaces/spelt/pods"
ABSENT = (
    "/apis/absent.example.com",
    "/apis/absent.example.com/v1",
    "/apis/apps/v9",
    "/apis/absent.example.com/v1/mice",
)
SLICES = slices_in("spelt")
READ_ONLINE = (SLICES_PATH, MAPS, PODS, "/api/v1/namespaces/spelt", "/version", "/apis/apps/v1", *ABSENT)

QUERIES = (
    *("pretty=true", "pretty=false", "pretty=1", "pretty=", "timeout=32s", "timeoutSeconds=30", "watch=false"),
    *("watch=0", "limit=500", "limit=0", "limit=500&resourceVersion=0", "resourceVersion=", "continue="),
    *("resourceVersion=1&resourceVersionMatch=NotOlderThan", "allowWatchBookmarks=true", "labelSelector="),
    *("fieldSelector=", "labelSelector=app%3Dweb", "labelSelector=app+in+(web,db)", "labelSelector=!app"),
    *("fieldSelector=metadata.name%3Da", "fieldSelector=metadata.namespace%3Dspelt", "fieldManager=someone"),
    *("_=1700000000", "a=%zz", "&&", "includeUninitialized=true"),
)
ACCEPTS = (
    *(
        "*/*",
        "",
        f"application/*,{JSON}",
        f"{JSON}, */*",
        f"{JSON};charset=utf-8",
        f"{JSON}; pretty=1",
        f"{JSON};stream=watch",
    ),
    *(f"{PROTOBUF};q=0.5,{JSON}", f"text/html,{JSON};q=0.9", f"{CBOR},{JSON}", YAML, f"{YAML},{JSON}"),
)
SPELLINGS = [
    *((f"{MAPS}?{each}", JSON) for each in QUERIES),
    *((f"{SLICES}?{each}", JSON) for each in QUERIES),
    *((f"{SLICES}{target}", each) for target in ("", "/a") for each in ACCEPTS if PROTOBUF not in each),
    *((target, each) for target in (MAPS, f"{MAPS}/a") for each in ACCEPTS),
    *((f"{MAPS}{each}", JSON) for each in ("/", "/a/", "/%61", "/a?pretty=true", "/a?resourceVersion=0", "/absent")),
    (MAPS, metadata_only(JSON)),
    (f"{MAPS}/a", metadata_only(JSON, "PartialObjectMetadata")),
    *((f"{PODS}?fieldSelector={each}", JSON) for each in ("spec.nodeName%3Dx", "status.phase!%3DPending")),
    ("/api/v1/namespaces/spelt?pretty=true", "*/*"),
    *((target, each) for target in ("/version", "/version/", "/apis/apps/v1?timeout=32s") for each in ("*/*", JSON)),
    ("/apis/apps/v1/", f"{JSON}, */*"),
    ("/apis/apps/v1", YAML),
    *((f"{each}?timeout=32s", f"{JSON}, */*") for each in ABSENT),
]


def content(reply):
    """Without a list's version, which moves on with every write to the cluster."""
    whole = yaml.safe_load(reply.body)
    if isinstance(whole, dict) and "items" in whole:
        del whole["metadata"]["resourceVersion"]
    return reply.status, reply.headers["Content-Type"], whole


@pytest.fixture(scope="module")
async def hub(cluster, shared_site, admin_account):
    """Offline, after one read of each path."""
    await cluster.create_namespace("spelt")
    await config_map(cluster, "spelt", "a", {"app": "web"}, answer="no", lines="one\ntwo\n")
    await config_map(cluster, "spelt", "b")
    for name, labels in (("a", {"app": "web"}), ("b", {})):
        await cluster.admin.write("POST", SLICES, small_slice(name, labels))
    for node in "xy":
        await bare_pod(cluster, "spelt", f"on-{node}", node)
    started = await shared_site.add_hub("a")
    for target in READ_ONLINE:
        assert (await started.api.get(target, admin_account.headers)).status == (404 if target in ABSENT else 200)
    await started.api.read("/version")
    await reboot_offline(started)
    yield started
    for path in (PODS, SLICES):
        await cluster.admin.write("DELETE", path)


@pytest.mark.parametrize(("target", "accept"), SPELLINGS)
async def test_a_spelling_gets_what_the_apiserver_gives_for_it(cluster, hub, admin_account, target, accept):
    ours = await hub.api.get(target, admin_account.headers | {"Accept": accept})
    assert content(ours) == content(await cluster.admin.get(target, {"Accept": accept}))
    assert "out of date" in ours.headers["Warning"]


@pytest.mark.parametrize(
    "target", [f"{MAPS}?shardSelector=a", f"{PODS}?fieldSelector=status.podIP%3D1", "/apis/other.example.com/v1"]
)
async def test_what_the_cache_cannot_know_is_refused(hub, admin_account, target):
    assert (await hub.api.get(target, admin_account.headers)).status == 503


async def test_kubectl_shows_the_warning_and_no_other_client_is_given_one_that_client_go_logs(
    cluster, hub, admin_account
):
    kubelet = admin_account.headers | {"User-Agent": "kubelet/v1.34.3 (linux/amd64)"}
    assert (await hub.api.get(MAPS, kubelet)).headers["Warning"].startswith("110 ")
    shown = await cluster.kubectl("get", "--raw", "/version", kubeconfig=await hub.client_kubeconfig())
    assert shown.err.count("may be out of date") == 1
