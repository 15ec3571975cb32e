"""What a hub does not load. Each costs a megabyte or more on every node."""

import sys

from lab.processes import run

PROGRAM = """
import os, sys
import yurthub.cli.main
from kubewire.runtime.footprint import import_aiohttp_as_server
import_aiohttp_as_server()
import yurthub.daemon
print(*sys.modules)
print(os.environ["SSL_CERT_FILE"])
"""


async def test_the_daemon_loads_only_what_every_hub_needs():
    outcome = await run(sys.executable, "-c", PROGRAM, env={"SSL_CERT_FILE": "/the/operators.pem"})
    modules, authorities = outcome.checked().splitlines()
    assert "yurthub.proxy.handler" in modules.split()
    unwanted = {"aiohttp.web", "prometheus_client", "python_socks", "re2", "zstandard", "coordinator.server.daemon"}
    unwanted |= {"google.protobuf.descriptor_pb2", "yurthub.site.events.backlog", "yurthub.site.events.journal"}
    unwanted |= {"yurthub.witness", "poolapi.absences", "yurthub.site.leases.server", "jsonpatch"}
    unwanted |= {"yurthub.tunnel.client", "poolapi.tunnel.connection", "yurthub.images"}
    assert not unwanted.intersection(modules.split())
    assert authorities == "/the/operators.pem"
