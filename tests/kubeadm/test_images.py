"""Five nodes share images over one link. Two sites of one node, with no hub, show what would happen otherwise.

The link's bytes are the IP bytes from the registry and its token service, in packets of 1,500 bytes, whose headers
alone add 3.6%. Run with `-s` to see the figures.
"""

import asyncio
import contextlib
import json
import random
import shutil
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from lab.kubeadm import registry, settings
from lab.node.image import BUSYBOX, layer
from lab.registry import Storage, TokenService, docker_registry
from tests.support.kubeadm import (
    POOL_LABEL,
    add_nodes,
    findings,
    install_chart,
    install_hub,
    pods_ready,
    routed_cluster,
    saved,
    status,
    until,
    web_pod,
)
from tests.support.manual import commands

MB = 1_000_000
PORT, TOKEN_PORT = 5002, 5003
SHARED = f"{registry.HOST.partition(':')[0]}:{PORT}"
PLAIN, CACHED = "plain.lab.invalid", "cached.lab.invalid"
"""The same registry, as containerd pulls from it by itself, and through a docker-registry in the site."""
CONFIG = "/etc/containerd/config.toml"
OLD_STYLE = settings.FILES[CONFIG].replace('registry = { config_path = "/etc/containerd/certs.d" }\n', "") + "".join(
    f'[plugins."io.containerd.grpc.v1.cri".registry.mirrors."{each}"]\nendpoint = ["http://{each}"]\n'
    for each in (registry.HOST, SHARED)
)


async def start_registry(cluster, stack):
    storage, tokens = Storage(cluster.folder / "shop-registry"), TokenService(cluster.folder)
    tokens.users["shop"] = "s3cret"
    runner = web.ServerRunner(web.Server(tokens.handle), shutdown_timeout=0.1)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.SockSite(runner, cluster.internet.listen(TOKEN_PORT)).start()
    auth = tokens.settings(f"http://{SHARED.replace(str(PORT), str(TOKEN_PORT))}/token")
    listens = lambda: cluster.internet.run("ss", "-Hltn", f"sport = {PORT}")  # noqa: E731
    daemon = docker_registry(storage.folder, f":{PORT}", listens, cluster.internet.inside(), auth=auth)
    stack.push_async_callback(daemon.kill)
    await daemon.start()
    # Packets of the usual size, from Linux's usual sender, which fills a queue until it overflows.
    await cluster.internet.ip(
        "link set switch gso_max_segs 1", "route replace 198.51.100.0/24 dev switch congctl cubic"
    )
    return storage


async def add_alternatives(nodes):
    """Runs docker-registry as a pull-through cache on the first node, with the registry as containerd's fallback."""
    own = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": "/var/lib/cache"}}, "http": {"addr": ":5001"}}
    await nodes[0].machine.write("/etc/cache.yaml", json.dumps(own | {"proxy": {"remoteurl": f"http://{SHARED}"}}))
    await nodes[0].sh("systemd-run --unit cache docker-registry serve /etc/cache.yaml")
    await until(lambda: nodes[0].sh("ss -Hltn 'sport = 5001'"), "the cache to listen")
    for each in nodes:
        for name, first in ((PLAIN, SHARED), (CACHED, f"{nodes[0].addresses[0]}:5001")):
            hosts = (
                f'server = "http://{SHARED}"\n'
                + f'[host."http://{first}"]\n' * (name == CACHED)
                + "[host]\n" * (name == PLAIN)
            )
            await each.machine.write(f"/etc/containerd/certs.d/{name}/hosts.toml", hosts)


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, programs, release):
    async with (
        routed_cluster(tmp_path_factory.mktemp("images"), programs) as cluster,
        contextlib.AsyncExitStack() as stack,
    ):
        storage = await start_registry(cluster, stack)
        routers = [await cluster.add_site() for _ in range(3)]
        tills = [await cluster.add_machine(f"till-{each}", routers[0], 10 + each) for each in range(1, 6)]
        for each in tills[:4]:
            await each.machine.write(f"/etc/containerd/certs.d/{SHARED}/hosts.toml", f'[host."http://{SHARED}"]\n')
        await tills[4].machine.write(CONFIG, OLD_STYLE)
        await tills[4].sh("rm -r /etc/containerd/certs.d; systemctl restart containerd")
        (plain,), (cached,), *_ = await asyncio.gather(
            add_nodes(cluster, routers[1], "plain", first=20),
            add_nodes(cluster, routers[2], "cached", first=21),
            install_chart(cluster, release),
            *map(cluster.join, tills),
        )
        await cluster.sh(f"kubectl label node {' '.join(each.name for each in tills)} {POOL_LABEL}=shop")
        await pods_ready(cluster)
        await cluster.apply(web_pod("kept", tills[4]))
        running = await until(lambda: tills[4].running("kept"), "a pod to run")
        flags = ("--timeout=5m", "--image-store-min-free=0")
        said = await asyncio.gather(*(install_hub(each, release, *flags) for each in tills))
        assert ["Restarting containerd" in each for each in said] == [False] * 4 + [True]
        assert await tills[4].running("kept") == running
        await cluster.sh(*commands("images", "Choose the registries", REGISTRY=f"http://{SHARED}"))
        await asyncio.gather(*map(add_alternatives, (tills, [plain], [cached])))
        for each in tills:
            await shares(each)
        found = SimpleNamespace(cluster=cluster, storage=storage, routers=routers, tills=tills)
        found.plain, found.cached = plain, cached
        yield found
        for each in tills:
            log = await each.sh("journalctl -o cat -u yurthub")
            (cluster.folder / f"{each.name}-hub.log").write_text(log)
            assert "Traceback" not in log


