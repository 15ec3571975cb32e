"""The link works, and something answers at its far end, but the cloud is of no use."""

import asyncio
import contextlib
import time
from collections import defaultdict
from itertools import pairwise

import h2.config
import h2.connection
import pytest

from kubewire.errors import ApiError
from kubewire.server.listener import listen, status_reply
from lab.outages import etcd_dead, etcd_frozen, failing_balancer, leading_to
from lab.processes import eventually, free_port
from lab.rollout import SLICES_PATH, slices_in
from tests.support.objects import small_slice
from tests.support.offline import go_online

NODES = "/api/v1/nodes"


async def has_read(hub):
    """Reads of a mirror and of the cache, with their answers."""
    await hub.cluster.admin.write("POST", NODES, {"metadata": {"name": hub.name}})
    targets = (f"{NODES}/{hub.name}", "/api/v1/namespaces/default/services/kubernetes", "/api/v1/services")
    await hub.api.read(targets[-1])
    answers = {target: content(await hub.api.get(target)) for target in targets}
    await hub.cache_saved()
    return answers


def content(reply):
    return reply.checked().json.get("items", reply.json)


async def answers_as_before(hub, answers):
    for target, before in answers.items():
        reply = await hub.api.get(target)
        assert (content(reply), "out of date" in reply.headers["Warning"]) == (before, True)


async def health_says(hub, why):
    async def said():
        outcome = await hub.command("health")
        return outcome.code == 1 and why in outcome.out + outcome.err

    await eventually(said, f"health to say {why!r}", longest_pause=1)


@pytest.mark.long
@pytest.mark.parametrize("outage", [etcd_dead, etcd_frozen])
async def test_without_etcd_a_running_hub_and_a_restarted_one_answer_from_the_cache(own_cluster, own_site, outage):
    running, restarted = await asyncio.gather(own_site.add_hub("a"), own_site.add_hub("b"))
    answers = {hub: await has_read(hub) for hub in (running, restarted)}
    async with outage(own_cluster, []):
        await restarted.process.kill()
        await restarted.start()
        await asyncio.gather(*(answers_as_before(hub, answers[hub]) for hub in answers))
        for hub in answers:
            await health_says(hub, "the apiserver cannot reach its etcd")
            write = await hub.api.call("PATCH", f"{NODES}/{hub.name}", {"metadata": {"labels": {"a": "b"}}})
            assert (write.status, "etcd" in write.json["message"]) == (503, True)
    for hub in answers:
        await go_online(hub)
        await eventually(hub.reaches_cloud, "the link to be healthy")


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (503, "<h1>Service Unavailable</h1>"),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [(500, "no healthy upstream"), (404, "default backend")]
        ),
    ],
)
async def test_a_balancers_error_is_not_passed_on(cluster, site, status, body):
    hub = await site.add_hub("a")
    answers = await has_read(hub)
    async with failing_balancer(cluster, [hub.link], status, body):
        await answers_as_before(hub, answers)
        await health_says(hub, f"it answers HTTP {status}, and is not an apiserver")
        assert (await hub.api.get("/api/v1/never-read")).json["reason"] == "ServiceUnavailable"
    await go_online(hub)


@pytest.mark.long
@pytest.mark.parametrize("protocol", ["h2", "http/1.1"])
async def test_a_balancer_that_waits_for_a_frozen_apiserver_is_an_outage(cluster, site, protocol):
    async def answer_only_pings(reader, writer):
        state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        state.initiate_connection()
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65536):
                if protocol == "h2":
                    state.receive_data(data)
                    writer.write(state.data_to_send())

    hub, port, tls = await site.add_hub("a"), free_port(), cluster.server_tls()
    answers = await has_read(hub)
    tls.set_alpn_protocols([protocol])
    async with await asyncio.start_server(answer_only_pings, "127.0.0.1", port, ssl=tls), leading_to(port, [hub.link]):
        await answers_as_before(hub, answers)
        await health_says(hub, "it takes requests, and does not answer them")


async def test_one_aggregated_apis_503_and_a_webhooks_500_are_passed_on_for_one_check(own_cluster, own_site):
    admin, hub = own_cluster.admin, await own_site.add_hub("a", "--heartbeat-interval-seconds=3600")
    service = {"namespace": "default", "name": "missing"}
    spec = {"group": "broken.example.com", "version": "v1", "service": service, "insecureSkipTLSVerify": True}
    spec |= {"groupPriorityMinimum": 1, "versionPriority": 1}
    api = {"metadata": {"name": "v1.broken.example.com"}, "spec": spec}
    await admin.write("POST", "/apis/apiregistration.k8s.io/v1/apiservices", api)
    rule = {"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["events"]}
    hook = {"name": "broken.example.com", "clientConfig": {"url": f"https://127.0.0.1:{free_port()}"}, "rules": [rule]}
    hooks = {
        "metadata": {"name": "broken"},
        "webhooks": [hook | {"sideEffects": "None", "admissionReviewVersions": ["v1"]}],
    }
    await admin.write("POST", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", hooks)
    await eventually(hub.reaches_cloud, "the link to be healthy")

    async def both_fail():
        event = {"metadata": {"generateName": "e"}, "involvedObject": {"namespace": "default"}}
        write = await hub.api.call("POST", "/api/v1/namespaces/default/events", event)
        return [(await hub.api.get("/apis/broken.example.com/v1")).status, write.status] == [503, 500]

    await eventually(both_fail, "the API and the webhook to be in use")
    assert all([await both_fail() for _ in range(20)])
    assert len([each for each in own_cluster.audited() if each.uri == "/readyz"]) == 1
    assert "not healthy" not in hub.process.log()


@pytest.mark.long
async def test_an_idle_hub_sends_no_request(cluster, site, namespace):
    hub = await site.add_hub("a", "--heartbeat-interval-seconds=1")
    await cluster.admin.write("POST", slices_in(namespace), small_slice("one"))
    await hub.api.read(SLICES_PATH)

    def requests():
        """But for the filters' ConfigMap, which this cluster forbids, and the hub so asks for again."""
        own = (each for each in cluster.audited() if each.user == f"system:node:{hub.name}")
        return [each.uri for each in own if each.resource != "configmaps"]

    async def a_ping():
        before = hub.link.bytes_up
        await eventually(lambda: hub.link.bytes_up > before, "a heartbeat")

    for _ in range(3):
        await a_ping()
    before = requests()
    for _ in range(4):
        await a_ping()
    assert requests() == before


async def test_each_of_the_hubs_own_requests_honours_retry_after_with_jitter(cluster, site):
    times, wait = defaultdict(list), 2

    async def busy(request):
        times[request.path].append(time.monotonic())
        return status_reply(ApiError(429, "TooManyRequests", "busy", {"retryAfterSeconds": wait}))

    hub, port = await site.add_hub("a", "--nodepool-name=shop"), free_port()
    for target in (SLICES_PATH, "/api/v1/services"):
        await hub.api.read(target)

    def gaps():
        """Requests that left together were all sent before the first refusal came."""
        own = (each for path, each in times.items() if path != "/readyz")
        return [later - earlier for each in own for earlier, later in pairwise(each) if later - earlier > 0.5]

    async with listen(busy, "127.0.0.1", port, flag="--port", tls=cluster.server_tls()), leading_to(port, [hub.link]):
        await eventually(lambda: len(gaps()) >= 6, "the hub to try again")
        assert await hub.reaches_cloud()
    # Lower bounds, by the server's clock: a slow machine cannot fail them.
    assert min(gaps()) >= wait
    assert max(gaps()) > wait * 1.1
