"""A real kubelet behind a hub that is started with the command lines of OpenYurt's manifests.

The hub has its own /etc and /var/lib, so it finds its files where OpenYurt puts them.
"""

import json
from datetime import timedelta

import pytest
from cryptography import x509

from lab.joining import invite
from lab.node import web_pod
from lab.node.lifecycle import Node
from lab.node.machine import ROOT_ID, Machine
from lab.node.registration import admit
from lab.processes import eventually
from tests.support.accounts import grant
from tests.support.certificates import has_problem, is_healthy, requests_of
from tests.support.needs import need_real_node
from tests.support.offline import config_map
from tests.support.openyurt import EXPIRED_TOKEN, leave_certificates, ota_path, set_conditions

pytestmark = pytest.mark.long

BOOTSTRAP_FILE = "--bootstrap-file=/var/lib/yurthub/bootstrap-hub.conf"
LINES = {
    "1.2 setup": "--v=2 --server-addr={server} --node-name={node} --join-token={token}",
    "1.2 yurtadm": "--v=2 --bind-address=127.0.0.1 --server-addr={server} --node-name={node} --join-token={token}"
    " --working-mode=edge --enable-dummy-if=true --enable-node-pool=true",
    "1.7 chart": "--v=2 --bind-address=127.0.0.1 --server-addr={server} --node-name={node} --nodepool-name="
    f" {BOOTSTRAP_FILE} --working-mode=edge --namespace=kube-system",
    "1.7 cloud chart": "--v=2 --bind-address=127.0.0.1 --server-addr={server} --node-name={node} --nodepool-name=shop"
    f" {BOOTSTRAP_FILE} --working-mode=cloud --namespace=kube-system",
    "1.7 unit": f"--node-name={{node}} --nodepool-name=shop --server-addr={{server}} {BOOTSTRAP_FILE}"
    " --bind-address=127.0.0.1 --working-mode=edge --namespace=kube-system --v=2",
    "1.7 converted": "--node-name={node} --nodepool-name=shop --server-addr={server}"
    " --bootstrap-mode=kubeletcertificate --bind-address=127.0.0.1 --working-mode=edge --namespace=kube-system --v=2",
}
OWN_FOLDERS = 'mount -n --bind "$0/etc" /etc && mount -n --bind "$0/var-lib" /var/lib && exec "$@"'


class OpenYurtNode(Node):
    async def _write_settings(self):
        """kubelet's kubeconfig names a user that it does not define."""
        await super()._write_settings()
        context = {"cluster": "default-cluster", "namespace": "default", "user": "default-auth"}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "default-cluster", "cluster": {"server": self.hub.api.url}}],
            "contexts": [{"name": "default-context", "context": context}],
            "current-context": "default-context",
        }
        static = {"staticPodPath": "/opt/config/manifests", "fileCheckFrequency": "1s"}
        kubelet = json.loads((self.machine.config / "kubelet.json").read_text()) | static
        for name, document in (("kubeconfig", kubeconfig), ("kubelet.json", kubelet)):
            self.machine.write_config(name, json.dumps(document).encode())


@pytest.fixture(scope="module")
def cluster(kubeadm_cluster):
    need_real_node()
    return kubeadm_cluster


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


async def make_node(site, line, token):
    """With the CA that kubeadm leaves, and switched off."""
    hub, folder = await site.make_hub("a"), site.folder / "machine"
    machine = Machine(folder, hub.name)
    put(hub.folder / "etc/kubernetes/pki/ca.crt", site.cluster.ca_file.read_bytes())
    (hub.folder / "var-lib/yurthub").mkdir(parents=True)
    # The lab reaches the hub by ports that are free on this machine, and its node's root is not uid 0.
    lab = ["--proxy-port", hub.proxy_port, "--serve-port", hub.serve_port, "--node-users", f"0,{ROOT_ID}"]
    flags = LINES[line].format(server=hub.link.url, node=hub.name, token=token).split()
    hub.process.command = [*machine.beside(), "sh", "-c", OWN_FOLDERS, hub.folder, site.bin / "yurthub", *flags, *lab]
    node = OpenYurtNode(site.cluster, folder, machine, hub)
    site.on_close(node.power_off)
    return node


async def becomes_ready(node):
    await node.power_on()
    await admit(node.hub.cluster, node.name, node.network.address)
    await is_healthy(node.hub)


