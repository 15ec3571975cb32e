"""A token really expires during an outage. The apiserver issues none for less than ten minutes."""

import asyncio
import json
import time

import pytest

from lab import clocks
from lab.cluster import start_cluster
from lab.node import start_node, web_pod
from lab.processes import eventually
from lab.shop import DEFAULT
from tests.cluster.conftest import checked_site
from tests.support.needs import need, need_real_node
from yurthub.diskcache.tokens import claims_of
from yurthub.diskcache.writes.token_requests import ANNOTATION

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]


async def test_pods_have_fresh_tokens_within_a_minute_of_the_links_return(tmp_path):
    need_real_node()
    need(clocks.library(), "libfaketime")
    async with start_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        await cluster.start_controllers()
        took = await asyncio.gather(story(site, "a", clocks.in_1970), story(site, "b", clocks.a_month_ahead))
    print(f"fresh tokens after {took[0]:.1f} s in 1970, and {took[1]:.1f} s a month ahead")
    assert max(took) < 60


async def story(site, short, wrong_clock):
    node, admin = await start_node(site, short), site.cluster.admin
    pod = web_pod(short, node.name)
    source = {"serviceAccountToken": {"path": "token", "expirationSeconds": 600}}
    pod["spec"]["volumes"].append({"name": "short", "projected": {"sources": [source]}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "short", "mountPath": "/short"})
    await admin.write("POST", f"{DEFAULT}/pods", pod)

    async def token():
        return (await node.exec("default", short, "cat", "/short/token")).out

    async def status_of(token):
        return (await node.hub.api.get("/version", {"Authorization": f"Bearer {token}"})).status

    old = await eventually(token, "the pod to run", 180)
    assert await status_of(old) == 200
    await node.hub.cache_saved()
    await node.hub.link.cut()
    await node.power_off()
    # So seldom that only the hub's prompt can explain a new token.
    settings = json.loads((node.machine.config / "kubelet.json").read_text()) | {"syncFrequency": "1h"}
    node.machine.write_config("kubelet.json", json.dumps(settings).encode())
    await eventually(lambda: time.time() > claims_of(old).exp + 61, "the token to expire, leeway included", 700)

    node.hub.process.env = wrong_clock()
    await node.power_on()
    assert await eventually(token, "the pod to run again", 180) == old
    assert await status_of(old) == 200
    settled = time.monotonic() + 15
    await eventually(lambda: time.monotonic() > settled, "kubelet's syncs after a start to end")

    await node.hub.link.restore()
    returned = time.monotonic()

    async def fresh():
        return (found := await token()) != old and found

    new = await eventually(fresh, "a new token", 120)
    took = time.monotonic() - returned
    assert (await status_of(new), await status_of(old)) == (200, 401)
    assert ANNOTATION in (await admin.read(f"{DEFAULT}/pods/{short}"))["metadata"]["annotations"]
    return took
