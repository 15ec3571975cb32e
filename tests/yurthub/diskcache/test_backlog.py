"""What the cache holds for watches whose clients have stopped reading."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.codec.forms import Form
from kubewire.limits import MIB
from lab.processes import eventually
from yurthub.diskcache import backlog
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.diskcache.watch_recorder import RecordedWatch, WatchRecorder

STREAMED = "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
OBJECTS = 8


async def initial_events():
    def event(event_type, metadata, **rest):
        body = {"kind": "ConfigMap", "apiVersion": "v1", "metadata": metadata | {"resourceVersion": "9"}, **rest}
        return json.dumps({"type": event_type, "object": body}).encode() + b"\n"

    for number in range(OBJECTS):
        yield event("ADDED", {"name": f"m{number}"}, data={"a": "x" * MIB})
    yield event("BOOKMARK", {"annotations": {"k8s.io/initial-events-end": "true"}})


async def test_stalled_watches_share_one_bound_and_lose_no_event_while_one_that_reads_is_kept(tmp_path):
    store, api = CacheStore(tmp_path, Keyring(None, tmp_path)), parse_request("GET", f"/api/v1/configmaps?{STREAMED}")
    parts = WatchRecorder(store, ObjectStore(store, "a"), SimpleNamespace(largest=64 * MIB), None)
    with contextlib.ExitStack() as stack:

        def watch(owner):
            follower = RecordedWatch(parts, CacheRequest(owner, api, parse_options(api), ""), Form(Encoding.JSON), None)
            return stack.enter_context(follower), follower.tap(initial_events())

        stalled = [watch(f"stalled-{number}") for number in range(12)]
        for _, events in stalled:
            for _ in range(3):
                await anext(events)
        held = sum(len(item.body) for follower, _ in stalled for item in (follower._initial or {}).values())
        assert 3 * MIB < held <= parts.backlog.size <= backlog.LIMIT + 4 * MIB

        assert len([each async for each in watch("reading")[1]]) == OBJECTS + 1
        assert [(key.owner, len(each.held)) for key, each in store.collections.items()] == [("reading", OBJECTS)]
        assert len([each async for each in stalled[0][1]]) == OBJECTS + 1 - 3
    assert parts.backlog.size == parts.others_backlog.size == 0
    await parts.tasks.close()


async def test_watches_whose_sockets_still_take_events_share_a_bound_too(tmp_path):
    store, api = CacheStore(tmp_path, Keyring(None, tmp_path)), parse_request("GET", f"/api/v1/configmaps?{STREAMED}")
    parts = WatchRecorder(store, ObjectStore(store, "a"), SimpleNamespace(largest=64 * MIB), None)
    waiting = []

    async def slow_link():
        events = initial_events()
        for _ in range(4):
            yield await anext(events)
        waiting.append(True)
        await asyncio.Future()

    async def read(follower):
        async for _ in follower.tap(slow_link()):
            pass

    with contextlib.ExitStack() as stack:
        reads = [CacheRequest(owner, api, parse_options(api), "") for owner in (NODE, *"abcdefghijkl")]
        node, *others = [stack.enter_context(RecordedWatch(parts, each, Form(Encoding.JSON), None)) for each in reads]
        for follower in (node, *others):
            parts.tasks.spawn(read(follower))
        await eventually(lambda: len(waiting) == len(reads), "the events to be passed on")
        assert len(node._initial) == 4
        assert 4 <= sum(len(each._initial or {}) for each in others) <= 16
    await parts.tasks.close()
