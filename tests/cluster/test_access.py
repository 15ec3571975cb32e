"""The token swap: a mirror answers only those whom the apiserver would answer."""

import asyncio
import base64
import json
import os
from datetime import timedelta

import aiohttp
import pytest
from cryptography import x509

from coordinator.certs import init_pool
from kubewire.pki.authority import Authority
from kubewire.pki.pem import KeyPair, Pem
from kubewire.runtime.tasks import first_of
from lab.api import PROTOBUF
from lab.processes import eventually, run
from lab.rollout import SLICES, SLICES_PATH, slices_in
from lab.watchers import Watcher
from tests.support import raw_http
from tests.support.accounts import READ_SLICES, grant, make_account
from tests.support.certificates import is_healthy
from tests.support.needs import need, need_program
from tests.support.objects import small_slice

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}


async def user_of(api, headers=None):
    return (await api.call("POST", WHO_AM_I, REVIEW, headers)).json["status"]["userInfo"]["username"]


async def test_each_callers_answer_is_the_apiservers(cluster, shared_site, follower, namespace, admin_account):
    await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
    await cluster.admin.write("POST", slices_in(namespace), small_slice("two"))
    allowed = await make_account(cluster, namespace, "allowed", READ_SLICES)
    forbidden = await make_account(cluster, namespace, "forbidden")
    local = await make_account(cluster, namespace, "local", READ_SLICES, only_in=namespace)
    named = await make_account(cluster, namespace, "named", READ_SLICES | {"resourceNames": ["one"]})
    lister = await make_account(cluster, namespace, "lister", READ_SLICES | {"verbs": ["list"]})
    claims_of_allowed = allowed.token.rpartition(".")[0] + "." + forbidden.token.rpartition(".")[2]
    callers = {
        "allowed": allowed.headers,
        "forbidden": forbidden.headers,
        "one namespace": local.headers,
        "one name": named.headers,
        "list only": lister.headers,
        "invalid token": {"Authorization": "Bearer not-a-token-at-all"},
        "forged token": {"Authorization": f"Bearer {claims_of_allowed}"},
        "not a bearer": {"Authorization": "Basic cm9vdDpyb290"},
        "empty header": {"Authorization": ""},
        "as the allowed": admin_account.headers | {"Impersonate-User": allowed.user},
        "as the forbidden": admin_account.headers | {"Impersonate-User": forbidden.user},
        "as a node's group": admin_account.headers | {"Impersonate-User": "x", "Impersonate-Group": "system:nodes"},
        "may not impersonate": allowed.headers | {"Impersonate-User": admin_account.user},
    }
    own = slices_in(namespace)
    targets = [SLICES_PATH, own, slices_in("default"), f"{own}/one", f"{own}/two", f"{own}/absent"]
    targets += [
        f"{own}?fieldSelector=metadata.name{term}"
        for term in ("%3Done", "%3Dtwo", "!%3Dtwo", "%3Dtwo,metadata.name%3Done")
    ]
    targets += [f"{SLICES_PATH}?fieldSelector=metadata.namespace%3D{namespace}"]
    targets += [f"{own}?watch=1&resourceVersion=0{more}" for more in ("", "&fieldSelector=metadata.name%3Done")]
    targets += [own.replace("/v1/", "/v1/watch/") + more for more in ("?resourceVersion=0", "/one?resourceVersion=0")]
    targets += [own.replace("/v1/", "/v1/watch/") + "?resourceVersion=0&fieldSelector=metadata.name%3Done"]

    async def answer(api, target, headers):
        async with await api.open("GET", target, headers=headers) as response:
            if response.status == 200 and "watch" in target:
                return 200, None
            body = await response.json()
            return response.status, body.get("items", body)

    await follower.api.read(own)
    cloud, statuses = cluster.client(None), {}
    before = await follower.management.metric("yurthub_requests_total", answered_by="mirror")
    for caller, headers in callers.items():
        for target in targets:
            expected = await answer(cloud, target, headers)
            assert await answer(follower.api, target, headers) == expected, (caller, target)
            statuses.setdefault(caller, []).append(expected[0])
    assert set(statuses["allowed"]) == set(statuses["as the allowed"]) == {200, 404}
    assert set(statuses["one namespace"]) == {200, 403, 404}
    assert set(statuses["one name"]) == {200, 403}
    assert set(statuses["forbidden"]) == set(statuses["may not impersonate"]) == {403}
    assert set(statuses["forged token"]) == {401}
    as_themselves = [statuses[caller] for caller, headers in callers.items() if "Impersonate-User" not in headers]
    permitted = sum(status in (200, 404) for each in as_themselves for status in each)

    async def all_from_the_mirror():
        return await follower.management.metric("yurthub_requests_total", answered_by="mirror") == before + permitted

    await eventually(all_from_the_mirror, "each permitted request to have been answered by the mirror")

    # aiohttp's own report of a malformed header would quote it.
    for broken in (
        f"Authorization: Bearer {allowed.token}\x01",
        f"Authorization Bearer {allowed.token}",
        f"Authorization: {allowed.token * 60}",
    ):
        status, body = await raw_http.exchange(
            follower.proxy_port, f"GET /version HTTP/1.1\r\n{broken}\r\n\r\n".encode()
        )
        assert status in (400, 431)
        assert allowed.token[-20:].encode() not in body
    written = [path for path in shared_site.folder.glob("**/*") if path.is_file()]
    assert "event='request'" in follower.process.log()
    assert any(path.name == "access.db" for path in written)
    for secret in (allowed.token, forbidden.token, admin_account.token, "not-a-token-at-all"):
        assert not [
            path
            for path in written
            if secret[:40].encode() in path.read_bytes() or secret[-18:].encode() in path.read_bytes()
        ]


