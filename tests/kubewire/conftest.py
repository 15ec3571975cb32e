import pytest

from kubewire.api.options import parse_options
from kubewire.api.request_info import parse_request
from kubewire.server.listener import listen
from kubewire.watchcache.cacher import Cacher
from kubewire.watchcache.query import Query
from lab.api import Api
from lab.processes import free_port
from tests.support.mirrors import SHAPE, entry


@pytest.fixture
def cacher():
    made = Cacher(bookmark_interval=0.05)
    made.mirror.replace(SHAPE, "one", 10, [entry("a", 5)])
    return made


@pytest.fixture
async def api(cacher, no_leaked_tasks):
    async def handle(request):
        parsed = parse_request(request.method, request.raw_path)
        return await cacher.serve(request, Query(parsed, parse_options(parsed), request.headers["Accept"]))

    client = Api(f"http://127.0.0.1:{(port := free_port())}")
    async with listen(handle, "127.0.0.1", port, flag="--port", on_stop=cacher.close):
        yield client
        await client.close()
