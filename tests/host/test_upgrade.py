"""A node's part in rollouts, with systemd and kubelet: the pod that pulls, and a bundle that is handed over."""

import json
import secrets

import pytest

from coordinator.manager.rollouts import pull_pods
from coordinator.manager.rollouts.model import Image
from lab.host import start_host
from lab.node.image import IMAGE
from lab.processes import eventually
from poolapi import releases
from tests.support.hosts import fingerprint, start_pod, succeeds
from tests.support.managed import when_there
from tests.support.manual import ROOT

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
async def host(site):
    host = await start_host(site, "sent")
    await host.join()
    await start_pod(site.cluster, host, "till")
    files, containers = await fingerprint(host), await host.runtime.containers()
    await succeeds(host, host.bundle("1.0"), "install")
    yield host
    await succeeds(host, "yurthub", "uninstall")
    assert (await fingerprint(host), await host.runtime.containers()) == (files, containers)


async def hand_over(host, release, prelude=""):
    """Runs the image's own script, and returns the attempt's name."""
    if not (host.downloads / release).exists():
        host.bundle(release, prelude)
    script = (ROOT / "release" / "hand-over.sh").read_text().replace("/bundle/yurthub-*", f"/opt/downloads/{release}")
    claim = releases.Claim(host.name, f"image-{release}", secrets.token_hex(8), "", 0)
    await succeeds(host, "mkdir", "-p", releases.FOLDER)
    await succeeds(host, "env", f"REQUEST={claim}", "sh", "-c", script, "hand-over", releases.FOLDER)
    return claim.attempt


async def outcome(host, attempt):
    """Returns the state, its message, and the release that then runs."""
    try:
        await eventually(lambda: not host.machine.path(str(releases.REQUEST)).exists(), "the attempt to end", 400)
    finally:
        print(await host.journal("yurthub-upgrade", "--lines=25"))
    last = releases.read_outcome(host.machine.path(str(releases.OUTCOME))).last
    assert (last.attempt, await host.machine.show("yurthub", "ActiveState")) == (attempt, "active")
    return (
        last.state,
        last.message,
        json.loads(await succeeds(host, "cat", "/opt/yurthub/current/manifest.json"))["release"],
    )


async def test_a_pull_ends_with_its_image_there_and_has_run_nothing(site, host):
    pods, admin = "/api/v1/namespaces/default/pods", site.cluster.admin
    workload = {"containers": [{"name": "app", "image": IMAGE}], "hostNetwork": True}
    pod = pull_pods.pull_pod("pull", "any", host.name, workload, {})
    await admin.write("POST", pods, pod | {"metadata": {"name": "pull"}})
    ended = await when_there(site.cluster, f"{pods}/pull", lambda it: it["status"]["phase"] == "Failed")
    assert ended["status"]["containerStatuses"][0]["state"]["terminated"]["reason"] == "StartError"
    assert pull_pods.PullPod.of(ended).pull.image is Image.THERE
    await admin.write("DELETE", f"{pods}/pull")


async def test_a_release_is_installed(host):
    assert await outcome(host, await hand_over(host, "2.0")) == (releases.INSTALLED, "", "2.0")


@pytest.mark.parametrize(
    ("release", "prelude", "said"),
    [
        ("3.0", '[ "$1" = install ] || { echo no such module >&2; exit 1; }', "yurthub.service did not start"),
        ("3.1", "exit 0", "its installer ended without having installed it"),
        # Its hub kills the installer, which has changed the node by then.
        ("3.2", '[ "$1" = install ] && echo $$ > /run/installer || { kill -9 $(cat /run/installer); exit 1; }', "-9"),
    ],
    ids=["whose hub does not start", "whose installer does nothing", "whose installer dies halfway"],
)
async def test_a_release_is_rolled_back(host, release, prelude, said):
    assert (await outcome(host, await hand_over(host, release, prelude)))[::2] == (releases.INTERRUPTED, "2.0")
    state, message, runs = await outcome(host, await hand_over(host, release, prelude))
    assert (state, said in message, runs) == (releases.ROLLED_BACK, True, "2.0")


async def test_a_link_that_falls_halfway_leaves_the_earlier_release_and_is_not_held_against_the_new_one(host):
    attempt = await hand_over(host, "4.0")
    await eventually(host.machine.path("/opt/yurthub/undo.json").exists, "the installer to begin", longest_pause=0.1)
    await host.link.cut()
    state, _, runs = await outcome(host, attempt)
    await host.link.restore()
    assert (state, runs) == (releases.INTERRUPTED, "2.0")
    assert await outcome(host, await hand_over(host, "4.1")) == (releases.INSTALLED, "", "4.1")


async def test_a_release_whose_hub_keeps_ending_after_its_check_is_rolled_back(host):
    attempt = await hand_over(
        host, "5.0", '[ "$1" = install ] || [ ! -e /run/ends ] || { echo late fault >&2; exit 1; }'
    )
    assert await outcome(host, attempt) == (releases.INSTALLED, "", "5.0")
    await succeeds(host, "touch", "/run/ends")
    await host.machine.systemctl("kill", "--signal=KILL", "yurthub")
    path = host.machine.path(str(releases.OUTCOME))
    await eventually(lambda: releases.read_outcome(path).last.state == releases.ROLLED_BACK, "the rollback", 200)
    _, message, runs = await outcome(host, attempt)
    assert ("late fault" in message, runs) == (True, "4.1")
