"""Joining and the TLS port, in a cluster like kubeadm's that has no manager."""

import os
import shutil
from datetime import timedelta

import aiohttp
import pytest
from cryptography import x509

from coordinator.certs import init_pool
from lab.joining import invite
from lab.node.lifecycle import move_beside
from lab.node.machine import Machine
from lab.processes import eventually
from tests.cluster.test_access import user_of
from tests.support.accounts import EVERYTHING, make_account
from tests.support.certificates import (
    PODS_ADDRESS,
    approve_by_hand,
    has_problem,
    is_healthy,
    pods_port_flags,
    requests_of,
    status_when,
    tls_client,
)
from tests.support.needs import need_real_node

SERVICES = "/api/v1/services"
WRONG_TOKEN = "abcdef.0123456789abcdef"


@pytest.fixture(scope="module")
def cluster(kubeadm_cluster):
    return kubeadm_cluster


async def test_a_hub_joins_by_token_and_serves_pods_and_kubelet_also_after_an_offline_restart(cluster, site):
    invitation, secure = await invite(cluster), pods_port_flags()
    hub = await site.add_hub("a", *secure, "--log-level=debug", "--node-users=", join=invitation.flags)
    await status_when(hub, lambda status: "waits to be approved" in status["podsPort"]["reason"], "the request")
    await is_healthy(hub)
    assert (await hub.management.call("POST", "/v1/token", {"jointoken": WRONG_TOKEN})).status == 403
    await hub.process.stop()
    hub.process.command += ["--node-users", os.geteuid()]
    await hub.start()
    await approve_by_hand(hub, "serving")
    status = await status_when(hub, lambda status: status["podsPort"]["serving"], "the pods' port")
    assert not status["podsPort"]["kubernetesServiceNames"]
    assert [len(await requests_of(hub, kind)) for kind in ("node", "serving")] == [1, 1]
    for kind in ("node", "serving", "ca"):
        assert await hub.management.metric("yurthub_certificate_expiry_timestamp_seconds", certificate=kind) > 1e9

    own, account = hub.folder / "pki" / "kubelet", await make_account(cluster, "default", site.pool, EVERYTHING)
    pod = tls_client(site, PODS_ADDRESS, secure[-1], cluster.ca_file)
    kubelet = tls_client(site, "127.0.0.1", secure[-1], own / "ca.crt", own / "tls.crt", own / "tls.key")
    assert await user_of(kubelet) == await user_of(hub.api) == f"system:node:{hub.name}"
    assert await user_of(pod, account.headers) == await user_of(kubelet, account.headers) == account.user
    for anonymous in (pod, tls_client(site, "127.0.0.1", secure[-1], own / "ca.crt")):
        assert "system:anonymous" in (await anonymous.get(SERVICES)).json["message"]
    for pair in ((hub.identity.certificate, hub.identity.key), (own / "hub.pem", None)):
        other = tls_client(site, PODS_ADDRESS, secure[-1], cluster.ca_file, *pair)
        assert (await other.get(SERVICES, account.headers)).status == 401
    await site.issue_certificates("a")
    foreign = site.pki / "coordinator"
    with pytest.raises(aiohttp.ClientError):
        await tls_client(site, PODS_ADDRESS, secure[-1], cluster.ca_file, foreign / "tls.crt", foreign / "tls.key").get(
            "/"
        )

    online = [
        (await pod.get(SERVICES, account.headers)).checked().json["items"],
        (await kubelet.read(SERVICES))["items"],
    ]
    await hub.process.stop()
    await hub.link.cut()
    await hub.start()
    assert [(await pod.get(SERVICES, account.headers)).json["items"], (await kubelet.read(SERVICES))["items"]] == online
    assert invitation.token[7:] not in hub.process.log()
    assert {path.stat().st_mode & 0o777 for path in hub.folder.glob("pki/*.pem")} == {0o600}


async def test_a_wrong_ca_hash_stops_the_join_and_the_token_is_never_sent(cluster, site):
    invitation = await invite(cluster)
    hub = await site.make_hub("a", join=[*invitation.flags[:-1], "sha256:" + "0" * 64])
    await hub.process.start(wait=False)
    status = await has_problem(hub, f"the cluster's CA is {invitation.ca_hash}, which is not")
    assert (status["health"], await hub.is_ready(), (await hub.api.get(SERVICES)).status) == ("not serving", False, 503)
    agents = {each.agent for each in cluster.audited() if each.user == f"system:bootstrap:{invitation.token[:6]}"}
    assert not [agent for agent in agents if "yurthub" in agent]
    assert not (hub.folder / "pki" / "ca.crt").exists()


