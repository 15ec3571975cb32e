"""The image mirror, with real hubs, a real registry that wants tokens, and a real containerd."""

import asyncio
import json
import os
import random
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
from aiohttp import web

from lab.manager import install_chart, register
from lab.processes import accepts_connections, eventually, free_port
from lab.registry import MANIFEST, digest_of
from lab.released import has_release, unpack_release
from tests.support.images import USER, Shop, downloads, has_received, kept_by, serve
from tests.support.needs import need
from yurthub.images.setup import ContainerdSetup, MirrorCertificate

MB = 1_000_000
OFFLINE = {"Cache-Control": "only-if-cached"}


def noise(size):
    return random.Random(os.environ["PYTEST_CURRENT_TEST"] + str(size)).randbytes(size)


async def cut_off(shop, *hubs):
    for each in (shop, *hubs):
        await each.link.cut()


@pytest.fixture(scope="module")
async def pool(shared_site):
    """Three hubs. The last one's store takes only 1 MiB. `stub` is a second registry, which a test can play."""
    shop = await Shop(shared_site).start()
    shop.stub = SimpleNamespace(handle=None)
    shop.stub.name = f"127.0.0.1:{await serve(shared_site, lambda request: shop.stub.handle(request))}"
    await shared_site.issue_certificates(*"abc")
    more = {"registries": [f"http://{shop.stub.name}"]}
    shop.hubs = [await shop.make_hub(each, **more) for each in "ab"]
    shop.hubs.append(await shop.make_hub("c", "--image-store-size", "1Mi", **more))
    await asyncio.gather(shared_site.start_coordinator(), *(each.start() for each in shop.hubs))
    await shop.met(*shop.hubs)
    return shop


@pytest.fixture
async def shop(pool):
    yield pool
    for each in (pool, *pool.hubs):
        await each.link.restore()
    for each in pool.hubs:
        await eventually(each.reaches_cloud, "the cloud")
    for each in pool.hubs:  # a success makes the hub forget that the registry was silent
        await pool.get(each, "none/manifests/none")


@pytest.fixture
async def own_shop(site):
    return await Shop(site).start()


async def test_a_layer_that_all_ask_for_at_once_crosses_once_and_one_hub_keeps_it(shop):
    image, before = shop.storage.push("once:1", noise(3 * MB)), shop.link.bytes
    shop.link.throttle(40e6)
    (layer,), hubs = image.layers, shop.hubs[:2]
    got = await asyncio.gather(*(shop.get(each, f"once/blobs/{layer}") for each in hubs * 3))
    assert {digest_of(each) for each in got} == {layer}
    assert shop.link.bytes - before < 1.05 * image.size
    (keeper,) = kept_by(shop.hubs, layer)
    (other,) = set(hubs) - {keeper}
    await eventually(lambda: not list((other.folder / "images" / "partial").iterdir()), "the copy to be dropped")
    assert (await other.status())["images"]["savedBytes"] >= 3 * 3 * MB
    assert (await other.status())["usage"]["linkBytes"]["savedToday"] >= 3 * MB
    assert (await keeper.status())["usage"]["linkBytes"]["today"] >= 3 * MB


async def test_a_hub_with_no_room_passes_a_neighbours_layer_through_or_leaves_it_to_containerd(shop):
    a, _, small = shop.hubs
    (layer,), (other,) = (shop.storage.push(f"large:{each}", noise(each * MB)).layers for each in (2, 3))
    await shop.get(a, f"large/blobs/{layer}")
    before = shop.link.bytes
    assert await shop.get(small, f"large/blobs/{layer}") == shop.content(layer)
    assert await shop.get(small, f"large/blobs/{layer}", Range="bytes=600000-") == shop.content(layer)[600000:]
    assert await shop.get(small, f"large/blobs/{other}") == 502
    assert shop.link.bytes - before < 50_000


