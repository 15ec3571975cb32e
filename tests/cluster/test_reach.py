"""A real apiserver reaches kubelets through its egress selector, the egress proxy, a gateway and a hub.

The kubelets are stand-ins that serve logs. tests/kubeadm/test_reach.py has real ones.
"""

import asyncio
import base64
import contextlib
import os
import signal

import pytest
from aiohttp import web

from kubewire.client.dial import Endpoint, Traffic, dial
from kubewire.errors import LinkError
from lab.charts import helm
from lab.cluster import client_tls
from lab.manager import CHART, CLOUD_LABEL, NAMESPACE, helm_target
from lab.processes import Daemon, accepts_connections, eventually, free_port
from lab.tunnel import start_tunnel_lab
from poolapi.tunnel.connection import RefusedError, TunnelConnection
from poolapi.tunnel.names import ANNOTATION, MOST_STREAMS_OF_A_NODE, SERVER_NAME
from tests.cluster.conftest import checked_site
from tests.support.needs import need_program
from yurthub.tunnel.client import SHORTEST_QUIET

PODS = "/api/v1/namespaces/default/pods"
LARGE = base64.b64encode(os.urandom(3 * 2**20))


@pytest.fixture(scope="module")
async def lab(tmp_path_factory):
    async with start_tunnel_lab(tmp_path_factory.mktemp("reach")) as running:
        account = {"metadata": {"name": "default"}}
        await running.cluster.admin.write("POST", "/api/v1/namespaces/default/serviceaccounts", account)
        yield running
        assert not [each for each in (running.egress, *running.gateways) if "Traceback" in each.process.log()]


@pytest.fixture
async def site(lab):
    async with checked_site(lab.cluster) as running:
        yield running
    lab.service.target_port = lab.gateways[0].hub_port
    await lab.service.restore()
    await asyncio.gather(*(it.process.start() for it in (lab.egress, *lab.gateways) if not it.process.running))


async def serve(site, handle, hosts=("127.0.0.1",)):
    """Returns the port of a TLS server on loopback, and what stops it."""
    tls, identity = site.cluster.server_tls(), site.cluster.identity("server", hosts=hosts)
    tls.load_cert_chain(identity.certificate, identity.key)
    runner, port = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    site.on_close(runner.cleanup)
    return port, runner


