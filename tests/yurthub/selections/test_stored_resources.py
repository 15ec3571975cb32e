from types import SimpleNamespace

import msgspec

from kubewire.api.resources import Resource
from kubewire.errors import unavailable
from yurthub.selections.stored_resources import StoredResources


async def test_only_what_discovery_shows_to_be_in_etcd_is_shared():
    asked = []

    async def call_as(model, _method, path, **_):
        asked.append(path)
        if "broken" in path:
            raise unavailable("its server is down")
        return msgspec.convert({"resources": [{"name": "kept", "storageVersionHash": "a"}, {"name": "made"}]}, model)

    stored = StoredResources(SimpleNamespace(call_as=call_as))
    names = ["/v1/pods", "a.io/v1/kept", "a.io/v1/made", "a.io/v1/absent", "broken.io/v1/kept", "broken.io/v1/kept"]
    assert [await stored.has(Resource.parse(each)) for each in names] == [True, True, False, False, False, False]
    assert asked == ["/apis/a.io/v1", "/apis/broken.io/v1"]
