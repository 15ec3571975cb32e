"""The node's credential, in each form that a kubeconfig can hold, and when it changes."""

import pytest

from lab.processes import eventually, free_port
from lab.watchers import Watcher
from tests.cluster.test_access import user_of

WATCH = "/apis/node.k8s.io/v1/runtimeclasses?watch=1&resourceVersion=0"


async def becomes(hub, user):
    async def changed():
        return await user_of(hub.api) == user

    await eventually(changed, f"the hub to act as {user}")


@pytest.fixture(scope="module")
async def token_apiserver(cluster):
    """A second apiserver, which knows two nodes by their tokens."""
    tokens, port = cluster.folder / "tokens.csv", free_port()
    tokens.write_text(
        "first-secret,system:node:first,1,system:nodes\nsecond-secret,system:node:second,2,system:nodes\n"
    )
    apiserver = await cluster.start_apiserver(port, f"--token-auth-file={tokens}")
    yield port
    await apiserver.kill()


@pytest.mark.parametrize("form", ["token", "tokenFile"])
async def test_a_token_is_used_reloaded_and_lent_to_nobody(cluster, site, token_apiserver, form):
    hub = await site.make_hub("a", "--log-level", "debug")
    hub.link.target_port = token_apiserver

    def store(token):
        (hub.folder / "token").write_text(token + "\n")
        cluster.kubeconfig(hub.kubeconfig, hub.link.url, {form: token if form == "token" else "token"})

    store("first-secret")
    await hub.start()
    assert await user_of(hub.api) == "system:node:first"
    assert (await hub.api.read("/api/v1/services"))["items"]
    assert (await hub.api.get("/api/v1/services", {"Authorization": "Bearer wrong"})).status == 401
    store("second-secret")
    await becomes(hub, "system:node:second")
    assert "secret" not in hub.process.log()


async def test_a_rotated_certificate_is_taken_up_without_ending_a_watch(cluster, site):
    hub = await site.make_hub("a")
    current = hub.folder / "kubelet-client-current.pem"

    def rotate(content, number):
        # As kubelet does: certificate and key in one file, behind a link that is swapped.
        (hub.folder / f"{number}.pem").write_bytes(content)
        (hub.folder / "next").symlink_to(f"{number}.pem")
        (hub.folder / "next").replace(current)

    def pem(node):
        identity = cluster.node_identity(node)
        return identity.certificate.read_bytes() + identity.key.read_bytes()

    rotate(pem("before"), 1)
    cluster.kubeconfig(hub.kubeconfig, hub.link.url, {"client-certificate": current.name, "client-key": str(current)})
    await hub.start()
    async with Watcher(hub.api, WATCH) as watcher:
        rotate(b"half a file", 2)
        await eventually(lambda: "keeping the earlier credential" in hub.process.log(), "the broken file to be noticed")
        assert await user_of(hub.api) == "system:node:before"
        assert str(current) in (await hub.command("health")).out

        rotate(pem(hub.name), 3)
        await becomes(hub, f"system:node:{hub.name}")
        await cluster.admin.write("POST", WATCH.partition("?")[0], {"metadata": {"name": site.pool}, "handler": "runc"})
        await watcher.wait_for(1)
        assert not watcher.ended
    assert (await hub.command("health")).code == 0


@pytest.mark.parametrize("wrong", ["authority", "credential"])
async def test_a_credential_of_another_cluster_is_named_by_health(cluster, site, wrong):
    await site.issue_certificates("a")
    foreign, hub = site.pki / "nodes" / site.node_name("a"), await site.make_hub("a")
    if wrong == "authority":
        about = {"certificate-authority": str(foreign / "ca.crt"), "certificate-authority-data": ""}
        cluster.kubeconfig(hub.kubeconfig, hub.link.url, hub.identity.embedded(), about)
    else:
        cluster.kubeconfig(hub.kubeconfig, hub.link.url, {"token": "unknown"})
    await hub.start()
    cause = "its certificate is not trusted" if wrong == "authority" else "refuses the node's credential"

    async def named():
        health = await hub.command("health")
        return health.code == 1 and cause in health.out

    await eventually(named, "health to name the cause")
