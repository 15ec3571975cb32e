"""New versions of a DaemonSet and of the hub reach three sites: `shop` has two nodes, `depot` and `kiosk` one each."""

import asyncio
import hashlib
import json
import os
import tarfile
import time
from types import SimpleNamespace

import pytest

from lab.kubeadm import registry
from lab.node.image import BUSYBOX, layer
from poolapi.releases import PULL_FOR
from tests.support.kubeadm import (
    BUNDLE,
    POOL_LABEL,
    add_nodes,
    install_chart,
    is_healthy,
    pods_ready,
    reboot,
    routed_cluster,
    start_stock,
    until,
)
from tests.support.manual import ROOT, commands

SITES = {"shop": ("till-1", "till-2"), "depot": ("scale",), "kiosk": ("counter",)}
# As another build of the same version would.
ALTERS = f"""
    echo another build >> {BUNDLE}/LICENSE
    sum=$(sha256sum {BUNDLE}/LICENSE | cut -d' ' -f1)
    sed -i "s/\\"LICENSE\\":\\"sha256:[0-9a-f]*/\\"LICENSE\\":\\"sha256:$sum/" {BUNDLE}/manifest.json
"""


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("rollouts"), programs) as cluster:
        routers = {pool: await cluster.add_site() for pool in SITES}
        _, *joined = await asyncio.gather(
            install_chart(cluster, release), *(add_nodes(cluster, routers[pool], *SITES[pool]) for pool in SITES)
        )
        nodes = {each.name: each for site in joined for each in site}
        await start_stock(cluster)
        for pool, names in SITES.items():
            await cluster.sh(f"kubectl label node {' '.join(names)} {POOL_LABEL}={pool}")
        await helm_set(cluster, "rollouts.soak=10s")

        async def install(node):
            node.copy(release / f"{BUNDLE}.tar.gz")
            await until(lambda: node.running("stock"), "the application")
            await node.sh(f"tar xzf {BUNDLE}.tar.gz; {ALTERS} {BUNDLE}/bin/yurthub install")

        await asyncio.gather(*map(install, nodes.values()))
        await pods_ready(cluster)
        await cluster.sh(commands("rollouts", "Roll out a DaemonSet")[0])
        print(await cluster.sh(*commands("rollouts", "Choose waves and windows")))
        await cluster.sh("""kubectl patch pools.yurthub.io depot --type merge -p '{"spec": {"window": null}}'""")
        yield SimpleNamespace(cluster=cluster, routers=routers, nodes=nodes, release=release)


async def helm_set(cluster, value):
    await cluster.sh(f"helm upgrade yurthub dist/yurthub-*.tgz -n yurthub-system --reuse-values --set {value}")


async def described(lab, words):
    async def says():
        text = await lab.cluster.sh(commands("rollouts", "Roll out a DaemonSet")[2])
        return words in " ".join(text.partition("Desired Number")[0].split()) and text

    return await until(says, f"kubectl describe to say {words!r}", 240)


async def stock_pods(lab):
    pods = (await lab.cluster.get("pods -l app=stock"))["items"]
    return {each["spec"].get("nodeName"): each for each in pods}


async def stock_images(lab):
    return {node: pod["spec"]["containers"][0]["image"] for node, pod in (await stock_pods(lab)).items()}


async def set_image(lab, image):
    await lab.cluster.sh(commands("rollouts", "Roll out a DaemonSet", IMAGE=image)[1])


async def pulled_and_stopped(node, image, container):
    """By containerd's own log, when the image was whole, and when it was told to stop that container."""
    entries = map(json.loads, (await node.sh("journalctl -u containerd -o json")).splitlines())
    lines = [(int(each["__MONOTONIC_TIMESTAMP"]) / 1e6, str(each["MESSAGE"])) for each in entries]
    pulled = min(at for at, text in lines if f'PullImage \\"{image}\\" returns image' in text)
    return pulled, min(at for at, text in lines if f'StopContainer for \\"{container}' in text)