async def shares(node):
    async def is_sharing():
        images = (await status(node))["images"]
        return SHARED in images["registries"] and len(images["neighbours"]) == 4

    await until(is_sharing, f"{node.name} to share images")


def push(lab, name, *sizes):
    """Pushes an image whose first layer has a shell, and is of the first size."""
    first, *others = (random.Random(f"{name} {each}").randbytes(each) for each in sizes)
    shell = BUSYBOX.read_bytes()
    files = {"bin/sleep": shell, "first": first[len(shell) :]}
    return lab.storage.push(f"{name}:1", *others, under=[layer(files, {})])


def pod(name, node, image, container=(), **spec):
    own = {"image": f"{image}:1", "command": ["sleep", "100000"]} | dict(container)
    made = web_pod(name, node, own, terminationGracePeriodSeconds=0, **spec)
    return made | {"metadata": {"name": f"{name}-{node.name}", "labels": {"app": name}}}


async def start(lab, name, nodes, host):
    await lab.cluster.apply(*(pod(name, each, f"{host}/{name}") for each in nodes))


async def all_run(name, nodes):
    for each in nodes:
        if not await each.running(name):
            return False
    return True


async def run_on(lab, name, nodes, host):
    await start(lab, name, nodes, host)
    await lab.cluster.sh(f"kubectl wait --for condition=Ready pod -l app={name} --timeout 240s")


async def test_five_nodes_start_one_new_image_and_it_crosses_once(lab):
    router, shares = lab.routers[0], {}
    await router.throttle(50_000_000, "1s")
    for name, host in (("hubs", SHARED), ("plain", PLAIN), ("cached", CACHED)):
        image, began = push(lab, f"once-{name}", 30 * MB), time.monotonic()
        await router.count(PORT, TOKEN_PORT)
        await run_on(lab, f"once-{name}", lab.tills, host)
        shares[name], back = (each / image.size for each in await router.counted())
        print(f"FIGURE at once, {name}: {shares[name]:.3f} times, {back:.3f} back, {time.monotonic() - began:.0f} s")
    await router.throttle(None)
    await lab.cluster.sh("kubectl delete pod --wait=false -l 'app in (once-plain, once-cached)'")
    assert 1 < shares["hubs"] <= 1.05
    assert shares["plain"] > 5
    shown = [await each.sh(*commands("images", "See what a node holds")) for each in lab.tills]
    assert all("shared with till-" in each for each in shown)
    kept = [(await each.run(f"find /var/lib/yurthub/images -size +{20 * MB}c")).out for each in lab.tills]
    assert sum(map(bool, kept)) == 1


async def test_no_lease_renewal_fails_during_a_pull_on_a_thin_link_with_a_deep_queue(lab):
    async def measure(name, router, nodes, host):
        image, since = push(lab, f"thin-{name}", 2 * MB, 300_000, 300_001), int(time.time())
        await router.throttle(256_000, "30s")
        await start(lab, f"thin-{name}", nodes, host)
        longest = 0

        async def has_arrived():
            nonlocal longest
            longest = max(longest, await router.queued() / 32_000)
            await asyncio.sleep(1)
            return await all_run(f"thin-{name}", nodes)

        await until(has_arrived, f"the image to arrive for {name}", 400)
        took = time.time() - since
        await router.throttle(None)
        logs = [await each.sh(f"journalctl -o cat -u kubelet --since @{since}") for each in nodes]
        failed = sum(each.lower().count("failed to update lease") for each in logs)
        print(f"FIGURE thin, {name}: {failed} failed, queue {longest:.1f} s, {image.size * 8 / took / 1000:.0f} kbit/s")
        return failed

    failed, _ = await asyncio.gather(
        measure("hubs", lab.routers[0], lab.tills, SHARED), measure("plain", lab.routers[1], [lab.plain], PLAIN)
    )
    assert failed == 0


