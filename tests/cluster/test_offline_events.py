"""Events that are written offline reach the cloud afterwards: once, with their own times, and as their authors."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from kubewire.api.negotiation import Encoding
from lab.api import JSON, PROTOBUF
from lab.processes import eventually, run, spawn
from tests.cluster.test_offline_callers import bearer, kubelet_gets_token, token_request
from tests.cluster.test_offline_disk import has_problem, small_disk
from tests.cluster.test_restores import LEASES, move_past, restore_and_move_on, version_of
from tests.support.accounts import grant, make_account
from tests.support.events import (
    STRATEGIC,
    WRITE_EVENTS,
    at,
    core_event,
    core_events,
    emptied,
    journal_of,
    new_event,
    new_events,
    recurred,
    series,
)
from tests.support.needs import need_program
from tests.support.offline import bare_pod, cache_command, crash_offline, go_online, own_pods, reboot_offline
from yurthub.site.events.event import Event
from yurthub.site.events.journal import OWN_BURST

__all__ = ["small_disk"]

QUICK = ("--heartbeat-interval-seconds=1", "--heartbeat-healthy-threshold=1")


@pytest.fixture
async def hub(cluster, site):
    await grant(cluster, f"system:node:{site.node_name('a')}", WRITE_EVENTS | {"apiGroups": ["events.k8s.io"]})
    return await site.add_hub("a", *QUICK, "--log-level=debug")


async def in_the_cloud(cluster, path):
    return {each["metadata"]["name"]: each for each in (await cluster.admin.read(path))["items"]}


async def post(hub, namespace, name, headers=None, **fields):
    return (await hub.api.call("POST", core_events(namespace), core_event(namespace, name, **fields), headers)).status


async def bump(hub, namespace, name, count):
    return (await hub.api.call("PATCH", f"{core_events(namespace)}/{name}", recurred(count), STRATEGIC)).status


def writers(cluster, namespace):
    return [each.user for each in cluster.audited() if each.uri.startswith(core_events(namespace))]


def without_metadata(event):
    return {name: value for name, value in event.items() if name != "metadata"}


async def test_the_cloud_gets_what_it_would_have_got_online(cluster, site, hub, namespace):
    def files():
        return [each.name for each in (hub.folder / "cache").glob("events*")]

    async def write(prefix):
        replies = []
        for media in (JSON, PROTOBUF):
            for group, path, make, patch in (
                ("", core_events(namespace), core_event, recurred),
                ("events.k8s.io", new_events(namespace), new_event, series),
            ):
                name = f"{prefix}-{len(replies)}"
                event, accept = make(namespace, name), {"Accept": media}
                event["metadata"]["labels"] = {"a": "b"}
                body = event if media == JSON else Event.from_json(group, event).encode(Encoding.PROTOBUF)
                made = [await hub.api.call("POST", path, body, accept | {"Content-Type": media})]
                made += [await hub.api.call("PATCH", f"{path}/{name}", patch(n), accept | STRATEGIC) for n in (2, 5)]
                replies += [(each, Event.parse(group, each.checked().body, Encoding(media)).fields) for each in made]
        return replies

    online = await write("online")
    assert files() == []
    await hub.link.cut()
    offline = await write("offline")
    assert {(each.status, "will deliver it later" in each.headers["Warning"]) for each, _ in offline} == {(202, True)}
    assert [without_metadata(each) for _, each in offline] == [without_metadata(each) for _, each in online]
    await crash_offline(hub)
    assert (await journal_of(hub), await hub.management.metric("yurthub_events_waiting")) == ({"waiting": 4}, 4)
    assert "Events: 4 waiting (the cloud cannot be reached)" in (await hub.command("status")).checked()
    (node,) = json.loads((await cache_command(site, hub, "events", "-o", "json")).checked())["authors"]
    assert (node["author"], node["events"]) == ("node", 4)

    await hub.link.restore()
    assert await emptied(hub) == {"delivered": 4}
    found = await in_the_cloud(cluster, core_events(namespace))
    assert len(found) == 8
    for number in (0, 3, 6, 9):
        ours, theirs = found[f"offline-{number}"], found[f"online-{number}"]
        assert (without_metadata(ours), ours["metadata"]["labels"]) == (without_metadata(theirs), {"a": "b"})
    assert (found["offline-6"]["firstTimestamp"], found["offline-6"]["lastTimestamp"]) == (at(1), at(5))
    assert found["offline-9"]["series"] == series(5)["series"]
    assert (await hub.command("health")).code == 0


async def test_counts_are_right_whatever_became_of_the_event_in_the_cloud(cluster, hub, namespace):
    names = ("earlier", "expired", "overtaken", "replaced")
    assert [await post(hub, namespace, each) for each in names] == [201] * 4
    assert (await hub.api.call("POST", new_events(namespace), new_event(namespace, "series"))).status == 201
    await hub.link.cut()
    for name in names:  # as a recorder does it
        steps = await bump(hub, namespace, name, 2), await post(hub, namespace, name, count=2)
        assert (*steps, await bump(hub, namespace, name, 4), await bump(hub, namespace, name, 3)) == (
            404,
            202,
            202,
            202,
        )
    assert (await hub.api.call("PATCH", f"{new_events(namespace)}/series", series(7), STRATEGIC)).status == 404
    assert (await hub.api.call("POST", new_events(namespace), new_event(namespace, "series") | series(7))).status == 202
    for name in ("expired", "replaced"):
        await cluster.admin.write("DELETE", f"{core_events(namespace)}/{name}")
    await cluster.admin.write("POST", core_events(namespace), core_event(namespace, "replaced", about="another"))
    await cluster.admin.write("PATCH", f"{core_events(namespace)}/overtaken", recurred(9))

    await hub.process.stop()
    shutil.copy(journal := hub.folder / "cache" / "events.db", hub.folder / "before.db")
    await hub.link.restore()
    await hub.start()
    assert await emptied(hub) == {"delivered": 4, "refused": 1}
    found = await in_the_cloud(cluster, core_events(namespace))
    shown = {name: [found[name][field] for field in ("firstTimestamp", *recurred(1))] for name in names}
    assert shown == {name: [at(1), *recurred(n).values()] for name, n in zip(names, (4, 4, 9, 1), strict=True)}
    assert found["series"]["series"] == series(7)["series"]

    # As after a crash between each delivery and its removal from the journal.
    await hub.process.stop()
    shutil.copy(hub.folder / "before.db", journal)
    await hub.start()
    assert await emptied(hub) == {"delivered": 4, "refused": 1}
    assert await in_the_cloud(cluster, core_events(namespace)) == found


@pytest.mark.long
async def test_an_event_that_was_sent_into_a_silent_link_is_kept_unless_it_could_be_doubled(cluster, site, namespace):
    hub = await site.add_hub("a", *QUICK, "--heartbeat-timeout-seconds=1", "--heartbeat-failed-retry=1")
    unnamed = {"metadata": {"generateName": "unnamed-"}}
    assert await post(hub, namespace, "first") == 201
    await eventually(hub.reaches_cloud, "the link to be healthy")
    hub.link.stall()
    assert await asyncio.gather(post(hub, namespace, "named"), post(hub, namespace, "", **unnamed)) == [202, 503]
    await hub.link.cut()
    made = await hub.api.call("POST", core_events(namespace), core_event(namespace, "", **unnamed))
    await hub.link.restore()
    assert await emptied(hub) == {"delivered": 2}
    assert set(await in_the_cloud(cluster, core_events(namespace))) == {"first", "named", made.json["metadata"]["name"]}


async def test_what_the_journal_does_not_take(cluster, site, hub, namespace, admin_account):
    off = await site.add_hub("b", "--event-journal-size=0")
    stranger, path = await make_account(cluster, namespace, "stranger", WRITE_EVENTS), core_events(namespace)
    impersonating = admin_account.headers | {"Impersonate-User": stranger.user}
    assert await post(hub, namespace, "online", impersonating) == 201
    forbidden = await make_account(cluster, namespace, "forbidden")
    await hub.api.get("/version", forbidden.headers)
    assert await post(hub, namespace, "a", forbidden.headers) == 403
    await asyncio.gather(hub.link.cut(), off.link.cut())
    assert await post(hub, namespace, "a", forbidden.headers) == 503
    assert [await post(hub, namespace, "a", each) for each in (stranger.headers, bearer("x"), impersonating)] == [
        503
    ] * 3
    assert await post(off, namespace, "a") == 503
    assert [list((each.folder / "cache").glob("events*")) for each in (hub, off)] == [[], []]

    event, json_patch = core_event(namespace, "a"), {"Content-Type": "application/json-patch+json"}
    for status, *request in (
        (202, "POST", path, event),
        (202, "POST", path, event),
        (409, "POST", path, event | {"reason": "Other"}),
        (400, "POST", path, event | {"metadata": {}}),
        (400, "POST", path, event | {"metadata": {"name": "a/../b"}}),
        (400, "POST", path, event | {"metadata": {"name": "b", "namespace": "other"}}),
        (400, "POST", path, event | {"count": "many"}),
        (400, "POST", path, event | {"lastTimestamp": "yesterday"}),
        (400, "POST", path, event | {"kind": "Pod"}),
        (400, "POST", path, b"k8s\0\xff", {"Content-Type": PROTOBUF}),
        (400, "PATCH", f"{path}/a", {"count": -1}),
        (503, "POST", path, core_event(namespace, "b", message="x" * 17_000)),
        (503, "POST", path, core_event(namespace, "b", message="x" * 70_000)),
        (503, "POST", f"{path}?dryRun=All", core_event(namespace, "b")),
        (503, "PATCH", f"{path}/a", {"count": 2, "reason": "Other"}),
        (503, "PATCH", f"{path}/b", {"metadata": {"labels": {"a": "b"}}}),
        (503, "PATCH", f"{path}/a", b"[]", json_patch),
        (503, "PUT", f"{path}/a", event),
        (503, "DELETE", f"{path}/a"),
    ):
        assert (await hub.api.call(*request)).status == status, request
    assert await journal_of(hub) == {"waiting": 1, "unkept": 2}
    assert await hub.management.metric("yurthub_events_dropped_total", reason="unkept") == 2


async def test_after_a_reboot_each_is_delivered_as_its_author_or_not_at_all(cluster, hub, namespace):
    app, accounts = f"system:serviceaccount:{namespace}:app", f"/api/v1/namespaces/{namespace}/serviceaccounts"
    pods = {name: await bare_pod(cluster, namespace, name, hub.name) for name in ("stays", "goes")}
    await grant(cluster, app, WRITE_EVENTS)
    tokens = {name: await kubelet_gets_token(hub, f"{accounts}/app/token", token_request(pods[name])) for name in pods}
    unbound, silent = [await make_account(cluster, namespace, each, WRITE_EVENTS) for each in ("unbound", "silent")]
    for each in (unbound, silent):
        assert await post(hub, namespace, f"online-{each.user[-6:]}", each.headers) == 201
    forbidden = await make_account(cluster, namespace, "forbidden")
    await hub.api.get("/version", forbidden.headers)
    await reboot_offline(hub)
    tokens |= {"unbound": unbound.token, "silent": silent.token, "forbidden": forbidden.token}
    assert [await post(hub, namespace, name, bearer(token)) for name, token in tokens.items()] == [202] * 5
    await crash_offline(hub)
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/pods/goes")
    before = len(writers(cluster, namespace))

    async def reaches(**counts):
        async def reached():
            return await journal_of(hub) == counts

        await eventually(reached, f"the journal to have {counts}")

    await go_online(hub)
    await reaches(delivered=2, waiting=3)
    assert writers(cluster, namespace)[before:] == [app, app]
    newer = (await cluster.admin.write("POST", f"{accounts}/unbound/token", {"spec": {}}))["status"]["token"]
    for token in (newer, forbidden.token):
        await hub.api.get("/version", bearer(token))
    await reaches(delivered=3, refused=1, waiting=1)
    assert set(writers(cluster, namespace)[before:]) == {app, unbound.user, forbidden.user}
    assert {"stays", "goes", "unbound"} == set(await in_the_cloud(cluster, core_events(namespace))).intersection(tokens)
    stored = b"".join(each.read_bytes() for each in hub.folder.rglob("*") if each.is_file())
    assert [name for name, token in tokens.items() if token.rpartition(".")[2].encode() in stored] == []

    # The last one's author never returns, and a day passes with the link up.
    await hub.process.stop()
    with contextlib.closing(sqlite3.connect(hub.folder / "cache" / "cache.db")) as sql, sql:
        sql.execute("UPDATE clock SET seconds_online = seconds_online + 86400")
    await hub.start()
    assert await emptied(hub) == {"expired": 1}


@pytest.mark.long
async def test_a_replaced_pods_event_waits_for_kubelet_and_is_sent_with_its_successors_token(cluster, hub, namespace):
    app, tokens = f"system:serviceaccount:{namespace}:app", f"/api/v1/namespaces/{namespace}/serviceaccounts/app/token"
    first = await bare_pod(cluster, namespace, "first", hub.name)
    await grant(cluster, app, WRITE_EVENTS)
    await hub.api.read(own_pods(hub))
    token = await kubelet_gets_token(hub, tokens, token_request(first))
    await reboot_offline(hub)
    assert await post(hub, namespace, "last-words", bearer(token)) == 202
    await crash_offline(hub)
    await cluster.admin.write("DELETE", f"/api/v1/namespaces/{namespace}/pods/first")
    second = await bare_pod(cluster, namespace, "second", hub.name)

    async def waits_because(reason):
        async def waits():
            return (await hub.status())["events"]["reason"] == reason

        await eventually(waits, f"the Event to wait because {reason}")

    await go_online(hub)
    await waits_because("kubelet is catching up")
    await hub.api.write("POST", LEASES, {"metadata": {"name": hub.name}})
    await waits_because("their author has no token")
    await hub.api.read(own_pods(hub))
    await kubelet_gets_token(hub, tokens, token_request(second))
    assert (await emptied(hub), writers(cluster, namespace)) == ({"delivered": 1}, [app])


async def test_a_flood_pushes_out_only_itself(cluster, site, namespace):
    hub = await site.add_hub("a", "--event-journal-size=1Mi")
    noisy, quiet = [await make_account(cluster, namespace, each, WRITE_EVENTS) for each in ("noisy", "quiet")]
    for each in (noisy, quiet):
        await hub.api.get("/version", each.headers)
    await hub.link.cut()
    assert [await post(hub, namespace, "early", each) for each in ({}, quiet.headers)] == [202, 202]
    statuses = []
    for batch in range(25):
        statuses += await asyncio.gather(*(post(hub, namespace, f"n{batch}-{n}", noisy.headers) for n in range(20)))
    assert [await post(hub, namespace, "late", each) for each in ({}, quiet.headers)] == [202, 202]
    kept, counts = statuses.count(202), await journal_of(hub)
    assert 255 + OWN_BURST <= kept < 500
    assert counts == {"waiting": 258, "displaced": kept - 254, "unkept": statuses.count(503)}
    authors = json.loads((await cache_command(site, hub, "events", "-o", "json")).checked())["authors"]
    assert {each["author"]: each["events"] for each in authors} == {"node": 2, noisy.user: 254, quiet.user: 2}

    assert "would be" in (await cache_command(site, hub, "prune", "--events", "--dry-run")).checked()
    assert (await journal_of(hub))["waiting"] == 258
    (await cache_command(site, hub, "prune", "--events")).checked()
    assert (await emptied(hub))["discarded"] == 258
    assert await post(hub, namespace, "afterwards") == 202
    await hub.process.stop()
    (await cache_command(site, hub, "prune", "--events")).checked()
    assert (await cache_command(site, hub, "events")).checked() == "No Event is waiting.\n"


@pytest.mark.long
async def test_another_nodes_journal_is_set_aside_and_a_damaged_event_is_not_sent(cluster, site, hub, namespace):
    clone = await site.make_hub("b")
    await hub.link.cut()
    assert [await post(hub, namespace, each) for each in ("sound", "damaged")] == [202, 202]
    await hub.process.stop()
    shutil.copytree(hub.folder / "cache", clone.folder / "cache", ignore=shutil.ignore_patterns("*.sock"))
    await clone.start()
    assert (await journal_of(clone), (clone.folder / "cache" / "set-aside" / "events.db").exists()) == ({}, True)

    with contextlib.closing(sqlite3.connect(hub.folder / "cache" / "events.db")) as sql, sql:
        sql.execute("UPDATE events SET body = CAST(replace(body, 'damaged', 'changed') AS BLOB)")
    verified = await cache_command(site, hub, "verify")
    assert (verified.code, "1 of its Events" in verified.out) == (1, True)
    await hub.link.restore()
    await hub.start()
    assert await emptied(hub) == {"delivered": 1, "damaged": 1}
    assert list(await in_the_cloud(cluster, core_events(namespace))) == ["sound"]


@pytest.mark.long
@pytest.mark.parametrize(("rebuilt", "outcome"), [(False, "delivered"), (True, "discarded")])
async def test_a_restored_cluster_gets_the_events_and_a_rebuilt_one_does_not(own_cluster, own_site, rebuilt, outcome):
    hub = await own_site.add_hub("a")
    await hub.api.write("POST", LEASES, {"metadata": {"name": hub.name}})
    backup = await own_cluster.etcd.snapshot()
    await move_past(own_cluster, await version_of(own_cluster))
    await hub.api.write("PATCH", f"{LEASES}/{hub.name}", {"spec": {"holderIdentity": "renewed"}})
    await hub.api.read(f"{LEASES}/{hub.name}")
    await eventually(hub.reaches_cloud, "the link to be healthy")
    await reboot_offline(hub)
    assert await post(hub, "default", "offline") == 202
    await (own_cluster.rebuild() if rebuilt else restore_and_move_on(own_cluster, backup))
    await hub.link.restore()
    assert await emptied(hub, 120) == {outcome: 1}
    assert f"the cluster was {'rebuilt' if rebuilt else 'restored'}" in hub.process.log()
    assert ("offline" in await in_the_cloud(own_cluster, core_events("default"))) != rebuilt


@pytest.mark.long
async def test_a_full_disk_gives_503_and_still_lets_the_journal_be_delivered(cluster, site, namespace, small_disk):
    disk, inside = small_disk
    program = [*inside, site.bin / "yurthub"]
    hub = await site.add_hub("a", *QUICK, "--disk-cache-path", disk / "cache", program=program)
    await hub.link.cut()
    assert [await post(hub, namespace, each) for each in "abc"] == [202] * 3
    assert "No space left" in (await run(*inside, "dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k")).err
    assert await post(hub, namespace, "unkept") == 503
    await has_problem(hub, "Events are not being kept")
    await crash_offline(hub)
    await hub.link.restore()

    async def is_gone():
        return (await run(*inside, "test", "-e", disk / "cache" / "events.db")).code

    await eventually(is_gone, "the journal to be emptied")
    await has_problem(hub, "Events are not being kept", False)
    assert await journal_of(hub) == {"delivered": 3}
    assert list(await in_the_cloud(cluster, core_events(namespace))) == ["a", "b", "c"]


@pytest.fixture(scope="module")
async def recorders(tmp_path_factory):
    binary, source = tmp_path_factory.mktemp("recorders") / "recorders", Path(__file__).parent.parent / "clientgo"
    build = (need_program("go"), "build", "-mod=mod", "-buildvcs=false", "-o", binary, "./recorders")
    assert await (await asyncio.create_subprocess_exec(*build, cwd=source)).wait() == 0
    return binary


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("media", [JSON, PROTOBUF])
async def test_both_of_client_gos_recorders_are_content(cluster, hub, namespace, recorders, media):
    flags = ("--kubeconfig", await hub.client_kubeconfig(), "--namespace", namespace, "--media-type", media)
    pipe = asyncio.subprocess.PIPE
    child = await spawn(recorders, *flags, stdin=pipe, stdout=pipe, stderr=pipe)

    async def record(line, *expected):
        child.stdin.write(f"{line}\n".encode())
        api = line.partition(" ")[0]
        assert [(await child.stdout.readline()).decode() for _ in expected] == [f"{api} {each}\n" for each in expected]

    for api in ("core", "events"):
        await record(f"{api} Before{api}", "create 1")
    await hub.link.cut()
    for api in ("core", "events"):
        await record(f"{api} Before{api}", "patch NotFound", "create 2")
        await record(f"{api} During{api}", "create 1")
        await record(f"{api} During{api}", "patch 2")
    await record("core Beforecore", "patch 3")
    await hub.link.restore()
    assert await emptied(hub) == {"delivered": 4}
    await record("core Duringcore", "patch 3")
    child.stdin.close()
    assert await child.communicate() == (b"", b"")
    found = (await in_the_cloud(cluster, core_events(namespace))).values()
    counts = sorted((each["reason"], each.get("count") or each["series"]["count"]) for each in found)
    assert counts == [("Beforecore", 3), ("Beforeevents", 2), ("Duringcore", 3), ("Duringevents", 2)]
