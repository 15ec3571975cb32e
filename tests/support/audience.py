"""Watchers that must stay open, and see every event, whatever happens to the pool."""

import contextlib
import os

from lab.processes import eventually
from lab.rollout import SLICES_PATH, Rollout
from lab.watchers import Watcher, list_version, watch_from

SIZE = {} if os.environ.get("YURTHUB_TEST_WHOLE_ROLLOUT") else {"large": 2, "small": 5}
QUICK = ("--leader-elect-lease-duration=4s", "--leader-elect-renew-deadline=3s", "--leader-elect-retry-period=500ms")


class Audience:
    """A watch on each hub, and one on the apiserver to hold them to."""

    def __init__(self, rollout, truth, watchers):
        self.rollout, self.truth, self.watchers = rollout, truth, watchers
        self.expected = 0

    async def update(self, count=20):
        await self.rollout.update(count)
        self.expected += count

    async def sees_updates(self):
        await self.update()
        for watcher in (self.truth, *self.watchers):
            await watcher.wait_for(self.expected)
        assert all(watcher.digests == self.truth.digests and not watcher.ended for watcher in self.watchers)


@contextlib.asynccontextmanager
async def audience_of(cluster, namespace, hubs):
    rollout = Rollout(cluster.admin, namespace, **SIZE)
    await rollout.create()
    created = max(
        int(each["metadata"]["resourceVersion"]) for each in (await cluster.admin.read(rollout.path))["items"]
    )

    async def past_the_creations():
        """From an earlier version, the watches would have more events than are expected."""
        latest = max([int(await list_version(hub.api, SLICES_PATH)) for hub in hubs])
        return latest >= created and latest

    target = watch_from(rollout.path, await eventually(past_the_creations, "a hub to have the rollout"))
    async with contextlib.AsyncExitStack() as stack:
        apis = (cluster.admin, *(hub.api for hub in hubs))
        truth, *watchers = [await stack.enter_async_context(Watcher(api, target, keep=False)) for api in apis]
        audience = Audience(rollout, truth, watchers)
        await audience.sees_updates()
        yield audience


def lists_on_the_link(site):
    return sum(len(hub.cloud_requests("list", "endpointslices")) for hub in site.hubs)
