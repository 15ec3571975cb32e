"""When a mirror counts as caught up, on virtual time."""

import asyncio
import json

import pytest

from kubewire.api.resources import ENDPOINTS
from kubewire.client.messages import Response
from kubewire.reflector.reflector import Reflector, SourcePosition
from kubewire.runtime.tasks import TaskOwner
from tests.support.mirrors import SHAPE, filled
from tests.support.virtual_time import run_on_virtual_time


class SlowWatch(Response):
    def __init__(self, pieces):
        super().__init__(200, [(b"content-type", b"application/json")])
        self._pieces = pieces

    def close(self):
        pass

    async def _read(self):
        return await self._pieces.get()


class Source:
    """It is at version 20, and sends only what the test gives it."""

    crosses_link = True

    def __init__(self):
        self.pieces = asyncio.Queue()

    async def locate(self, mirror):
        return SourcePosition(SHAPE.type, mirror.epoch, 20)

    async def can_resume(self, _mirror, _selection):
        return True

    async def get(self, *_request):
        return SlowWatch(self.pieces)

    def send(self, event_type, version):
        metadata = {"namespace": "ns", "name": f"at-{version}", "resourceVersion": str(version)}
        event = {"type": event_type, "object": {"kind": "Endpoints", "apiVersion": "v1", "metadata": metadata}}
        self.pieces.put_nowait(json.dumps(event).encode() + b"\n")


@pytest.mark.parametrize("evidence", ["ADDED", "BOOKMARK"])
def test_a_silence_in_the_middle_of_a_replay_is_not_taken_for_its_end(evidence):
    async def states():
        reflector, source, tasks, seen = Reflector(ENDPOINTS, filled(10)), Source(), TaskOwner(), []
        tasks.spawn(reflector.follow(source))
        for event_type, version in (("ADDED", 12), (evidence, 20)):
            await asyncio.sleep(30)
            seen.append((reflector.mirror.version, reflector.live))
            source.send(event_type, version)
        await asyncio.sleep(0.01)
        seen.append((reflector.mirror.version, reflector.live))
        await tasks.close()
        return seen

    assert run_on_virtual_time(states()) == [(10, False), (12, False), (20, True)]