class Node:
    """A Node with one pod, whose kubelet answers each request for logs with the node's name."""

    def __init__(self, lab, site, short):
        self.lab, self.site, self.short, self.name = lab, site, short, site.node_name(short)
        self.path, self.requests = f"/api/v1/nodes/{self.name}", 0

    async def register(self, address="127.0.0.1", labels=None):
        """The address is this very machine, so that a wrong direct dial would reach a kubelet."""
        admin = self.lab.cluster.admin
        self.port, self.kubelet = await serve(self.site, self._answer)
        await admin.write("POST", "/api/v1/nodes", {"metadata": {"name": self.name, "labels": labels or {}}})
        await self.claim(self.name, address, self.port)
        spec = {"nodeName": self.name, "containers": [{"name": "c", "image": "none"}]}
        await admin.write("POST", PODS, {"metadata": {"name": self.name}, "spec": spec})
        await eventually(lambda: self.name in self.lab.hosts_file.read_text().split(), "the proxy to list the node")
        return self

    async def claim(self, host_name, address, port):
        addresses = [{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": host_name}]
        status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}
        await self.lab.cluster.admin.write("PATCH", f"{self.path}/status", {"status": status})

    async def _answer(self, request):
        self.requests += 1
        reply = web.Response(body=LARGE if "timestamps" in request.query else self.name.encode())
        reply.force_close()  # so that each request is a CONNECT
        return reply

    async def start_hub(self, *flags, **settings):
        own = ("--enable-tunnel", "--kubelet-address", f"127.0.0.1:{self.port}")
        self.hub = await self.site.add_hub(self.short, *own, *flags, **settings)
        await self.becomes_routed()
        return self

    async def is_annotated(self):
        return ANNOTATION in (await self.lab.cluster.admin.read(self.path))["metadata"].get("annotations", {})

    async def becomes_routed(self):
        async def is_refused_another_port():
            return "only to kubelet's port" in await connect(self.lab, f"{self.name}:{self.lab.cluster.port}")

        await eventually(is_refused_another_port, f"the proxy to use the tunnel of {self.name}")

    async def logs(self, query=""):
        """The logs, or the apiserver's error."""
        reply = await self.lab.cluster.admin.get(f"{PODS}/{self.name}/log{query}")
        return reply.body.decode() if reply.status == 200 else reply.json["message"]

    async def logs_have(self, text):
        async def have():
            return text in await self.logs()

        await eventually(have, f"the logs of {self.name} to say {text}")

    async def is_reached(self):
        async def answers():
            return await self.logs() == self.name

        await eventually(answers, f"{self.name} to be reached")


async def edge_node(lab, site, short, *flags, **settings):
    return await (await Node(lab, site, short).register()).start_hub(*flags, **settings)


async def connect(lab, target, keep=None):
    """Asks the proxy as the apiserver does, and returns the status line."""
    reader, writer = await asyncio.open_unix_connection(lab.socket)
    with contextlib.ExitStack() as stack:
        (keep or stack).callback(writer.close)
        writer.write(f"CONNECT {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        return (await reader.readuntil(b"\r\n\r\n")).decode().partition("\r\n")[0]


async def ask_gateway(lab, port, identity, node, kubelet_port):
    """Opens a stream as an egress proxy would. Returns why that failed, or nothing."""
    tls = client_tls(lab.pki / "ca.crt", identity)
    connection = TunnelConnection(
        await dial(Endpoint("127.0.0.1", port, server_name=SERVER_NAME), tls, Traffic(), 30), 1
    )
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(connection.run())
        try:
            await connection.open(node, kubelet_port)
        except (LinkError, RefusedError) as error:
            return str(error)
        finally:
            running.cancel()
    return ""


async def test_each_node_is_reached_under_its_own_name_whatever_another_claims(lab, site):
    one, other = await asyncio.gather(edge_node(lab, site, "a"), edge_node(lab, site, "b"))
    assert (await lab.cluster.kubectl("logs", one.name)).checked() == one.name
    assert await other.logs("?timestamps=true") == LARGE.decode()
    tunnel = {"connected": True, "server": f"127.0.0.1:{lab.service.port}", "keepAliveSeconds": 150}
    assert (await other.hub.status())["tunnel"].items() > tunnel.items()
    assert (
        b'yurthub_tunnel_connection_bytes_total{direction="sent"} 4.'
        in (await other.hub.management.get("/metrics")).body
    )

    await other.claim(one.name, "127.0.0.1", other.port)
    other.requests = 0
    assert await one.logs() == one.name
    await one.hub.process.stop()
    said = (await lab.cluster.kubectl("logs", one.name)).err
    assert f"node {one.name} is offline, or its hub is stopped or cannot reach the gateway" in said
    assert other.requests == 0


async def test_only_an_egress_proxy_opens_a_stream_and_only_to_kubelet(lab, site):
    node, gateway, cluster = await edge_node(lab, site, "a"), lab.gateways[0], lab.cluster
    assert await ask_gateway(lab, gateway.egress_port, lab.identity, node.name, node.port) == ""
    for identity in (
        node.hub.identity,
        cluster.identity("admin", "system:masters"),
        cluster.identity("yurthub:egress:x"),
    ):
        said = await ask_gateway(lab, gateway.egress_port, identity, node.name, node.port)
        assert said == "the certificate is not an egress proxy's"
    assert await ask_gateway(lab, gateway.egress_port, None, node.name, node.port)
    assert await ask_gateway(lab, gateway.hub_port, cluster.node_identity("other"), node.name, node.port)

    # The Node's own claim of another port gets past the proxy, but not past the hub.
    await node.claim(node.name, "127.0.0.1", node.hub.serve_port)
    await node.logs_have(f"its tunnel leads only to kubelet's port, which its hub takes to be {node.port}")
    await node.claim(node.name, "127.0.0.1", node.port)
    await node.is_reached()

    with contextlib.ExitStack() as held:

        async def is_idle():
            return not (await gateway.status())["tunnel"]["streams"]

        await eventually(is_idle, "earlier streams to end")
        target = f"{node.name}:{node.port}"
        assert {await connect(lab, target, held) for _ in range(MOST_STREAMS_OF_A_NODE)} == {"HTTP/1.1 200 OK"}
        assert f"limit of {MOST_STREAMS_OF_A_NODE} connections" in await node.logs()
    await node.is_reached()
    await node.kubelet.cleanup()
    assert f"its hub cannot reach kubelet at 127.0.0.1:{node.port}: Connection refused" in await node.logs()


async def test_a_hub_is_found_at_whichever_gateway_has_its_live_connection(lab, site):
    node, (first, second) = await edge_node(lab, site, "a"), lab.gateways
    lab.service.target_port = second.hub_port
    await first.process.stop()
    await second.holds(node.name)
    assert await node.logs() == node.name
    await first.process.start()

    # A second process of the same node is to the gateways a hub that has reconnected, and left a dead connection.
    node.hub.process.send_signal(signal.SIGSTOP)
    lab.service.target_port = first.hub_port
    again = await site.make_hub("again", "--enable-tunnel", "--kubelet-address", f"127.0.0.1:{node.port}")
    again.process.command += ["--node-name", node.name, "--kubeconfig", node.hub.kubeconfig]
    await again.start()
    await first.holds(node.name)
    assert node.name in (await second.status())["tunnel"]["hubs"]
    assert await node.logs() == node.name


async def test_with_every_gateway_down_all_else_is_still_reached(lab, site):
    admin, edge = lab.cluster.admin, await edge_node(lab, site, "a")
    plain = await Node(lab, site, "plain").register()
    cloud = await Node(lab, site, "cloud").register(labels={CLOUD_LABEL: "true"})
    await admin.write("PATCH", cloud.path, {"metadata": {"annotations": {ANNOTATION: "true"}}})

    async def review(request):
        uid = (await request.json())["request"]["uid"]
        response = {"uid": uid, "allowed": False, "status": {"message": "the webhook says no"}}
        return web.json_response({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

    port, _ = await serve(site, review, hosts=("hook.default.svc",))
    service = {"metadata": {"name": "hook"}, "spec": {"type": "ExternalName", "externalName": "localhost"}}
    await admin.write("POST", "/api/v1/namespaces/default/services", service)
    client = {"service": {"namespace": "default", "name": "hook", "port": port}}
    client["caBundle"] = base64.b64encode(lab.cluster.ca_file.read_bytes()).decode()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["limitranges"], "operations": ["CREATE"]}
    hook = {"name": "hook.lab.invalid", "clientConfig": client, "rules": [rule], "sideEffects": "None"}
    hooks = {"metadata": {"name": "hook"}, "webhooks": [hook | {"admissionReviewVersions": ["v1"]}]}

    await asyncio.gather(*(each.process.kill() for each in lab.gateways))
    await admin.write("POST", "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations", hooks)

    async def is_refused_by_the_webhook():
        limits = '{"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "any"}}'
        return "says no" in (await lab.cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=limits)).err

    await eventually(is_refused_by_the_webhook, "the webhook's answer")
    assert b'yurthub_egress_requests_total{code="200",route="direct"}' in (await lab.egress.api.get("/metrics")).body
    assert (await plain.logs(), await cloud.logs()) == (plain.name, cloud.name)
    assert f"node {edge.name} is reached through a gateway, and none answers" in await edge.logs()
    assert edge.requests == 0

    async def reports_it():
        return any(each.startswith("the tunnel is down") for each in (await edge.hub.status())["problems"])

    await eventually(reports_it, "the hub to report its tunnel")
    await lab.gateways[0].process.start()
    await edge.is_reached()
    assert not await reports_it()


async def test_the_proxy_dials_directly_with_no_credential_and_refuses_bad_requests(lab, site):
    await lab.egress.process.kill()
    kubeconfig = lab.kubeconfig.read_bytes()
    lab.kubeconfig.unlink()
    try:
        await lab.egress.process.start()
        assert await connect(lab, f"127.0.0.1:{lab.cluster.port}") == "HTTP/1.1 200 OK"
        assert (await connect(lab, f"127.0.0.1:{(shut := free_port())}")).endswith(f":{shut}: Connection refused")
        assert await connect(lab, "127.0.0.1") == "HTTP/1.1 400 the target is not HOST:PORT"
        assert (await connect(lab, "x" * 5000)).startswith("HTTP/1.1 431")
        assert str(lab.kubeconfig) in (await lab.egress.status())["problems"][0]
        assert lab.socket.stat().st_mode & 0o777 == 0o600
    finally:
        lab.kubeconfig.write_bytes(kubeconfig)
        await lab.egress.process.kill()


@pytest.mark.long
async def test_a_link_that_has_just_died_silently_is_named_and_the_hub_returns_with_it(lab, site):
    node = await edge_node(lab, site, "a")
    for link in (lab.service, node.hub.link):
        link.stall()
    assert f"node {node.name}: it is offline: its hub has stopped answering" in await node.logs()
    await node.logs_have("is offline, or its hub is stopped")
    await eventually(lambda: "the tunnel's connection has ended" in node.hub.process.log(), "the hub to notice")
    for link in (lab.service, node.hub.link):
        await link.restore()
    await node.is_reached()


@pytest.mark.long
async def test_a_relayed_hub_is_reached_through_its_neighbour(lab, site):
    await site.issue_certificates("a", "b")
    await site.start_coordinator()
    relayed, neighbour = await asyncio.gather(
        *(edge_node(lab, site, it, "--enable-relay", "--relay-port", free_port(), pooled=True) for it in "ab")
    )
    await relayed.hub.link.cut()

    async def goes_through_the_neighbour():
        tunnel = (await relayed.hub.status())["tunnel"]
        return tunnel["connected"] and tunnel["server"].startswith("yurthub-tunnel.invalid")

    await eventually(goes_through_the_neighbour, "the tunnel to be relayed")
    assert await relayed.logs("?timestamps=true") == LARGE.decode()
    assert (await neighbour.hub.status())["relay"]["carriedBytes"] > len(LARGE)
    assert neighbour.requests == 0


@pytest.mark.long
async def test_a_hub_learns_to_ping_more_often_behind_a_proxy_that_drops_idle_connections(lab, site):
    node, port, settings = await Node(lab, site, "a").register(), free_port(), site.folder / "tinyproxy.conf"
    settings.write_text(f"Port {port}\nListen 127.0.0.1\nTimeout 24\n")
    command = (need_program("tinyproxy"), "-d", "-c", settings)
    proxy = Daemon(site.folder / "tinyproxy.log", *command, ready=lambda: accepts_connections(port))
    site.on_close(proxy.kill)
    await proxy.start()
    hub = await site.make_hub("a", "--enable-tunnel", "--kubelet-address", f"127.0.0.1:{node.port}")
    through = {"proxy-url": f"http://127.0.0.1:{port}"}
    site.cluster.kubeconfig(hub.kubeconfig, hub.link.url, hub.identity.embedded(), through)
    await hub.start()

    async def has_learnt():
        return (await hub.status()).get("tunnel", {}).get("keepAliveSeconds") == SHORTEST_QUIET

    await eventually(has_learnt, "the hub to lose two idle connections", 180, longest_pause=1)
    await node.becomes_routed()
    await node.is_reached()


@pytest.mark.long
async def test_a_node_that_opts_out_is_dialled_directly_again(lab, site):
    node = await edge_node(lab, site, "a")
    await node.hub.process.stop()
    node.hub.process.command.append("--enable-tunnel=false")
    connections = lab.service.connections
    await node.hub.start()
    await node.is_reached()
    assert (await node.is_annotated(), lab.service.connections) == (False, connections)
    assert "tunnel" not in await node.hub.status()


@pytest.mark.long
async def test_the_chart_keeps_its_certificate_and_turns_the_tunnel_off(lab, site):
    node, secret = await edge_node(lab, site, "a"), f"/api/v1/namespaces/{NAMESPACE}/secrets/yurthub-tunnel-tls"
    await lab.set_tunnel(enabled=True)
    assert (
        base64.b64decode((await lab.cluster.admin.read(secret))["data"]["tls.key"])
        == (lab.pki / "tls.key").read_bytes()
    )

    async def is_off():
        return not await node.is_annotated() and "tunnel" not in await node.hub.status()

    await lab.set_tunnel(enabled=False)
    await eventually(is_off, "the hub to close its tunnel")
    assert await node.logs() == node.name

    (await helm("uninstall", "yurthub", *helm_target(lab.cluster))).checked()
    await lab.egress.process.kill()
    await lab.egress.process.start()
    assert await node.logs() == node.name


async def test_the_chart_has_no_tunnel_by_default_and_names_what_is_missing():
    template = ("template", CHART, "--namespace", NAMESPACE)
    assert "yurthub-tunnel" not in (await helm(*template)).checked()
    on = (*template, "--set", "tunnel.enabled=true")
    assert "subjectaccessreviews" not in (await helm(*on, "-s", "templates/gateway.yaml")).checked()
    assert "tunnel.host must say" in (await helm(*on, "--set", "tunnel.service.type=LoadBalancer")).err
    assert "set tunnel.ca" in (await helm(*on, "--set", "tunnel.tlsSecret=own")).err