async def test_a_token_is_its_owner_and_no_token_is_the_node(follower, admin_account):
    assert await user_of(follower.api) == f"system:node:{follower.name}"
    assert await user_of(follower.api, admin_account.headers) == admin_account.user
    assert (await follower.api.get(SLICES_PATH, {"Impersonate-User": admin_account.user})).status == 403
    # Even a token that the client declares to be for this hop only.
    assert await user_of(follower.api, admin_account.headers | {"Connection": "authorization"}) == admin_account.user


async def test_a_websocket_token_is_its_owner_and_not_the_node(cluster, follower, namespace):
    forbidden = await make_account(cluster, namespace, "forbidden")
    protocol = "base64url.bearer.authorization.k8s.io." + base64.urlsafe_b64encode(
        forbidden.token.encode()
    ).decode().rstrip("=")
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Protocol": f"other, {protocol}"}
    status, body = await raw_http.exchange(follower.proxy_port, raw_http.head("GET", f"{SLICES_PATH}?watch=1", headers))
    assert (status, forbidden.user in json.loads(body)["message"]) == (403, True)


async def test_one_callers_bad_token_does_not_end_anothers_watch(cluster, follower, namespace, admin_account):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"
    async with Watcher(follower.api, f"{maps}?watch=1&resourceVersion=0", PROTOBUF, admin_account.headers) as watcher:
        # After each 401 the apiserver sends GOAWAY on the connection that they share.
        for _ in range(3):
            assert (await follower.api.get(maps, {"Authorization": "Bearer wrong"})).status == 401
        await cluster.admin.write("POST", maps, {"metadata": {"name": "one"}})
        await watcher.wait_for(1)
        assert not watcher.ended


async def test_one_callers_bad_token_does_not_fail_anothers_large_write(follower, namespace, admin_account):
    maps = f"/api/v1/namespaces/{namespace}/configmaps"

    async def keep_failing():
        while True:
            assert (await follower.api.get(maps, {"Authorization": "Bearer wrong"})).status == 401
            await asyncio.sleep(0.05)

    async def write():
        for number in range(200):
            body = {"metadata": {"name": f"map-{number}"}, "data": {"big": "x" * 100_000}}
            assert (await follower.api.call("POST", f"{maps}?dryRun=All", body, admin_account.headers)).status == 201

    await first_of(keep_failing(), write())


async def test_a_user_outside_node_users_is_not_the_node(site):
    hub = await site.add_hub("a", "--node-users", os.geteuid() + 1)
    for target in (SLICES_PATH, "/api/v1/services?resourceVersion=0", f"/api/v1/nodes/{hub.name}"):
        reply = await hub.api.get(target)
        assert (reply.status, "system:anonymous" in reply.json["message"]) == (403, True)


