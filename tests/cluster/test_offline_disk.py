"""The cache's file: what is in it, how often it is written, its limits, and a disk that fails."""

import asyncio
import base64
import contextlib
import json
import os
import sqlite3
import stat

import pytest
import yaml

from lab.api import PROTOBUF
from lab.processes import Daemon, eventually, run
from lab.rollout import slices_in
from lab.watchers import Watcher, watch_from
from tests.support.needs import need
from tests.support.objects import small_slice
from tests.support.offline import cache_command, config_map, entries, go_online, names, reboot_offline

CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
PASSWORD = "correct horse battery staple"


@pytest.fixture
def maps(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps"


@pytest.fixture
async def secret(cluster, namespace):
    secrets = f"/api/v1/namespaces/{namespace}/secrets"
    encoded = base64.b64encode(PASSWORD.encode()).decode()
    metadata = {"name": "safe", "annotations": {"kubectl.kubernetes.io/last-applied-configuration": encoded}}
    await cluster.admin.write("POST", secrets, {"metadata": metadata, "data": {"password": encoded}})
    return f"{secrets}/safe"


async def problems(hub):
    return " ".join((await hub.status())["problems"])


async def has_problem(hub, text, wanted=True):
    async def as_wanted():
        return (text in await problems(hub)) == wanted

    await eventually(as_wanted, f"{text!r} to {'be' if wanted else 'cease to be'} a problem")


async def test_files_are_private_and_secrets_and_tokens_are_neither_in_them_nor_shown(
    site, namespace, secret, admin_account
):
    hub, admin = await site.add_hub("a", "--log-level=debug"), admin_account.headers
    tables = (f"application/json;as=Table;v={version};g=meta.k8s.io" for version in ("v1", "v1beta1"))
    for accept in ("application/json", PROTOBUF, "application/yaml", *tables):
        for target in (secret, secret.rpartition("/")[0]):
            (await hub.api.get(target, admin | {"Accept": accept})).checked()
    issued = await hub.api.call("POST", "/api/v1/namespaces/default/serviceaccounts/admin/token", {"spec": {}}, admin)
    found = await entries(site, hub, encrypted=True)
    assert {each["kind"] for each in found} >= {"list", "document", "grant", "tokens"}
    shown = await asyncio.gather(*(cache_command(site, hub, "show", each["id"]) for each in found[-4:]))
    assert all("(redacted)" in each.checked() for each in shown)

    files = [each for each in (hub.folder / "cache").iterdir() if each.is_file()] + [hub.folder / "cache.key"]
    everything = b"".join(each.read_bytes() for each in [*files, hub.process.log_path]) + repr(shown).encode()
    tokens = (admin_account.token, issued.checked().json["status"]["token"])
    for text in (PASSWORD, base64.b64encode(PASSWORD.encode()).decode(), *(each.rpartition(".")[2] for each in tokens)):
        assert text.encode() not in everything
    assert namespace.encode() in everything
    private = [*(hub.folder / "cache").iterdir(), hub.folder / "cache", hub.folder / "cache.key"]
    assert [each.name for each in private if stat.S_IMODE(each.stat().st_mode) & 0o077] == []


async def test_the_key_can_move_to_a_systemd_credential_and_a_wrong_one_destroys_nothing(
    site, secret, maps, admin_account, tmp_path
):
    hub = await site.add_hub("a", env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    credential, key = tmp_path / "yurthub-cache-key", os.urandom(32)
    online = (await hub.api.get(secret, admin_account.headers)).json
    await hub.api.read(CLASSES)

    async def restarted_with(content):
        credential.write_bytes(content)
        await reboot_offline(hub)
        return await hub.api.get(secret, admin_account.headers)

    assert (await restarted_with(key)).json == online
    assert not (hub.folder / "cache.key").exists()
    assert (await restarted_with(os.urandom(32))).status == 503
    assert "encrypted with another key" in await problems(hub)
    assert (await hub.api.get(CLASSES)).status == 200
    assert (await restarted_with(key)).json == online
    assert (await cache_command(site, hub, "verify", "--cache-key-file", credential)).code == 0
    without_key = await cache_command(site, hub, "verify")
    assert (without_key.code, "another key" in without_key.out) == (1, True)

    await hub.process.kill()
    credential.write_text("short")
    refused = await run(*hub.process.command, env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    assert (refused.code, refused.err) == (
        2,
        f"yurthub: {credential}: the cache's key must be 32 to 4096 random bytes\n",
    )


async def test_unchanged_bodies_and_lease_renewals_are_not_written(cluster, site, namespace, maps, admin_account):
    hub, admin = await site.add_hub("a"), admin_account.headers
    leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    lease = await cluster.admin.write("POST", leases, {"metadata": {"name": "one"}, "spec": {"holderIdentity": "a"}})
    for name in ("large", "other"):
        await config_map(cluster, namespace, name, a="x" * 100_000)

    async def read_all():
        for target in (maps, f"{maps}/large", "/version", "/api/v1", leases, f"{leases}/one", f"{maps}/absent"):
            await hub.api.get(target, admin)
        await hub.api.get(f"{leases}/one", admin | {"Accept": PROTOBUF})

    async def written():
        await hub.cache_saved()
        log = (hub.folder / "cache" / "cache.db-wal").stat()
        return await hub.management.metric("yurthub_cache_written_bytes_total"), log.st_mtime_ns

    await read_all()
    async with Watcher(hub.api, watch_from(leases, lease["metadata"]["resourceVersion"]), headers=admin) as watcher:
        before = await written()
        for second in range(10):
            renewal = {"spec": {"renewTime": f"2030-01-01T00:00:{second:02}.000000Z"}}
            lease = (await hub.api.call("PATCH", f"{leases}/one", renewal, admin)).checked().json
            await read_all()
        await watcher.wait_for(10)
        assert await written() == before
        await cluster.admin.write("PATCH", f"{maps}/other", {"data": {"a": "small"}})
        await read_all()
        assert 0 < (await written())[0] - before[0] < 2000
        before = await written()
        lease = await cluster.admin.write("PATCH", f"{leases}/one", {"spec": {"holderIdentity": "b"}})
        await watcher.wait_for(11)
        assert await written() > before
    await reboot_offline(hub)
    assert (await hub.api.get(f"{leases}/one", admin)).json == lease


async def test_a_pod_that_reads_much_pushes_out_its_own_entries_and_never_the_nodes(
    cluster, site, namespace, maps, admin_account
):
    hub, admin = await site.add_hub("a", "--cache-max-size=1Mi"), admin_account.headers
    await hub.api.read(CLASSES)
    for number in range(8):
        await config_map(cluster, namespace, f"m{number}", a="x" * 300_000)
        (await hub.api.get(f"{maps}/m{number}", admin)).checked()
    assert len(names(await hub.api.get(maps, admin))) == 8

    async def within_limit():
        return (await hub.status())["cache"]["bytes"] <= 2**20

    await eventually(within_limit, "room to be made")
    assert (await hub.command("health")).code == 0
    await reboot_offline(hub)
    targets = (f"{maps}/m0", f"{maps}/m7", maps)
    assert [(await hub.api.get(target, admin)).status for target in targets] == [503, 200, 503]
    assert (await hub.api.get(CLASSES)).status == 200


async def test_what_nobody_asks_for_is_evicted_but_never_while_offline(site, maps, admin_account):
    hub, admin = await site.add_hub("a", "--cache-max-idle=2s"), admin_account.headers
    version = (await hub.api.read(CLASSES))["metadata"]["resourceVersion"]
    async with Watcher(hub.api, watch_from(CLASSES, version)):
        await hub.api.get(maps, admin)
        await hub.api.read("/version")
        await eventually(lambda: hub.management.metric("yurthub_cache_evictions_total"), "an eviction")
        await hub.api.get(f"{maps}?labelSelector=late", admin)
        await hub.link.cut()
    await hub.process.stop()
    await hub.start()
    async with Watcher(hub.api, watch_from(CLASSES, version, "&timeoutSeconds=4")) as longer_than_the_limit:
        await longer_than_the_limit.wait_until_ended()
    assert [(await hub.api.get(f"{maps}{each}", admin)).status for each in ("", "?labelSelector=late")] == [503, 200]
    assert (await hub.api.get("/version")).status == 200


async def test_list_show_and_prune_with_and_without_a_running_hub(cluster, site, namespace, maps, admin_account):
    hub, admin = await site.add_hub("a"), admin_account.headers
    await config_map(cluster, namespace, "prices", tea="three pence")
    for selector in ("", "?labelSelector=a", "?labelSelector=b"):
        await hub.api.get(f"{maps}{selector}", admin | {"Accept": PROTOBUF})
    await hub.api.read("/api/v1/services")
    whole, first, second = await entries(site, hub, resource="/v1/configmaps")
    assert whole.items() >= {"owner": admin_account.user, "selection": namespace, "objects": 1}.items()
    assert f"{whole['id']}   list" in (await cache_command(site, hub, "list")).checked()
    (item,) = yaml.safe_load((await cache_command(site, hub, "show", whole["id"])).checked())["items"]
    assert (item["metadata"]["name"], item["2"]) == ("prices", {"1": "tea", "2": "three pence"})
    (mirror,) = await entries(site, hub, kind="mirror")
    services = json.loads((await cache_command(site, hub, "show", mirror["id"], "-o", "json")).checked())["items"]
    assert "10.96.0.1" in [each["spec"].get("clusterIP") for each in services]

    assert "1 entry would be removed" in (await cache_command(site, hub, "prune", first["id"], "--dry-run")).checked()
    assert "1 entry removed" in (await cache_command(site, hub, "prune", first["id"])).checked()
    unknown = await cache_command(site, hub, "prune", second["id"], first["id"])
    assert (unknown.code, unknown.err) == (2, f"yurthub: the cache has no entry '{first['id']}'\n")
    await reboot_offline(hub)
    offline = await cache_command(site, hub, "prune", second["id"])
    assert (offline.code, "--force" in offline.err) == (2, True)
    await hub.process.stop()
    assert second["id"] in (await cache_command(site, hub, "prune", second["id"])).checked()
    await hub.start()
    assert [each["id"] for each in await entries(site, hub, resource="/v1/configmaps")] == [whole["id"]]


async def test_a_damaged_object_or_file_is_never_served_and_is_reported(cluster, site, namespace, maps, admin_account):
    hub, admin = await site.add_hub("a"), admin_account.headers
    file = hub.folder / "cache" / "cache.db"
    for name in "ab":
        await config_map(cluster, namespace, name, {name: ""}, price="three pence")
    targets = (f"{maps}?labelSelector=a", f"{maps}?labelSelector=b", "/version")
    for target in targets:
        await hub.api.get(target, admin)
    await hub.process.stop()
    assert "are sound" in (await cache_command(site, hub, "verify")).checked()
    with contextlib.closing(sqlite3.connect(file)) as sql, sql:
        sql.execute("UPDATE objects SET body = CAST(replace(body, 'three', 'seven') AS BLOB) WHERE name LIKE '%/a'")
        sql.execute("DELETE FROM objects WHERE name LIKE '%/b'")
    verified = await cache_command(site, hub, "verify")
    assert (verified.code, len(verified.out.splitlines())) == (1, 2)
    await hub.link.cut()
    await hub.start()
    assert [(await hub.api.get(target, admin)).status for target in targets] == [503, 503, 200]
    assert hub.process.log().count("a damaged entry") == 2

    await hub.process.stop()
    file.write_bytes(damaged := file.read_bytes()[:5000] + os.urandom(20_000))
    assert (await cache_command(site, hub, "verify")).code == 1
    await hub.start()
    assert (await hub.api.get("/version", admin)).status == 503
    await go_online(hub)
    assert "cache.db.damaged" in (await hub.command("health")).out
    assert file.with_suffix(".db.damaged").read_bytes() == damaged
    file.with_suffix(".db.damaged").unlink()
    await has_problem(hub, "cache", False)
    await reboot_offline(hub)
    assert (await hub.api.get("/version")).status == 200


async def test_a_mirror_that_had_no_room_is_kept_again_when_it_has(cluster, site, namespace):
    hub, slices = await site.add_hub("a", "--cache-max-size=1Mi"), slices_in(namespace)
    for number in range(6):
        await cluster.admin.write("POST", slices, small_slice(f"s{number}", annotations={"a": "x" * 200_000}))
    await hub.api.read(slices)
    await has_problem(hub, "no room")
    await cluster.admin.write("DELETE", slices)
    await eventually(lambda: entries(site, hub, kind="mirror"), "the mirror to be saved")
    await reboot_offline(hub)
    assert names(await hub.api.get(slices)) == []


@pytest.fixture
async def small_disk(tmp_path):
    """The command that runs a program where `tmp_path` is a disk of 4 MiB. No other process sees that mount."""
    need(os.geteuid() == 0, "root")
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"mount -t tmpfs -o size=4m none {disk} && echo mounted && exec sleep infinity"
    holder = Daemon(
        tmp_path / "disk.log", "unshare", "--mount", "sh", "-c", script, ready=lambda: "mounted" in holder.log()
    )
    await holder.start()
    yield disk, ["nsenter", f"--target={holder.pid}", "--mount"]
    await holder.kill()


async def test_a_full_or_read_only_disk_degrades_health_and_loses_nothing(
    cluster, site, namespace, maps, admin_account, small_disk
):
    disk, inside = small_disk
    hub = await site.add_hub("a", "--disk-cache-path", disk / "cache", program=[*inside, site.bin / "yurthub"])

    async def listed():
        assert "kubernetes" in names(await hub.api.get("/api/v1/services?resourceVersion=0"))
        return names(await hub.api.get(maps, admin_account.headers))

    await config_map(cluster, namespace, "old")
    assert await listed() == ["old"]
    await hub.cache_saved()
    assert "No space left" in (await run(*inside, "dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k")).err
    await config_map(cluster, namespace, "new", a="x" * 500_000)
    assert await listed() == ["new", "old"]
    await has_problem(hub, "disk is full")
    assert (await hub.command("health")).code == 1
    await hub.link.cut()
    assert await listed() == ["new", "old"]

    # The write that failed has not cost the copy that was there.
    await hub.process.kill()
    await hub.start()
    assert await listed() == ["old"]
    await hub.process.kill()
    (await run(*inside, "mount", "-o", "remount,ro", disk)).checked()
    await hub.start()
    assert await listed() == ["old"]
    assert "Read-only file system" in await problems(hub)
    await go_online(hub)
    assert await listed() == ["new", "old"]

    (await run(*inside, "sh", "-c", f"mount -o remount,rw {disk} && rm {disk}/filler")).checked()
    await has_problem(hub, "offline cache", False)
    await reboot_offline(hub)
    assert await listed() == ["new", "old"]
