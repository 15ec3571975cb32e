"""The entries of the offline cache that record writes and unknown paths still mean what they did."""

from types import SimpleNamespace

import pytest
from aiohttp.test_utils import make_mocked_request

from kubewire.api.request_info import parse_request
from kubewire.errors import ApiError
from lab.api import JSON
from tests.formats.test_released_formats import restore
from tests.support.offline import TABLE
from yurthub.cli.main import daemon_parser
from yurthub.config import load_settings
from yurthub.diskcache.cache import DiskCache
from yurthub.request.caller import NODE
from yurthub.request.context import RequestContext

MAPS = "/api/v1/namespaces/default/configmaps"


async def test_a_patch_a_deletion_and_a_404_in_a_cache_of_format_1(tmp_path):
    """The node listed two ConfigMaps in JSON and as a Table, and then patched one and deleted the other."""
    restore("cache-1-writes.sql", tmp_path / "cache.db")
    flags = f"--kubeconfig=none --node-name=pool1-a --root-dir={tmp_path} --disk-cache-path={tmp_path}"
    cache = DiskCache(load_settings(daemon_parser(), flags.split()), SimpleNamespace(time_last_heard=0), None)
    await cache.start()

    async def answer(target, accept=JSON):
        request = make_mocked_request("GET", target, {"Accept": accept})
        return await cache.answer(RequestContext(request, parse_request("GET", target), [], NODE))

    listed = b"".join([chunk async for chunk in (await answer(MAPS)).chunks])
    assert (b'"a":"new"' in listed, b'"a":"old"' in listed) == (True, False)
    assert await answer(MAPS, TABLE) is None
    assert (await answer("/apis/absent.example.com/v1")).status == 404
    with pytest.raises(ApiError, match="not found"):
        await answer(f"{MAPS}/deleted")
    await cache.close()