async def test_a_broken_download_resumes_and_goes_on_without_its_client(shop):
    hub, image, before = shop.hubs[0], shop.storage.push("broken:1", noise(8 * MB)), shop.link.bytes
    shop.link.throttle(4e6)
    async with shop.open(hub, f"broken/blobs/{image.layers[0]}"):
        await has_received(hub, MB // 2)
    await shop.link.reset()
    await shop.link.restore()
    await eventually(lambda: kept_by([hub], image.layers[0]), "the layer to arrive")
    assert shop.link.bytes - before < image.size + MB // 4
    assert (
        await shop.get(hub, f"broken/blobs/{image.layers[0]}", Range="bytes=5-9") == shop.content(image.layers[0])[5:10]
    )


@pytest.mark.parametrize("asker", [0, 1, 2], ids=["its own", "a neighbour's", "passed through"])
async def test_a_corrupt_copy_is_neither_served_nor_kept(shop, asker):
    holder, (layer,) = shop.hubs[0], shop.storage.push("rot:1", noise(2 * MB)).layers
    await shop.get(holder, f"rot/blobs/{layer}")
    (file := holder.folder / "images" / "blobs" / layer[7:]).write_bytes(b"X" + shop.content(layer)[1:])
    if asker == 2:
        async with shop.open(shop.hubs[2], f"rot/blobs/{layer}") as reply:
            with pytest.raises(aiohttp.ClientPayloadError):
                await reply.content.readany()
        assert await shop.get(shop.hubs[2], f"rot/blobs/{layer}") == 502
    else:
        assert await shop.get(shop.hubs[asker], f"rot/blobs/{layer}") == shop.content(layer)
    assert not file.exists() or file.read_bytes() == shop.content(layer)


async def test_a_tag_is_resolved_by_the_registry_and_offline_means_what_any_hub_last_heard(shop):
    a, b, c = shop.hubs
    for hub, size in ((a, 10), (a, 20), (b, 30)):
        image = shop.storage.push("tagged:v1", noise(size))
        assert digest_of(await shop.get(hub, "tagged/manifests/v1")) == image.digest
    await shop.get(b, f"tagged/blobs/{image.layers[0]}")
    await shop.link.cut()
    assert await shop.get(a, "tagged/manifests/v1") == 502, "with the cloud up, containerd asks the registry"
    await cut_off(shop, a, c)
    for hub in (a, c):
        assert digest_of(await shop.get(hub, "tagged/manifests/v1")) == image.digest
        assert digest_of(await shop.get(hub, f"tagged/blobs/{image.layers[0]}")) == image.layers[0]
    assert await shop.get(a, "tagged/manifests/v2") == 502


async def test_a_private_image_is_only_for_whom_the_registry_allows_or_last_allowed(shop):
    (a, b, _), image = shop.hubs, shop.storage.push("private/till:1", noise(1000))
    shop.storage.push("public:1", b"public")
    layer, former = f"blobs/{image.layers[0]}", ("former", "password-of-former")
    shop.tokens.users.update([former])
    await shop.get(a, "public/manifests/1")
    for user in (USER, former):
        assert digest_of(await shop.get(a, "private/till/manifests/1", user)) == image.digest
    assert digest_of(await shop.get(a, f"private/till/{layer}", USER)) == image.layers[0]
    del shop.tokens.users["former"]
    assert await shop.get(b, "private/till/manifests/1", former) == 403

    for is_online in (True, False):
        for path in ("manifests/1", layer):
            assert await shop.get(b, f"private/till/{path}") == 401
            assert await shop.get(b, f"private/till/{path}", (USER[0], "wrong")) == 403
            assert isinstance(await shop.get(b, f"private/till/{path}", USER), bytes)
        assert await shop.get(b, f"public/{layer}") == (404 if is_online else 502)
        await cut_off(shop, a, b)
    assert await shop.get(a, "private/till/manifests/1", former) == 403
    secrets = (USER[1].encode(), aiohttp.encode_basic_auth(*USER)[6:].encode(), b"eyJ0eXAiOiAiSldU")
    written = [each for hub in shop.hubs for each in hub.folder.rglob("*") if each.is_file()]
    assert [each for each in written if any(it in each.read_bytes() for it in secrets)] == []


@pytest.mark.parametrize(
    ("method", "path", "ns", "status", "said"),
    [
        ("GET", "a/manifests/1", "127.0.0.1:9", 404, "is not among those"),
        ("GET", "A/manifests/1", None, 400, "not a repository's name"),
        ("GET", "a/blobs/latest", None, 400, "sha256 digest"),
        ("GET", "a/tags/list", None, 404, "only manifests and blobs"),
        ("PUT", "a/manifests/1", None, 405, "only pulls"),
    ],
)
async def test_what_is_not_a_pull_from_a_listed_registry_is_refused(shop, method, path, ns, status, said):
    before = shop.link.bytes
    async with shop.open(shop.hubs[0], path, method=method, ns=ns) as reply:
        assert (reply.status, said in (await reply.json())["errors"][0]["message"]) == (status, True)
    assert shop.link.bytes == before


async def test_a_redirect_gets_no_credential_and_is_asked_for_anew_when_it_has_expired(shop):
    content, seen, signatures = noise(MB), [], iter(range(99))

    async def storage(request):
        seen.append((request.headers.get("Authorization"), request.headers.get("Range"), request.query["signed"]))
        if request.method == "HEAD":
            return web.Response(status=403)
        start, last = request.http_range.start or 0, (request.http_range.stop or MB) - 1
        headers = {"Content-Range": f"bytes {start}-{last}/{MB}", "Content-Length": str(last + 1 - start)}
        await (reply := web.StreamResponse(status=206, headers=headers)).prepare(request)
        await reply.write(content[start : last + 1][: MB // 2])
        request.transport.close()
        return reply

    async def registry(request):
        if request.headers.get("Authorization") != aiohttp.encode_basic_auth(*USER):
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="stub"'})
        return web.Response(status=307, headers={"Location": f"http://127.0.0.1:{port}/?signed={next(signatures)}"})

    port, shop.stub.handle = await serve(shop.site, storage), registry
    assert await shop.get(shop.hubs[0], f"a/blobs/{digest_of(content)}", USER, ns=shop.stub.name) == content
    assert seen == [(None, None, "0"), (None, "bytes=0-0", "1"), (None, None, "2"), (None, f"bytes={MB // 2}-", "3")]
    assert "signed" not in shop.hubs[0].process.log()


async def test_wrong_bytes_from_a_registry_reach_no_client(shop):
    async def registry(request):
        return web.Response(body=b"wrong")

    hub, shop.stub.handle = shop.hubs[0], registry
    async with shop.open(hub, f"a/blobs/{digest_of(b'right')}", ns=shop.stub.name) as reply:
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.content.readany()
    assert await shop.get(hub, f"a/blobs/{digest_of(b'right')}", ns=shop.stub.name) == 502


async def test_a_registry_that_answers_with_a_failure_online_is_not_replaced_by_memory(shop):
    async def registry(request):
        return web.Response(status=status, body=b"{}", content_type="application/vnd.oci.image.manifest.v1+json")

    hub, shop.stub.handle, status = shop.hubs[0], registry, 200
    assert await shop.get(hub, "failing/manifests/1", ns=shop.stub.name) == b"{}"
    status = 503
    assert await shop.get(hub, "failing/manifests/1", ns=shop.stub.name) == 502
    assert await shop.get(hub, "failing/manifests/1", ns=shop.stub.name, **OFFLINE) == b"{}"


async def test_a_registry_that_denies_every_head_of_a_blob_is_shared_too(shop):
    async def registry(request):
        return web.Response(status=401) if request.method == "HEAD" else web.Response(body=content)

    shop.stub.handle, content = registry, noise(1000)
    for headers in ({}, OFFLINE):
        assert await shop.get(shop.hubs[0], f"ecr/blobs/{digest_of(content)}", ns=shop.stub.name, **headers) == content


@pytest.mark.parametrize(("name", "gone", "offline"), [("deleted", "/old", b'"new"'), ("hidden", "", 401)])
async def test_a_404_takes_away_one_tag_unless_the_whole_repository_hides(shop, name, gone, offline):
    async def registry(request):
        content = contents[request.path.rpartition("/")[2]]
        status = 404 if missing is not None and request.path.endswith(missing) else 200
        return web.Response(status=status, body=content, content_type=MANIFEST)

    contents = {key: it for tag in ("old", "new") for it in [f'"{tag}"'.encode()] for key in (tag, digest_of(it))}
    hub, shop.stub.handle, missing = shop.hubs[0], registry, None
    for tag in ("old", "new"):
        assert await shop.get(hub, f"{name}/manifests/{tag}", ns=shop.stub.name) == contents[tag]
    missing = gone
    assert await shop.get(hub, f"{name}/manifests/old", ns=shop.stub.name) == 404
    assert await shop.get(hub, f"{name}/manifests/new", ns=shop.stub.name, **OFFLINE) == offline


async def test_containerd_pulls_through_the_hub_offline_from_a_neighbour_and_without_a_hub(own_shop):
    shop = own_shop
    await shop.site.issue_certificates(*"ab")
    hubs = [await shop.make_hub(each) for each in "ab"]
    first, second = await asyncio.gather(*map(shop.add_containerd, hubs))
    await asyncio.gather(shop.site.start_coordinator(), *(each.start() for each in hubs))
    await shop.met(*hubs)
    public, private = (
        shop.storage.push("app:1", noise(MB), noise(MB + 1)),
        shop.storage.push("private/app:1", noise(MB + 2)),
    )
    assert await asyncio.gather(*(each.pull(f"{shop.registry}/app:1") for each in (first, second))) == ["", ""]
    assert await first.pull(f"{shop.registry}/private/app:1", *USER) == ""
    assert shop.link.bytes < 1.05 * (public.size + private.size)

    await cut_off(shop, *hubs)
    assert "401" in await second.pull(f"{shop.registry}/private/app:1")
    assert await second.pull(f"{shop.registry}/private/app:1", *USER) == ""
    assert await second.pull(f"{shop.registry}/app@{public.digest}") == ""

    await shop.link.restore()
    damaged = shop.storage.push("app:2", noise(MB + 3))
    (hubs[0].folder / "images" / "partial").rmdir()
    (hubs[0].folder / "images" / "partial").touch()
    assert await first.pull(f"{shop.registry}/app:2") == ""
    assert not kept_by(hubs, damaged.layers[0])
    await hubs[1].process.stop()
    assert await second.pull(f"{shop.registry}/app:2") == ""


async def test_containerd_tells_nothing_to_another_process_on_the_port_of_a_stopped_hub(own_shop):
    shop, asked = own_shop, []

    async def ask_for_the_password(request):
        asked.append(request.path)
        return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="yurthub"'})

    node = await shop.add_containerd(hub := await shop.make_hub("a", pooled=False))
    await serve(shop.site, ask_for_the_password, port=hub.mirror_port)
    await serve(shop.site, ask_for_the_password, MirrorCertificate.create().server_context(), hub.secure_mirror_port)
    shop.storage.push("private/app:1", noise(1000))
    assert (await node.pull(f"{shop.registry}/private/app:1", *USER), asked) == ("", [])


@pytest.mark.long
@pytest.mark.parametrize("login", ["a pull secret", "config.toml"])
async def test_an_operators_mirror_that_wants_a_login_is_not_passed_over(own_shop, login):
    shop = own_shop
    upstream, own = shop.storage.push("app:1", b"upstream"), shop.storage.push("curated:1", b"curated")

    async def mirror(request):
        if request.headers.get("Authorization") != aiohttp.encode_basic_auth(*USER):
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="mirror"'})
        content = shop.content(own.digest if request.path.endswith("/1") else request.path.rpartition("/")[2])
        return web.Response(
            body=content, content_type=json.loads(content)["mediaType"] if "/manifests/" in request.path else None
        )

    host, table = f"127.0.0.1:{await serve(shop.site, mirror)}", 'plugins."io.containerd.grpc.v1.cri".registry'
    settings = f'[{table}.mirrors."{shop.registry}"]\nendpoint = ["http://{host}"]\n'
    if login == "config.toml":
        settings += f'[{table}.configs."{host}".auth]\nusername = "{USER[0]}"\npassword = "{USER[1]}"\n'
    node = await shop.add_containerd(hub := await shop.make_hub("a", pooled=False), settings)
    await hub.start()
    assert await node.pull(f"{shop.registry}/app:1", *(USER if login == "a pull secret" else ())) == ""
    held = {each.name for each in (node.root / "io.containerd.content.v1.content/blobs/sha256").iterdir()}
    assert [each.digest[7:] in held for each in (own, upstream)] == [True, False]


@pytest.mark.long
async def test_an_operators_mirror_in_the_old_style_keeps_working(own_shop):
    """The registry's own port is shut, so only its mirror has the image."""
    shop, name = own_shop, "127.0.0.1:9"
    image = shop.storage.push("app:1", noise(1000))
    old = f'[plugins."io.containerd.grpc.v1.cri".registry.mirrors."{name}"]\nendpoint = ["http://{shop.registry}"]\n'
    hub = await shop.make_hub("a", pooled=False, registries=[name])
    node = await shop.add_containerd(hub, old)
    await hub.start()
    assert await node.pull(f"{name}/app:1") == ""
    assert kept_by([hub], image.layers[0])
    await hub.process.stop()
    shop.storage.push("app:2", noise(1001))
    assert await node.pull(f"{name}/app:2") == ""


async def test_a_download_outlives_its_hub_by_a_neighbour_and_by_a_restart(own_shop):
    shop = own_shop
    await shop.site.issue_certificates(*"ab")
    a, b = hubs = [await shop.make_hub(each) for each in "ab"]
    await asyncio.gather(shop.site.start_coordinator(), a.start(), b.start())
    await shop.met(*hubs)
    await shop.site.coordinator.kill()
    image = shop.storage.push("app:1", noise(12 * MB))
    shop.link.throttle(6e6)
    async with shop.open(a, path := f"app/blobs/{image.layers[0]}") as first:
        await has_received(a, 1)
        async with shop.open(b, path):
            await has_received(b, MB)
            await a.process.kill()
            with pytest.raises(aiohttp.ClientPayloadError, match="reset"):  # so containerd does not go round the hub
                await first.read()
            await has_received(b, 2 * MB)
            await b.process.kill()
    await shop.link.restore()
    await b.start()
    assert await shop.get(b, path) == shop.content(image.layers[0])
    assert shop.link.bytes < image.size + MB // 2


@pytest.mark.long
async def test_a_slow_download_shows_progress_and_a_silent_link_is_noticed(own_shop):
    shop = own_shop
    await (hub := await shop.make_hub("a", pooled=False)).start()
    image = shop.storage.push("app:1", noise(2 * MB))
    await shop.get(hub, "app/manifests/1")
    shop.link.throttle(500e3)
    async with shop.open(hub, f"app/blobs/{image.layers[0]}") as reply:
        first = await reply.content.readany()
        assert (len(first), (await downloads(hub))[0]["fetching"]) == (1, True)
        await shop.link.restore()
        assert first + await reply.read() == shop.content(image.layers[0])
    shop.link.stall()
    await hub.link.cut()
    await eventually(lambda: is_down(hub), "the hub to lose the cloud")
    assert digest_of(await shop.get(hub, "app/manifests/1")) == image.digest
    await shop.link.restore()
    newer = shop.storage.push("app:1", b"newer")
    assert digest_of(await shop.get(hub, "app/manifests/1")) == newer.digest, "the registry answers, cloud or no cloud"


async def is_down(hub):
    return not await hub.reaches_cloud()


async def test_the_store_drops_first_what_no_pod_of_the_site_uses(shop, namespace):
    a, _, small = shop.hubs
    used, unused, new = (shop.storage.push(f"kept:{each}", noise(400_000 + each)) for each in (1, 2, 3))
    spec = {"nodeName": a.name, "containers": [{"name": "a", "image": f"{shop.registry}/kept:1"}]}
    await shop.site.cluster.admin.write(
        "POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "till"}}
    )
    pod = {"metadata": {"name": "till"}, "spec": spec | {"serviceAccountName": "till"}}
    await shop.site.cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
    await a.api.get(f"/api/v1/pods?fieldSelector=spec.nodeName%3D{a.name}", headers={"User-Agent": "kubelet/v1"})
    await a.cache_saved()
    for tag, image in enumerate((used, unused, new), 1):
        index = json.loads(await shop.get(small, f"kept/manifests/{tag}"))
        await shop.get(small, f"kept/manifests/{index['manifests'][0]['digest']}")
        await shop.get(small, f"kept/blobs/{image.layers[0]}")
    assert [bool(kept_by([small], each.layers[0])) for each in (used, unused, new)] == [True, False, True]


async def test_only_a_node_of_the_pool_is_served_on_the_port_for_neighbours(shop):
    port = shop.hubs[0].process.command[shop.hubs[0].process.command.index("--image-peer-port") + 1]
    await shop.site.issue_certificates("stranger")
    statuses = []
    for folder in ("coordinator", f"nodes/{shop.site.node_name('stranger')}", f"nodes/{shop.hubs[1].name}"):
        tls = shop.site.pool_tls(shop.site.pki / folder)
        tls.check_hostname, tls.verify_mode = False, 0
        async with shop.client.post(f"https://127.0.0.1:{port}/images/v1/use", ssl=tls) as reply:
            statuses.append(reply.status)
    assert statuses == [403, 403, 200]


@pytest.mark.long
async def test_a_coordinator_of_the_last_release_leaves_each_hub_to_fetch_for_itself(own_shop, tmp_path):
    shop = own_shop
    need(await has_release(), "the last release in git's history")
    await shop.site.issue_certificates("a")
    shop.site.coordinator.command[0] = await unpack_release(tmp_path / "old") / "pool-coordinator"
    await shop.site.start_coordinator()
    await (hub := await shop.make_hub("a")).start()
    assert await shop.site.leader() is hub
    (layer,) = shop.storage.push("app:1", noise(1000)).layers
    assert await shop.get(hub, f"app/blobs/{layer}") == shop.content(layer)


@pytest.mark.long
async def test_an_installed_hub_follows_the_charts_list_and_remembers_it_offline(own_site):
    async def lists(*names):
        async def does():
            images = (await hub.status())["images"]
            return (images["registries"], images["serving"]) == (list(names), bool(names))

        await eventually(does, f"the hub to list {names}")

    values = {"images": {"registries": ["http://127.0.0.1:9"]}, "image": {"repository": "127.0.0.1:7/hub"}}
    await install_chart(own_site.cluster, values)
    await register(own_site.cluster, own_site.node_name("a"))
    hub = await own_site.make_hub(
        "a", "--image-mirror-port", port := free_port(), "--image-mirror-secure-port", free_port()
    )
    (hub.folder / "containerd.json").write_bytes(msgspec.json.encode(ContainerdSetup(MirrorCertificate.create())))
    await hub.start()
    await lists("127.0.0.1:7", "127.0.0.1:9")
    await eventually(lambda: "127.0.0.1:9" in read_if_there(hub.folder / "identity.json"), "the list to be saved")
    await hub.link.cut()
    await hub.process.stop()
    await hub.start()
    await lists("127.0.0.1:7", "127.0.0.1:9")
    await hub.link.restore()
    await install_chart(own_site.cluster, values | {"images": {"registries": []}})
    await lists()
    with pytest.raises(ConnectionRefusedError):
        await accepts_connections(port)


def read_if_there(path):
    return path.read_text() if path.exists() else ""
