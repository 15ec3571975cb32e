"""What is saved of a mirror of Nodes, and of a narrowed one."""

import pytest
from msgspec.structs import replace

from kubewire.api.resources import ENDPOINTS, NODES
from kubewire.mirror import Mirror
from tests.support.mirrors import NODE_SHAPE, SHAPE, entry, node
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.keys import NODE, Key, Kind, name_term
from yurthub.diskcache.mirrors import SavedMirrors
from yurthub.diskcache.store import CacheStore


@pytest.fixture
async def store(tmp_path):
    await (opened := CacheStore(tmp_path / "cache", Keyring(None, tmp_path))).open()
    yield opened
    await opened.close()


async def started(store, resource=NODES, **settings):
    """As a hub that starts on what the store has, however the last one ended."""
    saved, mirror = SavedMirrors(store, lambda _: False, "own"), Mirror()
    return saved, mirror, await saved.resume(resource, mirror, **settings)


def versions(mirror):
    return {each.key: each.version for each in mirror.snapshot().entries()}


async def with_nodes(store):
    saved, mirror, _ = await started(store)
    mirror.replace(NODE_SHAPE, "one", 10, [node("a", 1), node("b", 2), node("own", 3)])
    saved.keep()
    saved.keep()
    await store.save()
    return saved, mirror


async def test_status_reports_are_not_written_nor_is_a_list_that_has_only_those(store):
    saved, mirror = await with_nodes(store)
    for version in range(11, 20):
        mirror.apply("MODIFIED", node("ab"[version % 2], version))
        saved.keep()
    mirror.replace(NODE_SHAPE, "one", 30, [node("a", 21), node("b", 22), node("own", 23)])
    saved.keep()
    assert store.due == 0
    _, loaded, resumable = await started(store)
    assert (loaded.version, versions(loaded), resumable) == (10, {"a": 1, "b": 2, "own": 3}, True)


@pytest.mark.parametrize("change", ["address", "new", "gone"])
async def test_a_real_change_is_written_alone_and_that_copy_is_not_resumed(store, change):
    saved, mirror = await with_nodes(store)
    mirror.apply("MODIFIED", node("a", 11))
    events = {
        "address": ("MODIFIED", node("b", 12, "10.0.0.2")),
        "new": ("ADDED", node("c", 12)),
        "gone": ("DELETED", node("b", 12)),
    }
    mirror.apply(*events[change])
    saved.keep()
    assert store.due == 1
    for _ in range(2):  # a start without the cloud does not make the copy any better
        again, loaded, resumable = await started(store)
        assert (loaded.version, versions(loaded), resumable) == (10, versions(mirror) | {"a": 1}, False)
        assert not loaded.is_contradicted_by(versions(mirror).items())
        again.keep()
        again.stop(loaded)

    store.watched.update(store.collections.keys())
    saved.stop(mirror)
    _, loaded, resumable = await started(store)
    assert (loaded.version, versions(loaded), resumable) == (12, versions(mirror), True)


async def test_the_pool_cannot_make_the_cache_drop_or_doubt_kubelets_node(store):
    saved, mirror = await with_nodes(store)
    own, others = Key(Kind.LIST, NODE, str(NODES), selectors=(name_term("own"),)), Key(Kind.LIST, "flannel", str(NODES))
    for key in (own, others):
        store.replace(key, b"", 10, {})
    mirror.replace(NODE_SHAPE, "another", 10**9, [node("own", 10**9)])
    saved.keep()
    assert (own in store.collections, others in store.collections, saved.version_of(NODES, "own")) == (True, False, 0)


async def test_a_narrowed_copy_is_never_loaded_as_the_whole(store):
    saved, mirror, _ = await started(store, ENDPOINTS, narrowed=True)
    mirror.replace(replace(SHAPE, type=replace(SHAPE.type, narrowing="ab12")), "one", 10, [entry("a", 1)])
    saved.stop(mirror)
    assert [saved.version(ENDPOINTS, narrowed=each) for each in (False, True)] == [0, 10]
    assert (await started(store, ENDPOINTS))[1].shape is None
    assert (await started(store, ENDPOINTS, narrowed=True))[1].shape == mirror.shape
