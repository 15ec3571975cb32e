"""Operating a hub: its commands, its endpoints, its logs and its end."""

import json
import signal

from prometheus_client.parser import text_string_to_metric_families

from lab.processes import run
from lab.rollout import SLICES, SLICES_PATH
from lab.watchers import Watcher, frames


async def test_status_health_and_metrics_describe_a_follower(cluster, shared_site, follower):
    listed = await follower.api.read(SLICES_PATH)
    leader = await shared_site.leader()
    status = json.loads((await follower.command("status", "-o", "json")).checked())
    expected = {"node": follower.name, "pool": shared_site.pool, "role": "follower", "leader": leader.name}
    assert expected.items() <= status.items()
    assert status["cloud"]["healthy"] is True
    mirror = status["resources"][SLICES]
    assert (mirror["source"], mirror["synced"], mirror["objects"]) == ("coordinator", True, len(listed["items"]))
    assert int(mirror["resourceVersion"]) >= int(listed["metadata"]["resourceVersion"])
    assert f"follower ({leader.name} holds the pool's lease)" in (await follower.command("status")).checked()
    assert (await follower.command("health")).checked() == "healthy\n"
    assert (await follower.management.get("/v1/healthz")).status == 200
    assert (await follower.management.get("/v1/nothing")).status == 404

    await follower.api.get("/apis/invented.example.com/v1/labels")
    metrics = (await follower.management.get("/metrics")).body.decode()
    assert "invented" not in metrics
    assert {"yurthub_link_bytes", "process_resident_memory_bytes"} <= {
        each.name for each in text_string_to_metric_families(metrics)
    }


async def test_sigterm_ends_watches_cleanly_and_exits_with_0(site):
    (hub,) = await site.start_pool("a", "--log-format", "json")
    mirrored = await hub.api.open("GET", f"{SLICES_PATH}?watch=1&resourceVersion=0")
    proxied = await hub.api.open("GET", "/apis/storage.k8s.io/v1/csidrivers?watch=1&resourceVersion=0")
    async with Watcher(site.coordinator_client(), f"{SLICES_PATH}?watch=1&resourceVersion=0") as at_coordinator:
        assert await hub.process.stop(signal.SIGTERM) == 0
        assert await site.coordinator.stop(signal.SIGTERM) == 0
        await at_coordinator.wait_until_ended()
    async for _ in frames(mirrored):  # raises if the stream was broken off
        pass
    proxied.close()
    lines = [json.loads(line) for line in hub.process.log().splitlines()]
    assert {line["level"] for line in lines} == {"info"}
    assert lines[-1]["event"] == "the hub has stopped"
    assert (await hub.command("health")).code == 2
    assert (await hub.command("status")).code == 2


async def test_a_port_or_a_data_folder_in_use_ends_start_up_with_one_line(site):
    (hub,) = await site.start_pool("a")
    second = await run(*hub.process.command)
    assert (second.code, second.err) == (
        2,
        f"yurthub: --serve-port: cannot listen on 127.0.0.1 port {hub.serve_port}: Address already in use\n",
    )
    second = await run(*site.coordinator.command)
    assert (second.code, second.err) == (
        2,
        f"pool-coordinator: {site.folder}/coordinator/store.db: another process is using it\n",
    )


async def test_a_cache_folder_that_cannot_be_used_degrades_health_but_not_the_proxy(site):
    (site.folder / "a-file").touch()
    hub = await site.add_hub("a", "--disk-cache-path", site.folder / "a-file" / "cache")
    assert (await hub.api.read("/api/v1/services"))["items"]
    health = await hub.command("health")
    assert (health.code, "a-file/cache: Not a directory" in health.out) == (1, True)


async def test_an_embedded_coordinator_that_cannot_run_yet_does_not_stop_the_proxy(site):
    hub = await site.make_hub("a", "--embed-coordinator", f"127.0.0.1:{site.coordinator_port}", pooled=True)
    # SQLite cannot make its log where a folder is, much as on a full disk.
    (obstacle := hub.folder / "coordinator" / "store.db-wal").mkdir(parents=True)
    await hub.start()
    assert (await hub.api.read("/api/v1/services"))["items"]
    health = await hub.command("health")
    assert (health.code, "the embedded coordinator is not running" in health.out) == (1, True)
    obstacle.rmdir()
    assert await site.leader() is hub