async def test_a_layer_that_needs_two_minutes_arrives_over_a_link_that_is_cut_every_20_s(lab):
    """Each cut lasts 2 s, and the link comes back with another address. Each contender has twelve such periods."""

    async def measure(name, router, nodes, host):
        image, began = push(lab, f"cut-{name}", 30 * MB), time.monotonic()
        await router.throttle(2_000_000, "1s")
        await router.count(PORT, TOKEN_PORT)
        await start(lab, f"cut-{name}", nodes, host)
        for _ in range(12):
            await asyncio.sleep(18)
            if arrived := await all_run(f"cut-{name}", nodes):
                break
            await router.redial(2)
        share = (await router.counted())[0] / image.size
        print(f"FIGURE cut, {name}: arrived {arrived}, {share:.3f} times, {time.monotonic() - began:.0f} s")
        await router.throttle(None)
        return arrived, share

    sites = (("hubs", lab.tills, SHARED), ("plain", [lab.plain], PLAIN), ("cached", [lab.cached], CACHED))
    (arrived, share), *_ = await asyncio.gather(
        *(measure(name, router, nodes, host) for router, (name, nodes, host) in zip(lab.routers, sites, strict=True))
    )
    await asyncio.gather(lab.plain.power_off(), lab.cached.power_off())
    assert arrived
    assert share <= 1.1


async def test_a_corrupt_layer_from_a_neighbour_is_not_served(lab):
    holder, other = lab.tills[:2]
    (digest,) = push(lab, "rotten", 3 * MB).layers
    await run_on(lab, "rotten", [holder], SHARED)
    copies = (await holder.sh(f"find /var/lib/yurthub /var/lib/containerd -name {digest[7:]}")).split()
    assert len(copies) == 2
    for each in copies:
        await holder.sh(f"printf rot | dd of={each} bs=1 seek=1000 conv=notrunc")
    await run_on(lab, "rotten", [other], SHARED)
    assert "does not match its digest" in await other.sh("journalctl -o cat -u yurthub")
    assert "ErrImagePull" not in await lab.cluster.sh(
        f"kubectl get events --field-selector involvedObject.name=rotten-{other.name}"
    )
    assert (await holder.run(f"test -e {copies[0]}")).code


async def test_with_no_cloud_a_node_that_lost_all_images_starts_its_pods_and_no_private_image_leaks(lab):
    others = [each for each in lab.tills if not await each.running("coordinator")]
    wiped, stranger, owner = others[0], others[1], next(each for each in lab.tills if each not in others[:2])
    push(lab, "private/till", 3 * MB)
    login = f"--docker-server {SHARED} --docker-username shop --docker-password s3cret"
    await lab.cluster.sh(f"kubectl create secret docker-registry shop {login}")
    image, secrets = f"{SHARED}/private/till", [{"name": "shop"}]
    always = {"imagePullPolicy": "Always"}
    await lab.cluster.apply(*(pod("private", each, image, always, imagePullSecrets=secrets) for each in (owner, wiped)))
    await lab.cluster.sh("kubectl wait --for condition=Ready pod -l app=private --timeout 120s")
    await lab.cluster.apply(pod("stranger", stranger, image, always))
    await lab.cluster.sh("""kubectl wait pod -l app=stranger --timeout 120s \
        --for jsonpath='{.status.containerStatuses[0].state.waiting.reason}'=ImagePullBackOff""")
    for each in (wiped, stranger):
        await saved(each)
    pulls = [[it for it in (await findings(each))["fault"] if "always pulls" in it] for each in (wiped, stranger)]
    assert list(map(len, pulls)) == [0, 1]

    await lab.routers[0].cut()
    since = int(time.time())
    await stranger.sh("systemctl restart kubelet")  # so that it tries again at once
    await wiped.power_off()
    await asyncio.to_thread(remove_images, wiped)
    await wiped.power_on()
    for name in ("kube-proxy", "cni", "once-hubs", "private"):
        await until(lambda name=name: wiped.running(name), f"{name} to start from the site's copy", 240)

    async def was_refused():
        return "401 Unauthorized" in await stranger.sh(f"journalctl -o cat -u containerd --since @{since}")

    await until(was_refused, "the pod with no secret to be refused")
    assert not await stranger.running("stranger")
    assert "private/till" not in await stranger.sh("ctr -n k8s.io images list --quiet")


def remove_images(node):
    shutil.rmtree(node.machine.var_lib / "containerd")
    shutil.rmtree(node.machine.var_lib / "yurthub" / "images")


async def test_uninstall_gives_containerd_its_own_files_back_and_keeps_later_edits(lab):
    node = lab.tills[4]
    await lab.routers[0].mend()
    await until(lambda: reaches_cloud(node), "the link to be back")
    running = await node.running("once-hubs")
    await node.sh(f"echo '# ours' >> {CONFIG}; yurthub uninstall --restart-pods=false")
    assert await node.sh(f"cat {CONFIG}") == OLD_STYLE + "# ours\n"
    assert (await node.sh("ls /etc/containerd/certs.d")).split() == [CACHED, PLAIN]
    assert await node.running("once-hubs") == running
    push(lab, "after", 3 * MB)
    await run_on(lab, "after", [node], SHARED)


async def reaches_cloud(node):
    return (await status(node))["cloud"]["healthy"]
