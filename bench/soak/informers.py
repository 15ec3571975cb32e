"""Provides clients that stay for the whole soak, and whose state can be compared with the apiserver's."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Mapping

import aiohttp
import msgspec

from lab.api import Api
from lab.watchers import frames, watch_from

State = dict[tuple[str, str], tuple[str, dict[str, str]]]
"""Each object's UID and labels, by namespace and name.

Every write changes a label. Versions are not compared, since a filter may change them.
"""


class _Metadata(msgspec.Struct, rename="camel"):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}


class _Object(msgspec.Struct):
    metadata: _Metadata
    items: list[_Object] | None = None


class _Event(msgspec.Struct):
    type: str
    object: _Object


async def state_at(api: Api, path: str, headers: Mapping[str, str] | None = None) -> tuple[State, str]:
    listed = msgspec.json.decode((await api.get(path, headers)).checked().body, type=_Object)
    found = (each.metadata for each in listed.items or ())
    return {(each.namespace, each.name): (each.uid, each.labels) for each in found}, listed.metadata.resource_version


class Informer:
    """Lists and watches as client-go does, and counts lists, events and versions that went backwards."""

    def __init__(self, api: Api, path: str, headers: Mapping[str, str]) -> None:
        self._api, self.path, self._headers = api, path, headers
        self.state: State = {}
        self.events = self.backwards = self.lists = 0
        self._version = ""

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            with contextlib.suppress(aiohttp.ClientError, RuntimeError):
                if not self._version:
                    self.state, self._version = await state_at(
                        self._api, f"{self.path}?resourceVersion=0", self._headers
                    )
                    self.lists += 1
                await self._watch()
            # A watch that has run its time is renewed at once, or a reading could be taken without it.
            await asyncio.sleep(began + 1 - time.monotonic())

    async def _watch(self) -> None:
        target = watch_from(self.path, self._version, "&allowWatchBookmarks=true&timeoutSeconds=40")
        async with await self._api.open("GET", target, headers=self._headers) as response:
            if response.status != 200:
                self._version = "" if response.status == 410 else self._version
                return
            async for frame in frames(response):
                event = msgspec.json.decode(frame, type=_Event)
                if event.type == "ERROR":
                    self._version = ""
                    return
                self._take(event.type, event.object.metadata)

    def _take(self, event_type: str, about: _Metadata) -> None:
        self.backwards += int(about.resource_version) < int(self._version)
        self._version, self.events = about.resource_version, self.events + 1
        if event_type == "DELETED":
            self.state.pop((about.namespace, about.name), None)
        elif event_type != "BOOKMARK":
            self.state[about.namespace, about.name] = (about.uid, about.labels)
