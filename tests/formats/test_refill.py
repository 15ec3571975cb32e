"""The entries that a restore has dropped are fetched again, also by a hub that has restarted since."""

import asyncio
from collections import Counter
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock, Mock

from kubewire.errors import ApiError, LinkError
from tests.support.virtual_time import run_on_virtual_time
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.refill import Refiller
from yurthub.diskcache.store import CacheStore
from yurthub.request.caller import NODE

KEY = Key(Kind.STATE, HUB, name="refill")
METRICS, CSI_NODE = "/apis/metrics.k8s.io/v1beta1", "/apis/storage.k8s.io/v1/csinodes/till-1"
PODS = "/api/v1/pods?fieldSelector=spec.nodeName%3Dtill-1"


def test_format_1_against_a_cloud_that_is_starting_has_a_broken_api_and_goes_away(tmp_path):
    asked = Counter()
    refusals = {
        METRICS: [ApiError(503, "ServiceUnavailable", "")] * 100,
        CSI_NODE: [LinkError("it fell"), ApiError(403, "Forbidden", "")],
    }

    async def ask(target, _accept):
        asked[target] += 1
        if refusals.get(target):
            raise refusals[target].pop(0)
        return MagicMock()

    async def problem_after_a_start(store):
        recorder = Mock(tap=lambda *_, **__: lambda _chunks: MagicMock(), settled=AsyncMock())
        refiller = Refiller(
            store, Mock(), recorder, Mock(owner=lambda _: "node"), Mock(as_caller=lambda _: Mock(get=ask))
        )
        refiller.load()
        for _ in range(20):
            refiller.heard_from(NODE)
        await asyncio.sleep(3600)
        await refiller.close()
        return refiller.problem

    async def two_starts():
        store = CacheStore(tmp_path, Keyring(None, tmp_path))
        store.replace(KEY, (Path(__file__).parent / "refill-1.json").read_bytes(), 0, {})
        return await problem_after_a_start(store), await problem_after_a_start(store), KEY in store.collections

    first, second, still_stored = run_on_virtual_time(two_starts())
    assert ("was restored" in first, second, still_stored) == (True, "", False)
    assert asked == {PODS: 1, "/version": 1, CSI_NODE: 3, METRICS: 6}
