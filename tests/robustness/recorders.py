"""Recording a history from real processes."""

import asyncio
import contextlib
import hashlib
import json

import aiohttp
import msgspec

from coordinator.server import layout
from kubewire.runtime.tasks import now
from lab.watchers import frames, watch_from, with_query
from tests.robustness.history import Change, Listed, StoreWrite, Unanswered, Watched

_UNREACHED = (aiohttp.ClientError, TimeoutError, ConnectionError)
_RETRY_SECONDS, _REQUEST_SECONDS = 0.2, 60


def _body(item):
    bare = {key: value for key, value in item.items() if key not in ("kind", "apiVersion")}
    return hashlib.sha256(msgspec.json.encode(bare, order="sorted")).digest()


def listed(body, form=_body, **circumstances):
    items = {item["metadata"]["name"]: form(item) for item in body["items"]}
    return Listed(int(body["metadata"]["resourceVersion"]), items, **circumstances)


def change(event, form=_body):
    metadata = event["object"]["metadata"]
    version = int(metadata["resourceVersion"])
    if event["type"] == "BOOKMARK":
        return Change(version, "BOOKMARK")
    return Change(version, event["type"], metadata["name"], form(event["object"]), finished=now())


async def record_truth(api, path, history, form=_body):
    while True:
        position = history.truth[-1].version if history.truth else history.start.version
        async with await api.open("GET", watch_from(path, position)) as response:
            async for frame in frames(response):
                history.truth.append(change(msgspec.json.decode(frame), form))
        await asyncio.sleep(_RETRY_SECONDS)


async def list_once(api, path, client, headers, *, consistent, form=_body):
    """Whether it was answered. It waits for as long as the apiserver would let it."""
    began = now()
    with contextlib.suppress(*_UNREACHED):
        async with asyncio.timeout(_REQUEST_SECONDS):
            reply = await api.get(path if consistent else with_query(path, "resourceVersion=0"), headers)
        if reply.status == 200:
            warned = "out of date" in reply.headers.get("Warning", "")
            client.reads.append(
                listed(reply.json, form, began=began, ended=now(), consistent=consistent, warned=warned)
            )
            return True
    if consistent:
        client.unanswered.append(Unanswered(began, now()))
    return False


async def poll(api, path, client, pause, *, headers=None, form=_body):
    """Lists with no resourceVersion, for ever, with `pause()` seconds between."""
    while True:
        await list_once(api, path, client, headers, consistent=True, form=form)
        await asyncio.sleep(pause())


async def inform(api, path, client, *, headers=None, timeout=3600, retry=_RETRY_SECONDS, form=_body):
    """Lists, watches and resumes as an informer does, for ever."""
    while True:
        with contextlib.suppress(*_UNREACHED):
            if (position := client.position()) is None:
                if await list_once(api, path, client, headers, consistent=False, form=form):
                    continue
            else:
                target = watch_from(path, position, f"&allowWatchBookmarks=true&timeoutSeconds={timeout}")
                async with await api.open("GET", target, headers=headers) as response:
                    if response.status == 200:
                        client.reads.append(Watched(position))
                        await _record_events(frames(response), client.reads[-1], form)
        await asyncio.sleep(retry)


async def restart_from_zero(api, path, client, seconds, *, headers=None):
    """Watches from version 0, again and again. The events up to the first bookmark count as its list."""
    while True:
        with contextlib.suppress(*_UNREACHED):
            target, began = watch_from(path, 0, f"&allowWatchBookmarks=true&timeoutSeconds={seconds()}"), now()
            async with await api.open("GET", target, headers=headers) as response:
                response.raise_for_status()
                stream, items = frames(response), []
                async for frame in stream:
                    event = msgspec.json.decode(frame)
                    if event["type"] == "BOOKMARK":
                        state = listed(event["object"] | {"items": items}, began=began, ended=now())
                        client.reads += [state, Watched(state.version)]
                        await _record_events(stream, client.reads[-1], _body)
                    if event["type"] != "ADDED":
                        break
                    items.append(event["object"])
        await asyncio.sleep(2)


async def _record_events(stream, watched, form):
    async for frame in stream:
        event = msgspec.json.decode(frame)
        if event["type"] == "ERROR":
            watched.error = event["object"]["code"]
        else:
            watched.events.append(change(event, form))


async def write_through(api, target, headers, history):
    """Changes one object through a hub, again and again, and records each write that it reports as done."""
    for count in range(10**9):
        with contextlib.suppress(*_UNREACHED):
            reply = await api.call("PATCH", target, {"metadata": {"annotations": {"count": str(count)}}}, headers)
            if reply.status == 200:
                metadata = reply.json["metadata"]
                history.acknowledged.append((metadata["name"], int(metadata["resourceVersion"])))
        await asyncio.sleep(_RETRY_SECONDS)


async def renew_lease(api, target):
    """As kubelet does: it reads its Lease once, and after that only when a write has failed."""
    renewed = False
    while True:
        with contextlib.suppress(*_UNREACHED):
            async with asyncio.timeout(10):
                known, renewed = renewed, False
                renewed = (known or (await api.get(target)).status == 200) and (
                    await api.call("PUT", target, {})
                ).status == 200
        await asyncio.sleep(10)


async def record_store(store, history):
    """From the store's own commits: who held the lease when each head was written."""
    holder = None
    async for commit in store.watch(0):
        for key, value in commit.changes:
            if key == layout.LEADER:
                holder = json.loads(value)["lease"] if value else None
            elif value and key == layout.head_key(layout.resource_of(key)):
                history.store_writes.append(StoreWrite("etcd", holder, json.loads(value)["writer"]))
