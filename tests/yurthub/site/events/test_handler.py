from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from kubewire.api.request_info import parse_request
from tests.support.events import core_events
from yurthub.diskcache.keys import NODE
from yurthub.request.caller import Caller
from yurthub.site.events.handler import FORBIDDEN_SECONDS, OfflineEvents


async def test_a_403_from_long_before_the_outage_does_not_keep_events_out(tmp_path, monkeypatch):
    settings = SimpleNamespace(disk_cache_path=tmp_path, working_mode="edge", event_journal_size=2**20)
    cache = Mock(**{"store.clock": 5.0, "tokens.owner.return_value": NODE})
    events = OfflineEvents(settings, cache, Mock(), Mock(), Mock())
    monkeypatch.setattr(events, "_begun", lambda: Mock(take=AsyncMock(return_value="kept")))
    post = SimpleNamespace(caller=Caller(is_node=True), info=parse_request("POST", core_events("shop")))
    await events.record(post, 403)
    assert await events.replay(post) is None
    cache.store.clock += FORBIDDEN_SECONDS
    assert await events.replay(post) == "kept"