async def test_a_new_version_reaches_two_sites_after_its_image_and_the_third_on_its_return(lab, tmp_path):
    (tmp_path / "filler").write_bytes(BUSYBOX.read_bytes() + os.urandom(3_000_000))
    lab.good = image = await lab.cluster.images.push("stock:2", {"/filler": tmp_path / "filler"})
    earlier = {name: (await node.running("stock"))[0] for name, node in lab.nodes.items()}
    await lab.routers["kiosk"].cut()
    await lab.cluster.sh("kubectl wait node/counter --for condition=Ready=Unknown --timeout 3m")
    await lab.routers["depot"].throttle(4_000_000)
    began = time.monotonic()
    await set_image(lab, image)
    await described(lab, "WaitingForNodes in the last wave: 3 of 4 nodes updated offline: counter")
    print(f"The two sites had it after {time.monotonic() - began:.0f} s")
    assert await lab.nodes["counter"].running("stock") == [earlier["counter"]]
    await lab.routers["depot"].throttle(None)
    await lab.routers["kiosk"].mend()
    began = time.monotonic()
    print(await described(lab, "Complete: 4 of 4 nodes updated"))
    print(f"The third had it {time.monotonic() - began:.0f} s after its link returned")
    assert await stock_images(lab) == dict.fromkeys(lab.nodes, image)
    for name, node in lab.nodes.items():
        pulled, stopped = await pulled_and_stopped(node, image, earlier[name])
        print(f"{name} had the image {stopped - pulled:.1f} s before its pod was stopped")
        assert pulled < stopped

    async def pulls_are_gone():
        return not (await lab.cluster.get(f"pods -l {PULL_FOR}"))["items"]

    await until(pulls_are_gone, "the pulls to be removed")


async def test_a_version_that_crashes_gets_no_further_than_the_canary_and_a_rollback_mends_it(lab):
    """Its image has no shell, so the pod's command is not found."""
    bad = await lab.cluster.registry.push("stock:3", layer({"nothing": b""}, {}), config={"Cmd": ["/nothing"]})
    before = await stock_pods(lab)
    await set_image(lab, bad)
    text = await described(lab, "Stopped in the canary wave: 1 of 4 nodes updated till-1 of shop")
    print(text)
    await lab.cluster.sh(commands("rollouts", "When a rollout stops or waits")[1])
    await until(lambda: _stopped_again(lab), "the retry to stop as well")
    assert "Warning Stopped" in " ".join((await described(lab, "Stopped")).split())
    after = await stock_pods(lab)
    assert [name for name in after if after[name]["metadata"]["uid"] != before[name]["metadata"]["uid"]] == ["till-1"]
    for name in SITES["depot"] + SITES["kiosk"]:
        assert bad not in await lab.nodes[name].sh("ctr -n k8s.io images list --quiet")
    await lab.cluster.sh(commands("rollouts", "When a rollout stops or waits")[0])
    await described(lab, "Complete: 4 of 4 nodes updated")
    assert await stock_images(lab) == dict.fromkeys(lab.nodes, lab.good)


async def _stopped_again(lab):
    annotations = (await lab.cluster.get("daemonset stock"))["metadata"]["annotations"]
    record = json.loads(annotations["yurthub.io/rollout-record"])
    return record.get("retry") and record.get("stop")


async def installations(lab):
    hubs = (await lab.cluster.get("hubs.yurthub.io"))["items"]
    return {each["metadata"]["name"]: each["status"]["installation"] for each in hubs}


async def containers(lab, pool):
    """The ids of all that run there, pods' sandboxes included."""
    listed = [await lab.nodes[name].sh("ctr -n k8s.io tasks list") for name in SITES[pool]]
    return {line.split()[0] for text in listed for line in text.splitlines() if line.endswith("RUNNING")}


async def pool_says(lab, pool, reason, timeout=300):
    async def says():
        conditions = (await lab.cluster.get(f"pools.yurthub.io {pool}"))["status"]["conditions"]
        return next((it for it in conditions if (it["type"], it["reason"]) == ("ReleaseInstalled", reason)), None)

    return (await until(says, f"{pool} to say {reason}", timeout))["message"]


async def set_release(lab, pool, image):
    patch = json.dumps({"spec": {"release": image}})
    await lab.cluster.sh(f"kubectl patch pools.yurthub.io {pool} --type merge -p '{patch}'")


async def test_a_hub_upgrade_reaches_a_site_with_no_pod_restarted(lab):
    turn_on, one_site, _ = commands("rollouts", "Upgrade the hubs", REGISTRY=registry.HOST)
    before, running = await installations(lab), await containers(lab, "shop")
    await lab.cluster.sh(turn_on)
    began = time.monotonic()
    await lab.cluster.sh(one_site)
    print(f"Both hubs had it after {time.monotonic() - began:.0f} s")
    print(await lab.cluster.sh("kubectl get pools.yurthub.io; kubectl get hubs.yurthub.io -o wide"))
    after = await installations(lab)
    assert [name for name in after if after[name]["bundle"] != before[name]["bundle"]] == list(SITES["shop"])
    assert len(running) >= 16
    assert running <= await containers(lab, "shop")
    assert [await is_healthy(lab.nodes[name]) for name in SITES["shop"]] == [True, True]


