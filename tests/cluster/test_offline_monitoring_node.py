"""A real kubelet can be scraped during an outage, and its Events tell afterwards what happened. One story, in order."""

import re
from datetime import datetime
from email.utils import parsedate_to_datetime

import pytest

from lab.node import web_pod
from lab.processes import eventually
from lab.shop import DEFAULT, TOKEN
from tests.support.accounts import grant, make_account
from tests.support.events import core_events, emptied, journal_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

SCRAPE = {"apiGroups": [""], "resources": ["nodes/metrics"], "verbs": ["get"]}


@pytest.fixture(scope="module")
async def kubelet(node_site, node):
    """A client of kubelet's own port, with no certificate."""
    status = (await node_site.cluster.admin.read(f"/api/v1/nodes/{node.name}"))["status"]
    return node_site.cluster.client(None, f"https://127.0.0.1:{status['daemonEndpoints']['kubeletEndpoint']['Port']}")


async def token_of(node, pod):
    async def mounted():
        return (await node.exec("default", pod, "cat", TOKEN)).out

    return {"Authorization": f"Bearer {await eventually(mounted, f'{pod} to run', 180)}"}


async def reboot(node):
    await node.hub.cache_saved()
    await node.power_off()
    await node.power_on()


async def test_kubelet_admits_a_scraper_offline_and_after_a_reboot(node_site, node, kubelet):
    cluster = node_site.cluster
    await grant(cluster, "system:serviceaccount:default:default", SCRAPE)
    await cluster.admin.write("POST", f"{DEFAULT}/pods", web_pod("scraper", node.name))
    nobody, unseen = (
        await make_account(cluster, "default", "nobody"),
        await make_account(cluster, "default", "b", SCRAPE),
    )

    async def scrapes(*callers):
        return [(await kubelet.get("/metrics", each)).status for each in callers]

    assert await scrapes(await token_of(node, "scraper"), nobody.headers) == [200, 403]
    await node.hub.link.cut()
    for _ in range(2):  # a new kubelet has none of the answers that it caches for some minutes
        await reboot(node)
        assert await scrapes(await token_of(node, "scraper"), nobody.headers, unseen.headers) == [200, 403, 401]
    await node.hub.link.restore()
    await emptied(node.hub, 180)


async def test_describe_shows_a_crash_loop_that_happened_offline_before_a_reboot(node_site, node):
    cluster, pod = node_site.cluster, web_pod("till", node.name)
    # It crashes for as long as the file exists.
    script = "test -e /state/broken && exit 1; until test -e /state/broken; do sleep 0.2; done; exit 1"
    container = pod["spec"]["containers"][0]
    container |= {"command": ["sh", "-c", script], "volumeMounts": [{"name": "state", "mountPath": "/state"}]}
    pod["spec"]["volumes"] = [{"name": "state", "emptyDir": {}}]
    uid = (await cluster.admin.write("POST", f"{DEFAULT}/pods", pod))["metadata"]["uid"]

    async def events():
        found = await cluster.admin.read(f"{core_events('default')}?fieldSelector=involvedObject.name%3Dtill")
        return found["items"]

    async def has_started():
        return [each for each in await events() if each["reason"] == "Started"]

    def log():
        return node.programs["kubelet"].log()

    def back_offs():
        """kubelet waits 10 s after the second crash, and 20 s after the third."""
        return len(set(re.findall(r"back-off (\w+) restarting failed container=web pod=till_", log())))

    (started,) = await eventually(has_started, "the pod to start", 180)
    await node.hub.cache_saved()
    await node.hub.link.cut()
    broken = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/state/broken"
    (await node.run("touch", broken)).checked()

    await eventually(lambda: back_offs() >= 2, "a crash loop", 180)
    (await node.run("rm", broken)).checked()
    await node.hub.cache_saved()
    await node.power_off()
    crash_loop_ended = (await cluster.admin.get("/version")).headers["Date"]
    await node.power_on()
    await token_of(node, "till")
    assert [each for each in await events() if each["reason"] == "BackOff"] == []
    assert (await journal_of(node.hub))["waiting"] > 3

    await node.hub.link.restore()
    assert set(await emptied(node.hub, 180)) == {"delivered"}
    described = (await cluster.kubectl("describe", "pod", "till", "-n", "default")).checked().partition("Events:")[2]
    print(described)
    assert re.search(
        r"Warning +BackOff +\S+ \(x\d+ over \S+\) +kubelet +Back-off restarting failed container", described
    )
    assert "SandboxChanged" in described
    by_name = {each["metadata"]["name"]: each for each in await events()}
    again = by_name[started["metadata"]["name"]]
    assert (again["count"] >= 3, again["firstTimestamp"]) == (True, started["firstTimestamp"])
    first_back_off = min(each["lastTimestamp"] for each in by_name.values() if each["reason"] == "BackOff")
    assert datetime.fromisoformat(first_back_off) <= parsedate_to_datetime(crash_loop_ended)
    assert "Server rejected event" not in log()
