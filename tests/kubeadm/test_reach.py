"""kubectl reaches the pods of two sites that use the same private addresses, once the manual's steps are done."""

import asyncio
import contextlib
import json
import os
import re
from types import SimpleNamespace

import pytest

from kubewire.version import VERSION
from lab.kubeadm import registry
from tests.support.kubeadm import (
    BUNDLE,
    POOL_LABEL,
    add_nodes,
    install_chart,
    install_hub,
    pods_ready,
    reboot,
    routed_cluster,
    status,
    until,
    web_pod,
)
from tests.support.manual import commands, shown

MANIFEST = "/etc/kubernetes/manifests/kube-apiserver.yaml"
CONFIGURATION = "kubectl -n kube-system get configmap kubeadm-config -o jsonpath={.data.ClusterConfiguration}"
GATEWAYS = "-n yurthub-system -l app.kubernetes.io/name=yurthub-gateway"
TALKS = 'hostname | tee /www/index.html; httpd -h /www -p 8080; while read line; do echo "$(hostname) read $line"; done'
EXTENSION = """
import http.server, json, ssl

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.answer({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "lab.invalid/v1", "resources": []})

    def do_POST(self):
        uid = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]["uid"]
        response = {"uid": uid, "allowed": True, "warnings": ["the webhook was asked"]}
        self.answer({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})

server, tls = http.server.ThreadingHTTPServer(("", 8443), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/tls/tls.crt", "/tls/tls.key")
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
"""


def talker(node):
    own = {"command": ["sh", "-c", TALKS], "stdin": True}
    return web_pod(f"on-{node.name}", node, own, tolerations=[{"operator": "Exists"}], terminationGracePeriodSeconds=1)