async def test_a_hub_that_cannot_tell_pods_from_the_host_refuses_both_and_says_so(site):
    """As in a pod of its own, it sees neither the host's processes nor its cgroups."""
    need(os.geteuid() == 0, "root, to make namespaces")
    hub = await site.make_hub("a")
    hide = ("sh", "-c", 'mount --no-mtab -t tmpfs none /sys/fs/cgroup && exec "$@"', "sh")
    hub.process.command[:0] = ["unshare", "--pid", "--mount-proc", "--kill-child", *hide]
    await hub.start()
    await is_healthy(hub)
    reply = await hub.api.get("/api/v1/services")
    assert (reply.status, "cannot tell whether it runs in a pod" in reply.json["message"]) == (403, True)
    assert (await hub.status())["problems"] == [reply.json["message"]]
    await hub.process.kill()


async def test_by_default_another_local_user_is_not_the_node(follower):
    need(os.geteuid() == 0, "root, to act as another user")
    script = f"exec 3<>/dev/tcp/127.0.0.1/{follower.proxy_port}; "
    script += f"printf 'GET {SLICES_PATH} HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    as_root = (await run(need_program("bash"), "-c", script)).checked()
    as_nobody = (await run(need_program("setpriv"), "--reuid=65534", "bash", "-c", script)).checked()
    assert "200 OK" in as_root
    assert "403 Forbidden" in as_nobody
    assert "system:anonymous" in as_nobody


async def test_revoked_access_ends_and_the_last_answer_rules_offline_across_a_restart(cluster, site, namespace):
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    await site.add_hub("a", pooled=True)
    hub = await site.add_hub("b", "--leader-elect=false", pooled=True)
    kept, revoked, deleted, unseen = [
        await make_account(cluster, namespace, name, rule)
        for name, rule in (("kept", READ_SLICES), ("revoked", None), ("deleted", READ_SLICES), ("unseen", READ_SLICES))
    ]
    revoke = await grant(cluster, revoked.user, READ_SLICES)
    target = f"{SLICES_PATH}?resourceVersion=0"

    async def statuses(*accounts):
        return [(await hub.api.get(target, account.headers)).status for account in accounts]

    assert await statuses(kept, revoked, deleted) == [200, 200, 200]
    await revoke()
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/serviceaccounts/deleted")

    async def both_refused():
        return await statuses(kept, revoked, deleted) == [200, 403, 401]

    await eventually(both_refused, "the reuse of the earlier answers to end")
    await hub.link.cut()
    await hub.process.kill()
    await hub.start()
    assert await statuses(kept, revoked, deleted, unseen) == [200, 403, 503, 503]
    assert (await hub.api.get("/api/v1/services?resourceVersion=0", kept.headers)).status == 503
    await hub.reads_from(SLICES, "coordinator")


async def test_the_coordinator_refuses_every_certificate_but_its_own_pools(site, tmp_path):
    await site.start_pool("a")
    assert (await site.coordinator_client().get("/api/v1/services")).status == 200
    list(init_pool(tmp_path / "other", "other", [], ["x"], timedelta(days=1)))
    with pytest.raises(aiohttp.ClientError):
        await site.coordinator_client(tmp_path / "other" / "nodes" / "x").get("/api/v1/services")
    refused = await run(
        site.bin / "pool-coordinator",
        "status",
        "--server",
        site.coordinator_url,
        "--pki-dir",
        tmp_path / "other" / "nodes" / "x",
    )
    assert (refused.code, "certificate is not trusted" in refused.err) == (1, True)

    # One CA may sign for many pools, so the name in the certificate has to be checked as well.
    pair = KeyPair(Pem.read(site.pki / "ca" / "ca.crt"), Pem.read(site.pki / "ca" / "ca.key"))
    authority = Authority(pair.check(), pair.key.private_key())
    for names in (
        ["yurthub://pool/other/node/x"],
        [],
        [f"yurthub://pool/{site.pool}/node/x", "yurthub://pool/other/node/x"],
    ):
        subject = x509.Name.from_rfc4514_string("CN=x")
        issued = authority.issue(
            subject, [x509.UniformResourceIdentifier(name) for name in names], timedelta(days=1), serves=False
        )
        for name, content in zip(("tls.crt", "tls.key"), issued, strict=True):
            (tmp_path / name).write_bytes(content)
        client = site.coordinator_client(tmp_path)
        for method, target in (("GET", "/api/v1/services"), ("GET", "/pool/v1/view"), ("POST", "/pool/v1/lease")):
            assert (await client.call(method, target)).status == 403
    assert (await site.coordinator_client().call("POST", "/pool/v1/lease", {"seconds": 1})).status == 403
