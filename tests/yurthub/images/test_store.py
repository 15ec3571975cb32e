"""The store under a disk that fills up."""

import os
from types import SimpleNamespace

import pytest

from yurthub.images.names import digest_of
from yurthub.images.store import BlobStore, file_in

USED, UNUSED, NEW = (digest_of(bytes(each)) for each in range(3))


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Of 1,000 bytes, of which others have taken `taken`."""
    found = SimpleNamespace(taken=0)

    def statvfs(_):
        own = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
        return SimpleNamespace(f_frsize=1, f_blocks=1000, f_bavail=1000 - found.taken - own)

    monkeypatch.setattr(os, "statvfs", statvfs)
    return found


@pytest.fixture
async def store(disk, tmp_path):
    async def in_use():
        return {USED}

    (tmp_path / "blobs").mkdir()
    for each in (USED, UNUSED):
        file_in(tmp_path / "blobs", each).write_bytes(bytes(100))
    made = BlobStore(tmp_path, SimpleNamespace(image_store_size=300, image_store_min_free=20), None, in_use)
    await made.open()
    return made


def held(folder):
    return {f"sha256:{each.name}" for each in (folder / "blobs").iterdir()}


async def test_it_gives_way_to_others_and_at_last_ends_its_downloads(store, disk, tmp_path):
    assert await store.reserve(NEW, 50, at_any_cost=False)
    for disk.taken, left, goes_on in ((550, {USED, UNUSED}, True), (600, {USED}, True), (760, set(), False)):
        assert (await store.trim(), held(tmp_path)) == (goes_on, left)


async def test_nothing_is_dropped_for_a_layer_that_would_not_fit_or_may_not_cost_a_used_one(store, tmp_path):
    assert (await store.reserve(NEW, 250, at_any_cost=False), store.problem) == (False, "")
    assert (await store.reserve(NEW, 301, at_any_cost=True), "want of room" in store.problem) == (False, True)
    assert held(tmp_path) == {USED, UNUSED}
    assert await store.reserve(NEW, 250, at_any_cost=True)
    assert (held(tmp_path), store.size) == (set(), 250)