async def add_extension(cluster):
    """Runs an aggregated API that is also a webhook for pods, and fails closed. Each call is a new connection."""
    await cluster.sh("""
        openssl req -x509 -newkey rsa:2048 -nodes -keyout e.key -out e.crt -subj /CN=e \\
          -addext subjectAltName=DNS:extension.default.svc
        kubectl create secret tls extension --cert e.crt --key e.key
        kubectl create service clusterip extension --tcp 443:8443
    """)
    own = {"image": f"{registry.HOST}/yurthub:{VERSION}", "command": ["python", "-c", EXTENSION]}
    own |= {"volumeMounts": [{"name": "tls", "mountPath": "/tls"}], "readinessProbe": {"tcpSocket": {"port": 8443}}}
    volumes = [{"name": "tls", "secret": {"secretName": "extension"}}]
    await cluster.apply(web_pod("extension", cluster.cloud, own, volumes=volumes, tolerations=[{"operator": "Exists"}]))
    await pods_ready(cluster)
    client = {
        "service": {"namespace": "default", "name": "extension"},
        "caBundle": await cluster.sh("base64 -w0 e.crt"),
    }
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
    hook = {"name": "e.lab.invalid", "clientConfig": client, "rules": [rule], "failurePolicy": "Fail"}
    hook |= {"sideEffects": "None", "admissionReviewVersions": ["v1"]}
    api = client | {"group": "lab.invalid", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
    await cluster.apply(
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
        | {"metadata": {"name": "extension"}, "webhooks": [hook]},
        {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
        | {"metadata": {"name": "v1.lab.invalid"}, "spec": api},
    )
    await extensions_work(cluster)


async def why_extensions_fail(cluster):
    asked = await cluster.run("kubectl run x --image x --dry-run=server; kubectl get --raw /apis/lab.invalid/v1")
    return "" if "the webhook was asked" in asked.err and "APIResourceList" in asked.out else asked.err or asked.out


async def extensions_work(cluster):
    async def work():
        return not await why_extensions_fail(cluster)

    await until(work, "the webhook and the aggregated API to answer", 300)


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("reach"), programs) as cluster:
        await install_chart(cluster, release)
        shop, depot = await cluster.add_site(), await cluster.add_site()
        tills, (kiosk,) = await asyncio.gather(
            add_nodes(cluster, shop, "till-1", "till-2"), add_nodes(cluster, depot, "kiosk")
        )
        assert kiosk.addresses == tills[0].addresses
        await cluster.sh(f"kubectl label node till-1 till-2 {POOL_LABEL}=shop")
        await cluster.apply(*map(talker, (cluster.cloud, *tills, kiosk)))
        await pods_ready(cluster)
        await asyncio.gather(*(install_hub(it, release, "--enable-relay") for it in tills), install_hub(kiosk, release))
        await add_extension(cluster)
        cloud = cluster.cloud
        cloud.copy(release / f"{BUNDLE}.tar.gz")
        # As Debian names a machine. /etc/hosts is not how the apiserver finds any other node.
        await cloud.sh("sed -i 's/^.* cloud$/127.0.1.1 cloud/' /etc/hosts")
        await cluster.sh("head -c 5M /dev/urandom > large")
        before = await cloud.sh(f"cat {MANIFEST}"), await cluster.sh(CONFIGURATION)
        yield SimpleNamespace(
            cluster=cluster, cloud=cloud, shop=shop, depot=depot, tills=tills, kiosk=kiosk, before=before
        )


async def is_reached(cluster, node):
    async def answers():
        return (await cluster.run(f"kubectl exec on-{node.name} -- hostname")).out == f"on-{node.name}\n"

    await until(answers, f"{node.name} to be reached", 300)


async def every_command_works(cluster, node):
    await is_reached(cluster, node)
    pod, word = f"on-{node.name}", os.urandom(4).hex()
    assert (await cluster.sh(f"kubectl logs {pod}")).startswith(f"{pod}\n")
    assert f'"nodeName":"{node.name}"' in await cluster.sh(f"kubectl get --raw /api/v1/nodes/{node.name}/proxy/pods")
    await cluster.sh(f"""
        appears() {{ timeout 60 sh -c 'until grep -q "$0" "$1"; do sleep 0.1; done' "$@"; }}
        trap 'kill $(jobs -p)' EXIT
        rm -f back typed; : > followed; : > attached; : > forwarding; mkfifo typed; exec 3<> typed
        kubectl logs -f {pod} > followed 2>&1 &
        appears {pod} followed
        kubectl attach -i {pod} < typed > attached 2>&1 &
        echo {word} >&3
        appears '{pod} read {word}' attached
        appears '{pod} read {word}' followed

        kubectl cp large {pod}:/tmp/large
        kubectl cp {pod}:/tmp/large back
        cmp large back

        kubectl port-forward {pod} 18080:8080 > forwarding 2>&1 &
        appears Forwarding forwarding
        test "$(busybox wget -qO- http://127.0.0.1:18080)" = {pod}
    """)


async def test_the_installer_undoes_its_changes_if_the_apiserver_does_not_come_back(lab):
    install, selector = commands("reach", "Turn it on")[1].strip(), "/etc/yurthub-egress/selector.yaml"
    damage = f"(until [ -s {selector} ]; do sleep 0.1; done; echo broken > {selector}) &"
    outcome = await lab.cloud.run(f"{damage}\n{install} --timeout 45s", timeout=600)
    assert (outcome.code, outcome.out.splitlines()[-1:]) == (1, ["The apiserver is back as it was."]), outcome
    assert (await lab.cloud.sh(f"cat {MANIFEST}"), await lab.cluster.sh(CONFIGURATION)) == lab.before
    assert "egress" not in await lab.cloud.sh("ls /etc /etc/systemd/system /var/lib /run; cat /etc/passwd /etc/group")
    assert "egress" not in await lab.cluster.sh("kubectl get clusterroles,clusterrolebindings")


async def test_every_command_reaches_both_sites_and_the_cloud(lab):
    cluster, (in_cloud, on_control_plane) = lab.cluster, commands("reach", "Turn it on")
    await extensions_work(cluster)
    await cluster.sh(in_cloud)
    assert (await lab.cloud.sh(on_control_plane)).endswith(shown("reach", "text")[1])
    for node in (lab.tills[0], lab.kiosk, lab.cloud):
        await every_command_works(cluster, node)
    await is_reached(cluster, lab.tills[1])
    shows = await cluster.sh(*commands("reach", "Check it"))
    assert shows.startswith("ok")
    assert re.findall(r"(\S+) +true", shows) == ["kiosk", "till-1", "till-2"]

    apiserver = await lab.cloud.running("kube-apiserver")
    await lab.cloud.sh(on_control_plane)
    assert await lab.cloud.running("kube-apiserver") == apiserver
    await is_reached(cluster, lab.kiosk)


async def test_a_copy_that_outlasts_the_apiservers_pings_arrives_whole(lab):
    """The command ends long before its output has crossed the link."""
    await lab.depot.run(
        "tc", "qdisc", "replace", "dev", "eth0", "root", "tbf", "rate", "3mbit", "burst", "16kb", "latency", "1s"
    )
    await lab.cluster.sh(
        "kubectl cp large on-kiosk:/tmp/large; rm -f back; kubectl cp on-kiosk:/tmp/large back; cmp large back"
    )
    await lab.depot.run("tc", "qdisc", "delete", "dev", "eth0", "root")


async def test_a_node_that_claims_anothers_name_and_address_gets_none_of_its_traffic(lab):
    cluster, kiosk = lab.cluster, lab.kiosk
    await kiosk.sh("systemctl stop kubelet")  # or it would correct the claim
    addresses = [
        {"type": "Hostname", "address": "till-1"},
        {"type": "InternalIP", "address": lab.tills[0].addresses[0]},
    ]
    patch = json.dumps({"status": {"addresses": addresses}})
    await cluster.sh(f"kubectl patch node kiosk --subresource status --type merge -p '{patch}'")
    await kiosk.sh("""nft -f - <<< 'table inet seen { chain in {
        type filter hook input priority 0; tcp dport 10250 counter; }; }'""")
    await every_command_works(cluster, lab.tills[0])

    await cluster.sh("kubectl logs on-till-1")  # the apiserver keeps this connection, and asks for no new one
    await lab.shop.cut()
    new, kept = await asyncio.gather(*map(cluster.run, ["kubectl exec on-till-1 -- true", "kubectl logs on-till-1"]))
    assert re.search("node till-1(: it)? is offline", new.err), new
    assert re.search("EOF|connection reset|is offline", kept.err), kept

    async def names_the_cause():
        return "node till-1 is offline" in (await cluster.run("kubectl logs on-till-1")).err

    await until(names_the_cause, "kubectl logs to name the cause")
    assert "counter packets 0 " in await kiosk.sh("nft list table inet seen")
    await lab.shop.mend()
    await kiosk.sh("systemctl start kubelet")
    for node in (*lab.tills, kiosk):
        await is_reached(cluster, node)
    assert "counter packets 0 " not in await kiosk.sh("nft list table inet seen")


async def test_through_a_relaying_neighbour(lab):
    till = lab.tills[1]
    await lab.shop.run("nft", f"add rule inet router link ip saddr {till.addresses[0]} oifname eth0 drop")

    async def is_relayed():
        found = await status(till)
        return found["relay"]["via"] == "till-1" and found["tunnel"]["connected"]

    await until(is_relayed, "till-2 to go through till-1")
    await every_command_works(lab.cluster, till)
    await lab.shop.mend()


async def test_through_an_http_proxy(lab):
    kiosk, settings = lab.kiosk, lab.cluster.folder / "tinyproxy.conf"
    settings.write_text(f'Port 3128\nBasicAuth USER PASSWORD\nPidFile "{settings}.pid"\n')
    await lab.depot.run("tinyproxy", "-c", settings)
    try:
        # The router has no DNS, and its /etc/hosts is this computer's.
        await kiosk.sh("yurthub install --server-addr 198.51.100.2:6443")
        await kiosk.sh(*commands("operate", "Use an HTTP proxy"))
        await lab.depot.cut()  # what the router forwards, but not what its proxy sends
        await every_command_works(lab.cluster, kiosk)
    finally:
        await lab.depot.mend()
        await kiosk.sh("rm -f /etc/yurthub/environment; systemctl restart yurthub")
        os.kill(int(settings.with_suffix(".conf.pid").read_text()), 9)


@contextlib.asynccontextmanager
async def extensions_never_fail(cluster):
    done, outcomes = asyncio.Event(), []

    async def ask():
        while not done.is_set():
            outcomes.append(await why_extensions_fail(cluster))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(ask())
        yield
        done.set()
    assert set(outcomes) == {""}


async def test_webhooks_and_aggregated_apis_need_no_gateway(lab):
    cluster, deployment = lab.cluster, "-n yurthub-system deployment/yurthub-gateway"
    await extensions_work(cluster)
    async with extensions_never_fail(cluster):
        one, other = (await cluster.sh(f"kubectl get pods {GATEWAYS} -o name")).split()
        for each in (one, other):
            await cluster.sh(f"kubectl -n yurthub-system delete {each}")
            for node in (lab.tills[0], lab.kiosk):
                await is_reached(cluster, node)
            await cluster.sh(f"kubectl rollout status {deployment}")

        await cluster.sh(
            f"kubectl scale {deployment} --replicas 0; kubectl wait pods {GATEWAYS} --for delete --timeout 2m"
        )
        assert "node kiosk is reached through a gateway, and" in (await cluster.run("kubectl logs on-kiosk")).err
        await every_command_works(cluster, lab.cloud)
        await cluster.sh(f"kubectl scale {deployment} --replicas 2")
        await is_reached(cluster, lab.kiosk)


async def test_the_proxy_comes_back_after_a_crash_and_a_reboot_while_a_webhook_fails_closed(lab):
    await lab.cloud.sh("systemctl kill --signal KILL yurthub-egress.service")
    assert await why_extensions_fail(lab.cluster) == ""
    await reboot(lab.cloud)
    await extensions_work(lab.cluster)
    await is_reached(lab.cluster, lab.kiosk)


async def test_kubeadm_keeps_it_when_it_upgrades_and_renews_certificates(lab):
    cloud, files = lab.cloud, f"cat {MANIFEST}; echo ---; cat /etc/kubernetes/pki/apiserver-kubelet-client.crt"
    await pods_ready(lab.cluster, cloud)
    before = (await cloud.sh(files)).split("---\n", 1)
    # conda-forge's CoreDNS is older than the add-on's Corefile, and the lab's sandbox image cannot run kubeadm's Job.
    leaves_out = "--skip-phases addon --ignore-preflight-errors CreateJob"
    await cloud.kubeadm(f"kubeadm upgrade apply $(kubeadm version -o short) --yes {leaves_out}")
    after = (await cloud.sh(files)).split("---\n", 1)
    assert [one != other for one, other in zip(before, after, strict=True)] == [True, True]
    await extensions_work(lab.cluster)
    await every_command_works(lab.cluster, lab.kiosk)


async def test_a_machine_can_be_prepared_before_it_joins(lab):
    (prepare,), (remove, _) = commands("reach", "Add a control-plane node"), commands("reach", "Turn it off")
    machine = await lab.cluster.add_machine("cloud-2", lab.cluster.internet, 3)
    machine.copy(lab.cluster.folder / "dist" / f"{BUNDLE}.tar.gz")
    await machine.sh(f"tar xzf {BUNDLE}.tar.gz; {prepare}")
    mounted = re.findall(r"path: (\S*yurthub-egress\S*)", await lab.cloud.sh(f"cat {MANIFEST}"))
    assert len(mounted) == 3
    await machine.sh(f"ls {' '.join(mounted)}; systemctl is-active yurthub-egress.service; {remove}")
    await machine.power_off()


async def test_a_node_opts_out(lab):
    await lab.kiosk.sh(*commands("reach", "Leave a node out"))

    async def has_none():
        return "node kiosk has no tunnel: cannot connect to" in (await lab.cluster.run("kubectl logs on-kiosk")).err

    await until(has_none, "the node's address to be dialled")
    await is_reached(lab.cluster, lab.tills[0])
    assert "Tunnel: connected to " in await lab.tills[0].sh("yurthub status")
    await lab.tills[0].sh("yurthub uninstall")
    assert "yurthub.io/tunnel" not in (await lab.cluster.get(f"node {lab.tills[0].name}"))["metadata"]["annotations"]


async def test_the_way_out(lab):
    cluster, (on_control_plane, in_cloud) = lab.cluster, commands("reach", "Turn it off")
    await cluster.sh(in_cloud)
    await cluster.sh("helm uninstall yurthub -n yurthub-system")
    await lab.cloud.sh("systemctl restart yurthub-egress.service")
    assert await why_extensions_fail(cluster) == ""
    await is_reached(cluster, lab.cloud)

    await lab.cloud.sh(on_control_plane)
    assert "egress" not in await lab.cloud.sh(f"cat {MANIFEST}; ls /etc /etc/systemd/system /var/lib /run")
    assert "address-types=InternalIP,ExternalIP,Hostname\n" in await lab.cloud.sh(f"cat {MANIFEST}")
    assert not re.search("egress|address-types", await cluster.sh(CONFIGURATION))
    await extensions_work(cluster)
    await is_reached(cluster, lab.cloud)
