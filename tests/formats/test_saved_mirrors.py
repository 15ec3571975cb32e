"""A narrowed mirror, and one of Nodes that is ahead of its version, still mean what they did."""

from kubewire.api.resources import ENDPOINTS, NODES
from kubewire.mirror import Mirror
from tests.formats.test_released_formats import restore
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.store import CacheStore


async def test_mirrors_in_a_cache_of_format_1(tmp_path):
    restore("cache-1-mirrors.sql", tmp_path / "cache.db")
    await (store := CacheStore(tmp_path, Keyring(None, tmp_path))).open()
    saved = SavedMirrors(store, lambda _: False, "a")
    assert [saved.version(ENDPOINTS, narrowed=each) for each in (False, True)] == [0, 10]
    assert await saved.resume(ENDPOINTS, endpoints := Mirror(), narrowed=True)
    assert endpoints.shape.type.narrowing == "ab12"
    assert not await saved.resume(NODES, nodes := Mirror())
    assert (nodes.version, nodes.get("a").version) == (10, 11)
    await store.close()