@pytest.mark.parametrize("line", LINES)
async def test_kubelet_becomes_ready(cluster, site, line):
    token = (await invite(cluster)).token
    node = await make_node(site, line, token)
    hub = node.hub
    if BOOTSTRAP_FILE in LINES[line]:
        cluster.kubeconfig(hub.folder / "var-lib/yurthub/bootstrap-hub.conf", hub.link.url, {"token": token})
        (hub.folder / "etc/kubernetes/pki/ca.crt").unlink()
    if line == "1.7 converted":
        own = hub.identity.certificate.read_bytes() + hub.identity.key.read_bytes()
        put(hub.folder / "var-lib/kubelet/pki/kubelet-client-current.pem", own)
    await becomes_ready(node)
    assert len(await requests_of(hub, "node")) == (line != "1.7 converted")
    assert "has no effect" not in hub.process.log()


async def test_a_ca_on_the_node_that_is_not_the_servers_stops_the_join_until_a_hash_is_given(cluster, site):
    invitation = await invite(cluster)
    hub = await site.make_hub("a", join=invitation.flags[:2])
    await site.issue_certificates("a")
    put(hub.folder / "etc/kubernetes/pki/ca.crt", (site.pki / "coordinator" / "ca.crt").read_bytes())
    (hub.folder / "var-lib").mkdir()
    hub.process.command[:0] = ["unshare", "--mount", "sh", "-c", OWN_FOLDERS, hub.folder]
    await hub.process.start(wait=False)
    await has_problem(hub, "the apiserver's certificate does not pass with this node's CA")
    agents = {each.agent for each in cluster.audited() if each.user == f"system:bootstrap:{invitation.token[:6]}"}
    assert not [agent for agent in agents if "yurthub" in agent]
    await hub.process.stop()
    hub.process.command += invitation.flags[2:]
    await hub.start()
    await is_healthy(hub)


async def test_a_node_whose_inherited_certificate_has_expired_joins_by_a_new_token(cluster, site):
    hub = await site.make_hub("a", join=["--join-token", EXPIRED_TOKEN])
    leave_certificates(cluster, hub.folder, hub.name, "169.254.2.1")
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{hub.name},O=system:nodes")
    lapsed = cluster.authority.issue(subject, [], timedelta(hours=-1), serves=False)
    (hub.folder / "pki" / "yurthub-current.pem").write_bytes(b"".join(lapsed))
    await hub.start()
    await has_problem(hub, "the join token: it is wrong or has expired")
    await hub.management.call("POST", "/v1/token", {"jointoken": (await invite(cluster)).token})
    await is_healthy(hub)


async def test_a_node_that_openyurt_joined_renews_its_certificate_and_upgrades_a_static_pod(cluster, site):
    node = await make_node(site, "1.2 yurtadm", EXPIRED_TOKEN)
    hub, root_dir = node.hub, node.hub.folder / "var-lib/yurthub"
    leave_certificates(cluster, root_dir, node.name, "169.254.2.1")
    (hub.folder / "etc/kubernetes/pki/ca.crt").unlink()
    hub.process.command += ["--static-pod-dir", node.machine.config / "manifests"]

    def version(number):
        pod = web_pod("till", node.name) | {"apiVersion": "v1", "kind": "Pod"}
        pod["spec"]["containers"][0]["env"] = [{"name": "VERSION", "value": number}]
        return json.dumps(pod)

    async def runs(number):
        shown = await node.exec("default", name, "sh", "-c", "echo -n $VERSION $KUBERNETES_SERVICE_HOST")
        return shown.out == f"{number} 169.254.2.1"

    async def mirrored():
        return (await cluster.admin.get(f"/api/v1/namespaces/default/pods/{name}")).status == 200

    name = f"till-{node.name}"
    node.machine.write_config("manifests/.keep", b"")
    await becomes_ready(node)
    await eventually((root_dir / "pki" / "node.pem").exists, "a certificate of its own")
    assert [each["spec"]["username"] for each in await requests_of(hub, "node")] == [f"system:node:{node.name}"]

    node.machine.write_config("manifests/till.yaml", version("1").encode())
    await eventually(lambda: runs("1"), "the static pod to run")
    await eventually(mirrored, "its mirror pod")
    await grant(cluster, f"system:node:{node.name}", {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]})
    await config_map(cluster, "default", "yurt-static-set-till", till=version("2"))
    await set_conditions(cluster, "default", name, PodNeedUpgrade=("True", "2"))
    assert name in [each["metadata"]["name"] for each in (await hub.management.read("/pods"))["items"]]
    assert (await hub.management.call("POST", ota_path("default", name))).status == 200
    await eventually(lambda: runs("2"), "the new version to run")