async def test_a_dead_token_is_named_and_can_be_replaced_while_the_hub_runs(cluster, site):
    invitation = await invite(cluster)
    hub = await site.make_hub("a", join=["--join-token", WRONG_TOKEN, *invitation.flags[2:]])
    await hub.process.start(wait=False)
    await has_problem(hub, "the join token: it is wrong or has expired")
    for body, code in (({"jointoken": "hunter2"}, 400), ({}, 400), (b"[" * 3000, 400), (b" " * 5000, 413)):
        reply = await hub.management.call("POST", "/v1/token", body)
        assert (reply.status, b"hunter2" in reply.body) == (code, False)
    await hub.management.call("PUT", "/v1/token", {"jointoken": invitation.token})
    await is_healthy(hub)
    assert await user_of(hub.api) == f"system:node:{hub.name}"


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Attribute's length")
@pytest.mark.parametrize(
    "way", ["token file", "systemd credential", "bootstrap token", "bootstrap certificate", "signed"]
)
async def test_each_way_to_join_gives_a_certificate_that_outlasts_it(cluster, site, tmp_path, way):
    invitation, given = await invite(cluster), tmp_path / "yurthub-join-token"
    given.write_text(invitation.token + "\r\n", "utf-8-sig")
    flags = {
        "token file": ["--join-token-file", given, *invitation.flags[2:]],
        "systemd credential": invitation.flags[2:],
        "signed": ["--join-token-file", given, "--discovery-token-unsafe-skip-ca-verification"],
    }.get(way, ["--bootstrap-file", given])
    env = {"CREDENTIALS_DIRECTORY": str(tmp_path)} if way == "systemd credential" else {}
    hub = await site.make_hub("a-" + "long" * 14, join=flags, env=env)
    if way.startswith("bootstrap"):
        cluster.kubeconfig(
            given, hub.link.url, {"token": invitation.token} if "token" in way else hub.identity.embedded()
        )
        hub.process.command[1:3] = []
    await hub.start()
    await eventually((hub.folder / "pki" / "node.pem").exists, "a certificate of its own")
    await hub.process.stop()
    given.unlink()
    await hub.start()
    await is_healthy(hub)
    assert (await user_of(hub.api), len(await requests_of(hub, "node"))) == (f"system:node:{hub.name}", 1)


@pytest.mark.long
async def test_with_no_hash_a_ca_that_is_not_signed_with_the_token_is_refused(cluster, site):
    forged = (await invite(cluster)).token[:7] + "0" * 16
    hub = await site.make_hub("a", join=["--join-token", forged, "--discovery-token-unsafe-skip-ca-verification"])
    await hub.process.start(wait=False)
    await has_problem(hub, "cluster-info is not signed with the join token")


async def test_a_cloned_disk_is_neither_served_nor_used_as_the_other_node(cluster, site):
    invitation = await invite(cluster)
    original, clone = await site.add_hub("a", join=invitation.flags), await site.make_hub("b", join=invitation.flags)
    await is_healthy(original)
    await original.api.read(SERVICES)
    await original.process.stop()
    for folder in ("pki", "cache"):
        shutil.copytree(original.folder / folder, clone.folder / folder, ignore=shutil.ignore_patterns("*.sock"))
    await clone.link.cut()
    await clone.process.start(wait=False)
    await has_problem(clone, f"the certificate on its disk is that of node {original.name}")
    assert (await clone.api.get(SERVICES)).status == 503
    assert (clone.folder / "cache" / "set-aside" / "access.db").exists()
    await clone.link.restore()
    await is_healthy(clone)
    assert await user_of(clone.api) == f"system:node:{clone.name}"


@pytest.mark.long
async def test_a_hub_with_only_a_kubeconfig_stays_healthy_when_its_tls_port_cannot_be_had(cluster, site):
    """The port is taken on loopback, and the node has IPv6 turned off."""
    need_real_node()
    hub = await site.make_hub("a", "--enable-dummy-if", "--dummy-if-ip", "fd00::2:1")
    hub.process.command += ["--proxy-secure-port", hub.proxy_port]
    machine = Machine(site.folder / "machine", hub.name)
    site.on_close(machine.halt)
    await machine.boot({})
    (
        await machine.run("sh", "-c", "ip link set lo up && echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6")
    ).checked()
    await move_beside(site, machine, hub)
    await hub.start()
    await approve_by_hand(hub, "serving")
    status = await status_when(hub, lambda now: "hub-dummy0" in now["podsPort"]["reason"], "the cause")
    assert (status["health"], status["podsPort"]["serving"]) == ("healthy", False)
    assert "Address already in use" in status["podsPort"]["kubelet"]["reason"]


@pytest.mark.long
async def test_certificates_that_were_copied_may_expire_and_be_renewed_while_the_hub_serves(cluster, site):
    await site.issue_certificates("a")
    await site.start_coordinator()
    hub = await site.add_hub("a", pooled=True)
    await is_healthy(hub)
    held = (await hub.api.read(SERVICES))["items"]
    await hub.process.stop()
    good = hub.kubeconfig.read_text()
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{hub.name},O=system:nodes")
    (hub.folder / "old.pem").write_bytes(
        b"".join(cluster.authority.issue(subject, [], -timedelta(hours=1), serves=False))
    )
    cluster.kubeconfig(hub.kubeconfig, hub.link.url, {"client-certificate": "old.pem", "client-key": "old.pem"})
    shutil.rmtree(site.pki / "nodes")
    list(init_pool(site.pki, site.pool, [], [hub.name], -timedelta(hours=1)))

    await hub.start()
    for kind in ("node", "pool"):
        await has_problem(hub, f"the {kind} certificate expired at")
    assert (await hub.api.read(SERVICES))["items"] == held
    hub.kubeconfig.write_text(good)
    await site.issue_certificates("a")
    await is_healthy(hub)
