"""What a new leader publishes to a real coordinator."""

from types import SimpleNamespace

from kubewire.runtime.tasks import Signal, TaskOwner
from kubewire.watchcache.cacher import Cacher
from lab.processes import eventually
from poolapi.protocol import FeedState
from tests.coordinator.server import test_writer
from tests.support.mirrors import SHAPE, entry
from yurthub.mirrors.publisher import Publisher

pool = test_writer.pool


async def test_events_are_passed_on_before_the_mirror_is_known_to_have_caught_up_but_the_feed_is_not_live(pool):
    fence, cloud, cacher, tasks = (await test_writer.lead(pool)).fence, object(), Cacher(), TaskOwner()
    cacher.mirror.replace(SHAPE, "one", 10, [entry("x", 4)])
    cacher.mirror.apply("ADDED", entry("y", 11))
    controller = SimpleNamespace(
        name=test_writer.RESOURCE, resource=SHAPE.type.resource, cacher=cacher, changed=Signal()
    )
    vars(controller).update(cloud_source=cloud, proven=True, has_its_narrowing=True, declined=False, problem="")
    controller.reflector = SimpleNamespace(following=cloud, watching=True, live=False)
    publisher = Publisher(controller, SimpleNamespace(client=pool.a, view=await pool.a.view()), fence)

    async def published():
        return await pool.state() == {"x": 4, "y": 11}

    tasks.spawn(publisher.run())
    try:
        await eventually(published, "the event to be published")
        assert publisher.state is FeedState.STARTING
    finally:
        await tasks.close()
