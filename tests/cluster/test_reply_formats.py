"""WebSockets, YAML, CBOR and metadata get round neither a filter nor the cache."""

import base64
import contextlib
import json

import aiohttp
import pytest
import yaml

from lab.api import JSON, PROTOBUF
from lab.cluster import start_cluster
from lab.watchers import watch_from
from tests.cluster.conftest import checked_site
from tests.support.filters import DISCARD
from tests.support.offline import TABLE, config_map, metadata_only, names, reboot_offline

YAML, CBOR = "application/yaml", "application/cbor"
KUBE_PROXY = {"User-Agent": "kube-proxy/v1.34.3"}
NOT_MIRRORED = "--pool-scope-resources=/v1/endpoints"


@contextlib.asynccontextmanager
async def websocket(api, target, headers=None, **settings):
    async with api._session.ws_connect(
        api.url + target, headers=headers, origin="http://localhost", **settings
    ) as opened:
        yield opened


async def messages(socket, count):
    return [((each := await socket.receive(30)).type, each.data) for _ in range(count)]


def event_names(found):
    return [json.loads(data)["object"]["metadata"]["name"] for _, data in found]


async def add_services(cluster, namespace):
    """Returns their path. kube-proxy is not shown the one named `hidden`."""
    path = f"/api/v1/namespaces/{namespace}/services"
    for name, discard in (("hidden", "true"), ("shown", "false")):
        metadata, spec = {"name": name, "annotations": {DISCARD: discard}}, {"ports": [{"port": 80}]}
        await cluster.admin.write("POST", path, {"metadata": metadata, "spec": spec | {"type": "LoadBalancer"}})
    return path


async def test_a_watch_over_a_websocket_is_recorded_and_served_offline(cluster, site, admin_account, namespace):
    hub, maps, admin = await site.add_hub("a"), f"/api/v1/namespaces/{namespace}/configmaps", admin_account.headers
    token = base64.urlsafe_b64encode(admin_account.token.encode()).decode().rstrip("=")
    in_protocol = {"protocols": [f"base64url.bearer.authorization.k8s.io.{token}", "base64.binary.k8s.io"]}
    (await hub.api.get(maps, admin | {"Accept": PROTOBUF})).checked()
    target = watch_from(maps, (await hub.api.get(maps, admin)).json["metadata"]["resourceVersion"])
    async with (
        websocket(hub.api, target, **in_protocol) as as_json,
        websocket(hub.api, target, admin | {"Accept": PROTOBUF}) as as_protobuf,
        websocket(cluster.admin, target) as direct_json,
        websocket(cluster.admin, target, {"Accept": PROTOBUF}) as direct_protobuf,
    ):
        await config_map(cluster, namespace, "small")
        await config_map(cluster, namespace, "large", a="x" * 300_000)
        assert await messages(as_json, 2) == await messages(direct_json, 2)
        assert await messages(as_protobuf, 2) == await messages(direct_protobuf, 2)
    await reboot_offline(hub)
    assert names(await hub.api.get(maps, admin)) == ["large", "small"]
    async with websocket(hub.api, f"{maps}?watch=1", **in_protocol) as offline:
        assert event_names(await messages(offline, 2)) == ["large", "small"]
        await hub.link.restore()
        assert (await offline.receive(30)).type is aiohttp.WSMsgType.CLOSE
    assert token not in hub.process.log()


@pytest.mark.parametrize("flags", [(), (NOT_MIRRORED,)], ids=["mirrored", "passed on"])
async def test_no_format_gets_round_a_filter(cluster, site, namespace, flags):
    hub, services = await site.add_hub("a", *flags), await add_services(cluster, namespace)

    async def check():
        for accept in (YAML, f"{CBOR},{JSON}", metadata_only(JSON), metadata_only(YAML), f"{TABLE},{JSON}"):
            listed = yaml.safe_load((await hub.api.get(services, KUBE_PROXY | {"Accept": accept})).checked().body)
            assert (accept, [each["metadata"]["name"] for each in listed["items"]]) == (accept, ["shown"])
        assert (await hub.api.get(f"{services}/hidden", KUBE_PROXY | {"Accept": YAML})).status == 404
        for accept in (CBOR, TABLE):
            assert (await hub.api.get(services, KUBE_PROXY | {"Accept": accept})).status == 406
        async with websocket(hub.api, f"{services}?watch=1&resourceVersion=0", KUBE_PROXY) as socket:
            assert event_names(await messages(socket, 1)) == ["shown"]
        ours, theirs = [await api.get(f"{services}/hidden", {"Accept": YAML}) for api in (hub.api, cluster.admin)]
        assert yaml.safe_load(ours.body) == yaml.safe_load(theirs.body)

    await check()
    await reboot_offline(hub)
    await check()
    await cluster.admin.write("DELETE", services)


@pytest.mark.long
async def test_a_client_that_prefers_cbor_is_filtered_and_cached_where_the_apiserver_has_it(tmp_path):
    async with (
        start_cluster(tmp_path, "--feature-gates=CBORServingAndStorage=true") as cluster,
        checked_site(cluster) as site,
    ):
        hub, services = await site.add_hub("a", NOT_MIRRORED), await add_services(cluster, "default")
        headers = KUBE_PROXY | {"Accept": f"{CBOR},{JSON};q=0.9"}
        assert (await cluster.admin.get(services, headers)).headers["Content-Type"] == CBOR
        assert names(await hub.api.get(services, headers)) == ["kubernetes", "shown"]
        await reboot_offline(hub)
        assert names(await hub.api.get(services, headers)) == ["kubernetes", "shown"]
