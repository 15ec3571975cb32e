"""The cache's record of which cluster it is of."""

from pathlib import Path
from unittest.mock import Mock

from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.restores import RestoreDetector
from yurthub.diskcache.store import CacheStore


async def test_format_1(tmp_path):
    store = CacheStore(tmp_path, Keyring(None, tmp_path))
    store.replace(Key(Kind.STATE, HUB, name="cluster"), (Path(__file__).parent / "cluster-1.json").read_bytes(), 0, {})
    detector = RestoreDetector(Mock(), Mock(), Mock(store=store), None)
    assert (detector._record.uid, detector._record.floor) == ("5d0c1a52-8f0b-4f0e-9d57-6c1b7d3a2e10", 212)
    store.clock = 3725
    assert detector.stale_up_to == 4711
    store.clock = 3726
    assert detector.stale_up_to == 0
