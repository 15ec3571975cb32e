"""Recording a history from real processes."""

import asyncio
import contextlib
import hashlib
import json

import aiohttp
import msgspec

from coordinator import layout
from lab.watchers import frames, watch_from
from tests.robustness.history import Change, Listed, StoreWrite, Watched

_UNREACHED = (aiohttp.ClientError, TimeoutError, ConnectionError)
_RETRY_SECONDS = 0.2


def _body(item):
    bare = {key: value for key, value in item.items() if key not in ("kind", "apiVersion")}
    return hashlib.sha256(msgspec.json.encode(bare, order="sorted")).digest()


def listed(body):
    items = {item["metadata"]["name"]: _body(item) for item in body["items"]}
    return Listed(int(body["metadata"]["resourceVersion"]), items)


def change(event):
    metadata = event["object"]["metadata"]
    version = int(metadata["resourceVersion"])
    if event["type"] == "BOOKMARK":
        return Change(version, "BOOKMARK")
    return Change(version, event["type"], metadata["name"], _body(event["object"]))


async def record_truth(api, path, history):
    async with await api.open("GET", watch_from(path, history.start.version)) as response:
        async for frame in frames(response):
            history.truth.append(change(msgspec.json.decode(frame)))
    raise AssertionError("the apiserver's own watch has ended")


async def inform(api, path, client, *, headers=None, timeout=3600):
    """Lists, watches and resumes as an informer does, for ever."""
    while True:
        with contextlib.suppress(*_UNREACHED):
            if (position := client.position()) is None:
                reply = await api.get(f"{path}?resourceVersion=0", headers)
                if reply.status == 200:
                    client.reads.append(listed(reply.json))
                    continue
            else:
                target = watch_from(path, position, f"&allowWatchBookmarks=true&timeoutSeconds={timeout}")
                async with await api.open("GET", target, headers=headers) as response:
                    if response.status == 200:
                        client.reads.append(Watched(position))
                        await _record_events(response, client.reads[-1])
        await asyncio.sleep(_RETRY_SECONDS)


async def _record_events(response, watched):
    async for frame in frames(response):
        event = msgspec.json.decode(frame)
        if event["type"] == "ERROR":
            watched.error = event["object"]["code"]
        else:
            watched.events.append(change(event))


async def write_through(api, target, headers, history):
    """Changes one object through a hub, again and again, and records each write that it reports as done."""
    for count in range(10**9):
        with contextlib.suppress(*_UNREACHED):
            reply = await api.call("PATCH", target, {"metadata": {"annotations": {"count": str(count)}}}, headers)
            if reply.status == 200:
                metadata = reply.json["metadata"]
                history.acknowledged.append((metadata["name"], int(metadata["resourceVersion"])))
        await asyncio.sleep(_RETRY_SECONDS)


async def record_store(store, history):
    """From the store's own commits: who held the lease when each head was written."""
    holder = None
    async for commit in store.watch(0):
        for key, value in commit.changes:
            if key == layout.LEADER:
                holder = json.loads(value)["lease"] if value else None
            elif value and key == layout.head_key(layout.resource_of(key)):
                history.store_writes.append(StoreWrite("etcd", holder, json.loads(value)["writer"]))
