"""The status fields, metrics and routes of each running program, against the golden files."""

from lab.fleet import add_node, agents_in, define_kinds
from lab.gateway import start_gateway
from lab.machines import make_machine
from lab.manager import install_chart, register, start_manager
from lab.processes import eventually, free_port
from lab.simulated_hubs import add_simulated_hub, hub_status
from lab.site import start_site
from tests.support.fleet import more_steps
from tests.support.golden import assert_golden, json_fields, metric_families

SERVICES = "/v1/services"


async def assert_public(name, api):
    lines = [f"GET {path}: {(await api.get(path)).status}" for path in ("/v1/healthz", "/v1/readyz", "/v1/unknown")]
    lines += json_fields(await api.read("/v1/status"))
    assert_golden(name, [*lines, *metric_families((await api.get("/metrics")).body.decode())])


async def test_hubs_a_coordinator_and_a_gateway(cluster):
    async with start_site(cluster, "public") as site:
        await site.issue_certificates("a")
        await site.start_coordinator()
        gateway = await start_gateway(site)
        relay = ("--enable-relay", "--relay-address=127.0.0.1", "--relay-port", free_port())
        images = (f"--image-registries=127.0.0.1:{free_port()}", f"--image-mirror-port={free_port()}")
        full, _ = await gateway.add_hub("a", *relay, *images, f"--image-peer-port={free_port()}", pooled=True)
        await site.leader()
        plain = await site.add_hub("b")
        for hub, source in ((full, "gateway"), (plain, "cloud")):
            await hub.api.read("/api/v1/services")
            await hub.reads_from(SERVICES, source)
        coordinator = site.coordinator_client()

        async def settled():
            pool = await coordinator.read("/pool/v1/status")
            return SERVICES in pool["resources"] and (await full.status())["relay"]["offering"] and pool

        pool = await eventually(settled, "the pool to have the Services")
        await assert_public("hub-with-everything", full.management)
        await assert_public("hub-alone", plain.management)
        await assert_public("gateway", gateway.api)
        metrics = metric_families((await coordinator.get("/metrics")).body.decode())
        assert_golden("coordinator", [*json_fields(pool), *metrics])


async def test_the_manager_and_nfd_agent(own_cluster, tmp_path):
    await install_chart(own_cluster)
    await register(own_cluster, "a", "shop")
    manager = await start_manager(own_cluster)
    await (await add_simulated_hub(own_cluster, "c", "shop")).apply(hub_status("depot", release="0.0.1"))

    async def has_everything():
        body = (await manager.api.get("/metrics")).body
        return b"ca_expiry" in body and b"yurthub_fleet_hub_info{" in body

    await eventually(has_everything, "the manager to make the pool CA, and to see the Hub")
    await assert_public("manager", manager.api)
    await define_kinds(own_cluster)
    await add_node(own_cluster, "b", {})
    machine = make_machine(tmp_path / "machine", modules=["dummy"])
    async with agents_in(tmp_path) as agents:
        flags = ("--kubeconfig", own_cluster.admin_kubeconfig, "--node-name=b", "--host-root", machine)
        agent = await agents.start("discover", *flags, "--interval=50ms")

        await more_steps(agent, 2)
        await assert_public("nfd-agent", agent.api)
