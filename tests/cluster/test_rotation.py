"""Certificates that end, and CAs that change."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from kubewire.pki.authority import Authority
from kubewire.pki.pem import Pem, key_pem
from lab.joining import start_signers
from lab.manager import invite_to, register
from lab.processes import eventually
from lab.rollout import slices_in
from lab.watchers import Watcher, list_version, watch_from
from poolapi.contract import CSRS
from tests.cluster.conftest import checked_site
from tests.cluster.test_access import user_of
from tests.support.accounts import EVERYTHING, make_account
from tests.support.certificates import (
    PODS_ADDRESS,
    has_problem,
    is_healthy,
    pods_port_flags,
    requests_of,
    status_when,
    tls_client,
)
from tests.support.managed import CoordinatorPod, join_pool, managed_cluster
from tests.support.objects import small_slice

EXPIRY = "yurthub_certificate_expiry_timestamp_seconds"
CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
pytestmark = pytest.mark.long


@pytest.mark.timeout(1200)
async def test_rotation_of_ten_minute_certificates_under_load_loses_no_event(tmp_path):
    values = {"pools": {"certificateLifetime": "10m"}, "podsPort": {"addresses": [PODS_ADDRESS]}}
    async with managed_cluster(tmp_path, values) as cluster, checked_site(cluster) as site, AsyncExitStack() as stack:
        secure = pods_port_flags()
        hubs = [await join_pool(site, "a", *secure, "--certificate-lifetime=10m")]
        hubs.append(await join_pool(site, "b", "--certificate-lifetime=10m"))
        coordinator = await CoordinatorPod(site, "127.0.0.3").start()
        leader = await site.leader()
        await status_when(hubs[0], lambda status: status["podsPort"]["serving"], "the pods' port")
        kinds = [(hubs[0], "serving"), *((hub, kind) for hub in hubs for kind in ("node", "pool"))]
        ends = [await hub.management.metric(EXPIRY, certificate=kind) for hub, kind in kinds]
        assert max(ends) < time.time() + 601

        token = (await make_account(cluster, "default", "reader", EVERYTHING)).headers
        pod, slices = tls_client(site, PODS_ADDRESS, secure[-1], cluster.ca_file), slices_in("default")
        await cluster.admin.write("POST", slices, small_slice("busy"))
        await cluster.admin.write("POST", CLASSES, {"metadata": {"name": "busy"}, "handler": "runc"})
        readers = [(cluster.admin, None), (pod, token), *((hub.api, None) for hub in hubs)]
        watchers = {slices: [], CLASSES: []}  # one that is mirrored, and one that is passed on
        for path, found in watchers.items():
            for api, headers in readers:
                target = watch_from(path, await list_version(hubs[0].api if headers else api, path))
                found.append(await stack.enter_async_context(Watcher(api, target, headers=headers, keep=False)))

        writes = 0
        while time.time() < max(ends) + 20:
            writes += 1
            assert not [each for found in watchers.values() for each in found if each.ended]
            for path in watchers:
                await cluster.admin.write("PATCH", f"{path}/busy", {"metadata": {"labels": {"n": str(writes)}}})
            (await pod.get(f"{CLASSES}/busy", token | {"Connection": "close"})).checked()
            await hubs[writes % 2].api.read(f"{CLASSES}/busy")
            await asyncio.sleep(0.05)

        for truth, *others in watchers.values():
            for watcher in (truth, *others):
                await watcher.wait_for(writes)
                assert (watcher.digests == truth.digests, watcher.ended) == (True, False)
        renewals = [len(await requests_of(hub, kind)) - 1 for hub, kind in kinds]
        print(f"{2 * writes} events to each of {len(readers) - 1} clients; renewals: {renewals}")
        assert renewals == [2] * len(kinds)
        assert "took up a changed certificate" in coordinator.process.log()
        assert await site.leader() is leader
        for hub in hubs:
            await is_healthy(hub)
            assert "the coordinator cannot be used" not in hub.process.log().partition("joined the pool")[2]


@pytest.fixture(scope="module")
async def brief(tmp_path_factory):
    async with managed_cluster(tmp_path_factory.mktemp("brief"), lifetime="15s") as cluster:
        yield cluster


async def lapse(hub, invitation):
    """The token is gone, and the link is down until the certificate has expired."""
    await register(hub.cluster, hub.name)
    await eventually((hub.folder / "pki" / "recovery-token").exists, "the recovery token")
    await hub.cluster.admin.write("DELETE", invitation.secret)
    await is_healthy(hub)
    held = (await hub.api.read("/api/v1/services"))["items"]
    await hub.link.cut()
    await has_problem(hub, "the node certificate expired at")
    return held


async def test_a_node_comes_back_by_itself_from_an_outage_longer_than_its_certificate(brief):
    async with checked_site(brief) as site:
        invitation = await invite_to(brief)
        hub = await site.add_hub("a", join=invitation.flags)
        held = await lapse(hub, invitation)
        expired = (hub.folder / "pki" / "node.pem").read_text()
        await hub.process.stop()
        await hub.start()
        assert (await hub.api.read("/api/v1/services"))["items"] == held

        await hub.link.restore()
        await is_healthy(hub)
        assert await user_of(hub.api) == f"system:node:{hub.name}"
        assert [each for each in await requests_of(hub, "node") if each["spec"]["username"].endswith("recovery")]
        old_key = expired.partition("BEGIN PRIVATE KEY")[2]
        await eventually(lambda: old_key not in (hub.folder / "pki" / "node.pem").read_text(), "a new key")


async def test_a_deleted_node_is_not_recovered_and_serves_from_disk_until_it_has_a_token(brief):
    async with checked_site(brief) as site:
        invitation = await invite_to(brief)
        hub = await site.add_hub("a", join=invitation.flags)
        held = await lapse(hub, invitation)
        await brief.admin.write("DELETE", f"/api/v1/nodes/{hub.name}")
        await hub.link.restore()
        await has_problem(hub, f"was denied: there is no Node {hub.name}; the join token: it is wrong or has expired")
        assert (await hub.api.read("/api/v1/services"))["items"] == held
        (await hub.management.call("POST", "/v1/token", {"jointoken": (await invite_to(brief)).token})).checked()
        await is_healthy(hub)


async def test_kubelets_own_certificate_is_used_until_kubelet_lets_it_run_out(brief):
    async with checked_site(brief) as site:
        first = await site.add_hub("a", join=(await invite_to(brief)).flags)
        await first.process.stop()
        kubelets = site.folder / "kubelet-client-current.pem"
        (first.folder / "pki" / "node.pem").rename(kubelets)
        await register(brief, first.name)
        pair = {"client-certificate": str(kubelets), "client-key": str(kubelets)}
        brief.kubeconfig(first.kubeconfig, first.link.url, pair)
        first.process.command += [
            "--kubeconfig",
            first.kubeconfig,
            "--bootstrap-mode=kubeletcertificate",
            "--join-token=",
        ]
        await first.start()
        await status_when(first, lambda status: status["certificates"]["node"]["source"] == "hub", "its own")

        kubelets.write_bytes(first.identity.certificate.read_bytes() + first.identity.key.read_bytes())
        await status_when(first, lambda status: status["certificates"]["node"]["source"] == "kubelet", "kubelet's")
        await is_healthy(first)


async def change_authority(cluster, authority, *also_trusted):
    """The apiserver and the signer begin to use this one."""
    await asyncio.gather(cluster.apiserver.kill(), cluster.controllers.kill())
    cluster.authority = authority
    cluster.ca_key_file.write_bytes(key_pem(authority.key))
    signer = cluster.folder / "signer.crt"
    signer.write_bytes(authority.pem)
    cluster.ca_file.write_bytes(b"".join(each.pem for each in (authority, *also_trusted)))
    cluster.make_admin()
    cluster.apiserver = await cluster.start_apiserver(cluster.port)
    cluster.controllers = await start_signers(cluster, flags=[f"--cluster-signing-cert-file={signer}"])


def pins(*authorities):
    return sorted(Pem("", b"".join(each.pem for each in authorities)).pins())


async def test_a_ca_that_is_replaced_step_by_step_is_followed_with_the_cache_kept_and_never_trusted_again(tmp_path):
    async with managed_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        invitation = await invite_to(cluster)
        hub = await site.add_hub("a", join=invitation.flags)
        await cluster.admin.write("DELETE", invitation.secret)
        old, new = cluster.authority, Authority.create("next")
        for step in ((old, new), (new, old), (new,)):
            await change_authority(cluster, *step)
            trusted = pins(*step)
            await status_when(hub, lambda now: now["certificates"]["ca"]["hashes"] == trusted, "the CAs")  # noqa: B023
            if step == (new, old):
                own = hub.folder / "pki" / "node.pem"
                await eventually(lambda: Pem.read(own).certificates()[0].issuer == new.certificate.subject, "renewal")  # noqa: B023
        await hub.process.stop()
        await hub.start()
        await is_healthy(hub)
        assert await user_of(hub.api) == f"system:node:{hub.name}"
        assert not (hub.folder / "cache" / "set-aside").exists()

        await change_authority(cluster, old)  # whose hash is still on the hub's command line

        def decided(status):
            return "has been replaced" in str(status["problems"]) or status["certificates"]["ca"]["hashes"] != pins(new)

        status = await status_when(hub, decided, "the hub to judge the server")
        assert status["certificates"]["ca"]["hashes"] == pins(new)


@pytest.mark.parametrize("installed", [False, True])
async def test_an_unannounced_ca_is_named_and_trusted_only_once_it_is_pinned(tmp_path, installed):
    """`install` gives a hub kubelet's kubeconfig as its bootstrap file, and that keeps the old CA."""
    async with managed_cluster(tmp_path) as cluster, checked_site(cluster) as site:
        invitation, kubelets = await invite_to(cluster), tmp_path / "kubelet.conf"
        hub = await site.make_hub("a", join=invitation.flags)
        cluster.kubeconfig(kubelets, hub.link.url, hub.identity.embedded())
        hub.process.command += ["--bootstrap-file", kubelets] if installed else []
        await hub.start()
        await eventually((hub.folder / "pki" / "node.pem").exists, "a certificate of its own")
        await is_healthy(hub)
        held = (await hub.api.read("/api/v1/services"))["items"]
        await change_authority(cluster, Authority.create("another"))
        await cluster.admin.write("DELETE", CSRS)
        (pin,) = pins(cluster.authority)
        await has_problem(hub, f"does not pass with this node's CA: the cluster's CA is {pin}, which is not")
        assert (await hub.api.read("/api/v1/services"))["items"] == held

        await hub.process.stop()
        hub.process.command[hub.process.command.index(invitation.ca_hash)] = pin
        await hub.start()
        await is_healthy(hub)
        assert await user_of(hub.api) == f"system:node:{hub.name}"
        assert (hub.folder / "cache" / "set-aside" / "access.db").exists()
