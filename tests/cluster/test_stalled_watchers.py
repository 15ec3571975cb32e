"""A client that stops reading its watch makes the hub neither take its events nor list for it."""

import contextlib
import json

import pytest

from lab.processes import eventually
from lab.stalling import stalled_watch
from tests.support.offline import config_map, entries

MAPS = 12


@pytest.mark.long
async def test_the_hub_lists_for_a_stalled_watch_only_once_its_client_reads(cluster, site, admin_account, namespace):
    hub, maps = await site.add_hub("a"), f"/api/v1/namespaces/{namespace}/configmaps"
    for number in range(MAPS):
        await config_map(cluster, namespace, f"map-{number}", a="x" * 1_000_000)
    async with contextlib.AsyncExitStack() as stack:

        async def watch(target):
            return await stack.enter_async_context(stalled_watch(hub.proxy_port, target, admin_account.headers))

        stalled = await watch(f"{maps}?watch=1&resourceVersion=0")
        # Other callers' lists are fetched in turn, so once a later watch has had its own, the first has been passed by.
        for later in ("secrets", "serviceaccounts"):
            await watch(f"/api/v1/namespaces/{namespace}/{later}?watch=1&resourceVersion=0")
            await eventually(lambda: entries(site, hub, resource=f"/v1/{later}"), "a list")  # noqa: B023
        assert await entries(site, hub, resource="/v1/configmaps") == []
        assert hub.link.bytes < MAPS * 1_000_000 * 0.75

        received, lines = bytearray(), 0
        while lines < MAPS:
            piece = await stalled.read(1 << 20)
            assert piece
            received += piece
            lines += piece.count(b"\n")
        assert len({json.loads(each)["object"]["metadata"]["name"] for each in received.splitlines()}) == MAPS
        await eventually(lambda: entries(site, hub, resource="/v1/configmaps", objects=MAPS), "the watch's list")
    await cluster.admin.write("DELETE", maps)
