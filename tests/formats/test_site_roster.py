"""The roster of a pool's nodes that an earlier release kept in the offline cache."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import HUB, Key, Kind
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore
from yurthub.overlay.local_pods import LivePods
from yurthub.overlay.pod_reports import PodReportClient
from yurthub.pool.coordinators import Coordinators


@pytest.mark.parametrize(("pool", "others"), [("shop", {"shop-b": False, "shop-c": True}), ("another", {})])
async def test_a_roster_of_format_1(tmp_path, pool, others):
    store = CacheStore(tmp_path, Keyring(None, tmp_path))
    await store.open()
    store.replace(Key(Kind.STATE, HUB, name="site"), Path(__file__).with_name("site-1.json").read_bytes(), 0, {})
    pods = LivePods(Mock(store=store, object_store=ObjectStore(store, "shop-a")), "shop-a")
    site = PodReportClient(SimpleNamespace(node_name="shop-a", nodepool_name=pool), store, pods, Coordinators(2))
    assert {each.node: each.silent for each in site.nodes()} == {"shop-a": False} | others
    await store.close()
