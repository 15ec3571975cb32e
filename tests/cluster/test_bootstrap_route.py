"""A hub that joined through the proxy in its bootstrap file."""

import pytest

from lab.cluster import start_cluster
from lab.joining import invite, prepare_like_kubeadm, start_signers
from lab.processes import eventually, free_port
from tests.cluster.conftest import checked_site
from tests.cluster.test_http_proxy import PASSWORD, tinyproxy  # noqa: F401
from tests.support.certificates import is_healthy

pytestmark = pytest.mark.long


@pytest.fixture
async def site(tmp_path):
    async with start_cluster(tmp_path) as cluster, checked_site(cluster) as running:
        await prepare_like_kubeadm(cluster)
        await start_signers(cluster)
        yield running


async def test_the_proxy_and_the_server_name_outlast_the_file(site, tinyproxy):  # noqa: F811
    given = site.folder / "bootstrap"
    hub = await site.make_hub("a", join=["--bootstrap-file", given])
    hub.process.command[1:3] = []  # --server-addr
    # The apiserver's certificate lacks this spelling of the address.
    server, token = f"https://127.1:{hub.link.port}", {"token": (await invite(site.cluster)).token}

    def write(proxy):
        site.cluster.kubeconfig(given, server, token, {"tls-server-name": "localhost", "proxy-url": proxy})

    write(tinyproxy.url)
    await hub.start()
    await is_healthy(hub)
    kept = hub.folder / "pki" / "route.json"
    assert kept.stat().st_mode & 0o777 == 0o600

    await hub.process.stop()
    given.unlink()
    before = len(tinyproxy.tunnels())
    await hub.start()
    await hub.api.read("/api/v1/services")
    await is_healthy(hub)
    assert len(tinyproxy.tunnels()) > before
    assert PASSWORD not in hub.process.log()

    write(f"http://127.0.0.1:{(port := free_port())}")
    await eventually(lambda: f'"port":{port}' in kept.read_text(), "a new file's proxy to be kept")
