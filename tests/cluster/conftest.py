"""These tests run real hubs and coordinators against a real etcd and kube-apiserver."""

import asyncio
import contextlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

from lab.cluster import start_cluster
from lab.joining import prepare_like_kubeadm, start_signers
from lab.node import start_node
from lab.rollout import slices_in
from lab.site import product_logs, start_site
from tests.support.accounts import EVERYTHING, make_account
from tests.support.needs import etcd_binary, need_program, need_real_node

_numbers = itertools.count(1)


@pytest.fixture(scope="session")
async def cluster(tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
async def own_cluster(tmp_path, request):
    """For a test that restarts the apiserver or counts all that it does. An indirect parameter names its etcd."""
    etcd = etcd_binary(request.param) if hasattr(request, "param") else None
    async with start_cluster(tmp_path, etcd=etcd) as running:
        yield running


@pytest.fixture(scope="module")
async def kubeadm_cluster(tmp_path_factory):
    """The module's own, which hubs can join by a token."""
    async with start_cluster(tmp_path_factory.mktemp("kubeadm")) as running:
        await start_signers(running)
        await prepare_like_kubeadm(running)
        yield running


@contextlib.asynccontextmanager
async def checked_site(cluster, *, defaults=False, **settings):
    """A site whose programs must not have logged a bug by the end.

    Tests share a cluster by each reading its own namespace. Unless the hubs have their `defaults`, such a read starts
    a mirror, as kube-proxy would have done on a real node.
    """
    async with start_site(cluster, f"pool{next(_numbers)}", **settings) as site:
        site.hub_flags = () if defaults else ("--selective-reads=mirror",)
        yield site
        logs = {path: path.read_text() for path in product_logs(site.folder)}
    for path, log in logs.items():
        print(f"--- {path}\n{log[-4000:]}")
    assert not [path for path, log in logs.items() if "Traceback" in log]


@pytest.fixture
async def site(cluster):
    async with checked_site(cluster) as running:
        yield running


@pytest.fixture
async def default_site(cluster):
    async with checked_site(cluster, defaults=True) as running:
        yield running


@pytest.fixture
async def own_site(own_cluster):
    async with checked_site(own_cluster) as running:
        yield running


@pytest.fixture(scope="module")
async def shared_site(cluster):
    async with checked_site(cluster) as running:
        yield running


@pytest.fixture(scope="module")
async def follower(shared_site):
    """Shared by a module's tests, which must leave it running."""
    return (await shared_site.start_pool("ab", "--log-level", "debug"))[1]


@pytest.fixture(scope="module")
async def node_site(tmp_path_factory):
    """For real nodes, in a cluster of the module's own that has controllers."""
    need_real_node()
    async with start_cluster(tmp_path_factory.mktemp("nodes")) as own, checked_site(own, defaults=True) as running:
        await own.start_controllers()
        yield running


@pytest.fixture(scope="module")
async def node(node_site):
    """Shared by a module's tests, which must leave it on."""
    return await start_node(node_site, "a")


@pytest.fixture
async def namespace(cluster):
    name = await cluster.create_namespace(f"test-{next(_numbers)}")
    yield name
    await cluster.admin.write("DELETE", slices_in(name))
    for held in (await cluster.admin.read(slices_in(name)))["items"]:
        target = f"{slices_in(name)}/{held['metadata']['name']}"
        await cluster.admin.write("PATCH", target, {"metadata": {"finalizers": None}})


@pytest.fixture(scope="session")
async def admin_account(cluster):
    return await make_account(cluster, "default", "admin", EVERYTHING)


@pytest.fixture(scope="session")
async def informers(tmp_path_factory):
    binary = tmp_path_factory.mktemp("clientgo") / "clientgo"
    source, steps = (
        Path(__file__).parent.parent / "clientgo",
        [("build", "-mod=mod", "-buildvcs=false", "-o", binary, ".")],
    )
    if version := os.environ.get("YURTHUB_TEST_CLIENT_GO"):
        source = shutil.copytree(source, binary.with_name("source"))
        steps.insert(0, ("get", *(f"k8s.io/{each}@{version}" for each in ("api", "apimachinery", "client-go"))))
    # Unlike everything else here it may need the machine's proxy, to fetch its modules.
    for step in steps:
        assert await (await asyncio.create_subprocess_exec(need_program("go"), *step, cwd=source)).wait() == 0
    return binary
