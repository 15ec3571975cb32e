"""These tests run on lab machines that boot systemd, in namespaces of their own."""

import pytest

import lab.host
from lab.cluster import start_cluster
from lab.joining import prepare_like_kubeadm, start_signers
from lab.site import start_site
from tests.support.needs import need


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    lacking = lab.host.missing()
    need(not lacking, "; ".join(lacking))
    async with start_cluster(tmp_path_factory.mktemp("hosts")) as cluster, start_site(cluster, "shop") as running:
        await prepare_like_kubeadm(cluster)
        await start_signers(cluster)
        yield running
