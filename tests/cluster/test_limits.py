"""Each stated limit refuses with a Status, and the hub goes on serving."""

import json
from contextlib import AsyncExitStack

import pytest

from kubewire import limits
from lab.processes import eventually
from lab.rollout import SLICES_PATH
from lab.watchers import Watcher
from tests.support.raw_http import exchange, head

REFUSED = {
    "long URL": (head("GET", "/api?" + "a" * (limits.REQUEST_LINE + 1)), 431),
    "long header": (head("GET", "/api", {"X": "a" * (limits.HEADER_FIELD + 1)}), 431),
    "many headers": (head("GET", "/api", {f"X{index}": "a" for index in range(limits.HEADER_COUNT + 1)}), 431),
    "large head": (head("GET", "/api", {f"X{index}": "a" * 30_000 for index in range(5)}), 431),
    "long label selector": (head("GET", f"{SLICES_PATH}?labelSelector=" + "a," * (limits.SELECTOR // 2) + "a"), 400),
    "long field selector": (head("GET", "/api/v1/pods?fieldSelector=" + "a" * (limits.SELECTOR + 1)), 400),
    "large body": (head("POST", "/api/v1/nodes", {"Content-Length": limits.REQUEST_BODY + 1}), 413),
    "not HTTP": (b"\x16\x03\x01\x02\x00hello\r\n\r\n", 400),
    "two framings": (head("POST", "/api", {"Content-Length": 1, "Transfer-Encoding": "chunked"}), 400),
    "another host's URL": (head("GET", "http://127.0.0.1:1/version"), 400),
    "raw bytes in the URL": (head("GET", "/api/\u00e9"), 400),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_a_request_past_a_limit_gets_a_status(follower, case):
    request, expected = REFUSED[case]
    status, body = await exchange(follower.proxy_port, request)
    assert (status, json.loads(body)["kind"], json.loads(body)["code"]) == (expected, "Status", expected)
    await follower.api.read("/version")


async def test_requests_just_within_the_limits_are_served(follower):
    await follower.api.read(f"{SLICES_PATH}?labelSelector=" + "a," * (limits.SELECTOR // 2 - 1) + "a")
    assert (await follower.api.get("/version", {"X": "a" * (limits.HEADER_FIELD - 10)})).status == 200


async def test_open_watches_are_limited_and_others_cannot_use_up_the_nodes(site, admin_account):
    hub = await site.add_hub("a", "--max-open-watches", 3)
    target = f"{SLICES_PATH}?watch=1&resourceVersion=0"
    async with AsyncExitStack() as stack:
        for headers in (admin_account.headers, {}):
            for _ in range(3):
                await stack.enter_async_context(Watcher(hub.api, target, headers=headers))
            refused = await hub.api.get(target, headers)
            assert (refused.status, refused.json["reason"], refused.headers["Retry-After"]) == (
                429,
                "TooManyRequests",
                "1",
            )
        await hub.api.read(SLICES_PATH)

    async def room_again():
        async with await hub.api.open("GET", target) as response:
            return response.status == 200

    await eventually(room_again, "the places to be free")