async def broken_release(lab, name, path, text):
    """Pushes an image like the upgrade image, in whose bundle that file is replaced. Returns it by its digest."""
    with tarfile.open(lab.release / f"{BUNDLE}.tar.gz") as archive:
        manifest = json.load(archive.extractfile(f"{BUNDLE}/manifest.json"))
    assert path in manifest["files"]
    manifest["files"][path] = f"sha256:{hashlib.sha256(text).hexdigest()}"
    files = {f"bundle/{BUNDLE}/{path}": text, f"bundle/{BUNDLE}/manifest.json": json.dumps(manifest).encode()}
    folder, own = lab.cluster.folder / name, layer(files, {})
    await lab.cluster.sh(f"skopeo copy --quiet docker://{registry.HOST}/yurthub-upgrade@$(cat digest) dir:{name}")

    def added(content):
        (folder / (digest := hashlib.sha256(content).hexdigest())).write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    image = json.loads((folder / "manifest.json").read_text())
    config = json.loads((folder / image["config"]["digest"].removeprefix("sha256:")).read_text())
    image["layers"].append({"mediaType": "application/vnd.oci.image.layer.v1.tar"} | added(own))
    config["rootfs"]["diff_ids"].append(image["layers"][-1]["digest"])
    config["history"].append({"created_by": name})
    image["config"] |= added(json.dumps(config).encode())
    (folder / "manifest.json").write_text(json.dumps(image))
    target = f"{registry.HOST}/yurthub-upgrade"
    digest = await lab.cluster.sh(
        f"skopeo copy -q --digestfile {name}.digest dir:{name} docker://{target}:{name}; cat {name}.digest"
    )
    return f"{target}@{digest}"


@pytest.mark.parametrize(
    ("name", "path", "text", "said"),
    [
        ("no-start", "systemd/yurthub.service", None, "yurthub.service did not start"),
        ("no-installer", "bin/yurthub", b"\x7fELF and no more", "its installer cannot be run"),
    ],
    ids=["whose hub cannot start", "whose installer cannot run"],
)
async def test_a_release_that_cannot_start_is_rolled_back_on_one_node_and_goes_no_further(lab, name, path, text, said):
    text = text or (ROOT / path).read_bytes().replace(b" --config ", b" --no-such-flag --config ")
    image = await broken_release(lab, name, path, text)
    before, running = await installations(lab), await containers(lab, "shop")
    # `shop` names it first, or the other sites would for a moment be a rollout with a canary of their own.
    await set_release(lab, "shop", image)
    began = time.monotonic()
    await helm_set(lab.cluster, f"upgrades.release={image}")
    await set_release(lab, "shop", None)

    async def has_failed():
        message = await pool_says(lab, "depot", "Stopped")
        return said in message and message

    print(await until(has_failed, "the stop"), f"after {time.monotonic() - began:.0f} s")
    after = await installations(lab)
    (tried,) = [name for name, each in after.items() if each.get("upgrade", {}).get("image") == image]
    assert after[tried]["upgrade"]["state"] == "RolledBack"
    assert [each["bundle"] for each in after.values()] == [each["bundle"] for each in before.values()]
    assert await is_healthy(lab.nodes[tried])
    assert tried in SITES["shop"]
    assert running <= await containers(lab, "shop")


async def test_an_upgrade_that_a_power_cut_interrupts_is_undone_and_tried_again(lab):
    """The other site that lacks the release is held. `shop` has it already, and is not restarted."""
    before, node = await installations(lab), lab.nodes["scale"]
    await lab.cluster.sh("kubectl label pools.yurthub.io kiosk yurthub.io/wave=hold")
    await lab.cluster.sh(commands("rollouts", "Upgrade the hubs", REGISTRY=registry.HOST)[2])

    async def is_halfway():
        return (await node.sh("test -e /opt/yurthub/undo.json && readlink /opt/yurthub/current || true")).strip() == (
            f"releases/{before['till-1']['bundle']}"
        )

    await until(is_halfway, "the installer to have changed the release", 300)
    await reboot(node)
    await pool_says(lab, "depot", "Installed")
    journal = await node.sh("journalctl -u yurthub-upgrade -o cat")
    print(journal)
    assert journal.index("An earlier run did not finish") < journal.index("Interrupted:") < journal.index("Installed:")
    after = await installations(lab)
    assert [name for name in after if after[name]["startedAt"] != before[name]["startedAt"]] == ["scale"]
    assert await pool_says(lab, "kiosk", "Held")
