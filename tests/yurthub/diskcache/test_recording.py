"""A reply that the cache has no room for must not leave its predecessor to be served."""

import json
from unittest.mock import Mock

from kubewire.api.negotiation import Encoding
from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from yurthub.diskcache import recording
from yurthub.diskcache.cache_request import CacheRequest
from yurthub.diskcache.documents import DocumentCache
from yurthub.diskcache.encryption import Keyring
from yurthub.diskcache.object_store import ObjectStore
from yurthub.diskcache.store import CacheStore


async def test_a_reply_that_is_crowded_out_drops_its_earlier_copy(tmp_path, monkeypatch):
    store = CacheStore(tmp_path, Keyring(None, tmp_path))
    recorder = recording.ReplyRecorder(store, object_store := ObjectStore(store, "a"), DocumentCache(store), 10**6)
    api = parse_request("GET", "/api/v1/namespaces/ns/configmaps/map")
    read = CacheRequest("a pod", api, parse_options(api), "application/json")

    async def passes(version):
        metadata = {"namespace": "ns", "name": "map", "resourceVersion": str(version)}
        body = json.dumps({"kind": "ConfigMap", "apiVersion": "v1", "metadata": metadata}).encode()

        async def chunks():
            yield body[:20]
            yield body[20:]

        tap = recorder.tap(read, Mock(encoding=Encoding.JSON), gzipped=False)
        assert b"".join([each async for each in tap(chunks())]) == body
        await recorder.settled()

    await passes(1)
    assert object_store.find(read).collection.version == 1
    monkeypatch.setattr(recording, "LARGEST_REPLY", 10)
    await passes(2)
    assert object_store.find(read) is None
    await recorder.close()
