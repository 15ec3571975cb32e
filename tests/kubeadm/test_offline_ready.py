"""Ways to spoil a node or a pod, and some that do no harm. For each, doctor's verdict must agree with a real reboot.

Each way for a node has a machine of its own. They reboot in groups, beside a sound one. A spoiled one counts as lost
if it is not back when three times the sound one's time has passed, and at least a minute.
"""

import asyncio
import base64
import dataclasses
import itertools
import json
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lab.kubeadm import images, registry
from lab.kubeadm.settings import KUBEADM_DROP_IN
from tests.support.kubeadm import (
    POOL_LABEL,
    add_nodes,
    daemon_set,
    findings,
    host_folders,
    install_chart,
    install_hub,
    pods_ready,
    reboot,
    routed_cluster,
    saved,
    start_stock,
    stock_answers,
    until,
    web_pod,
)
from tests.support.manual import commands


@dataclass(frozen=True)
class Way:
    check: str
    """The check that must find a fault. Empty for a way that does no harm."""
    script: str = ""
    """Run on the node after the install, with the link cut."""
    flags: str = ""
    restarted: tuple = ()
    """The add-ons that are restarted by hand after an install that left them."""
    before: str = ""
    in_pool: bool = True


def left_alone(add_on):
    others = tuple(each for each in ("kube-proxy", "cni", "yurthub-dns") if each != add_on)
    return Way("bypass", flags="--restart-pods=false", restarted=others)


RESTART = "yurthub restart $(yurthub pods | grep -o '%s-[a-z0-9]*')"
OVERRIDE = "/etc/systemd/system/kubelet.service.d/zzz.conf"
NODES = {
    "old-kube-proxy": left_alone("kube-proxy"),
    "old-cni": left_alone("cni"),
    "old-dns": left_alone("yurthub-dns"),
    "late-kube-proxy": dataclasses.replace(left_alone("kube-proxy"), script=f"{RESTART % 'kube-proxy'} --force"),
    "no-pool": Way("cluster-dns", in_pool=False),
    "detached-kubelet": Way("kubelet", commands("troubleshoot", "Detach kubelet by hand")[0]),
    "overridden-drop-in": Way("kubelet", f"cp {KUBEADM_DROP_IN} {OVERRIDE}; systemctl daemon-reload"),
    "unloaded-drop-in": Way("kubelet", f"cp {KUBEADM_DROP_IN} {OVERRIDE}"),
    "masked-hub": Way("units", "ln -sf /dev/null /etc/systemd/system/yurthub.service; systemctl daemon-reload"),
    "disabled-kubelet": Way("units", "systemctl disable kubelet"),
    "disabled-containerd": Way("units", "systemctl disable containerd"),
    "broken-config": Way("config", "echo 'cache-max-size: lots' >> /etc/yurthub/config.yaml"),
    "deleted-cache": Way("cache", "rm -r /var/lib/yurthub/cache"),
    "lost-cache-key": Way("cache", "rm /var/lib/yurthub/cache.key"),
    "cache-in-memory": Way("cache", flags="--disk-cache-path /run/cache", before="mkdir /run/cache"),
    "uncached-endpoints": Way("cache", flags="--cache-exclude-resources discovery.k8s.io/v1/endpointslices"),
    "lost-serving-certificate": Way("bypass", "rm /var/lib/yurthub/pki/serving.pem"),
    "no-sandbox-image": Way("images", f"ctr -n k8s.io images rm {images.SANDBOX}", flags="--image-registries="),
    "disabled-hub": Way("", "systemctl disable yurthub"),  # kubelet's unit wants it
    "lost-node-certificate": Way("", "rm /var/lib/yurthub/pki/node.pem"),  # kubelet's still stands in
}
PODS = {
    "always-pulls": True,
    "always-pulls-shared": False,
    "lost-image-shared": False,
    "lost-image": True,
    "deleted-secret": True,
    "earlier-claim": True,
    "pod-certificate": True,
    "lost-pull-secret": True,
    "plain": False,
    "device": False,
    "later-claim": False,
    "private-image": False,
}
"""Whether each is lost."""
FEATURES = ("PodCertificateRequest", "ImageVolume", "KubeletEnsureSecretPulledImages")
UNLISTED = "unlisted.lab.invalid"
AT_A_TIME = 5
_numbers = itertools.count(10, AT_A_TIME)


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("ready"), programs, features=FEATURES) as running:
        await install_chart(running, release)
        running.site, running.added = await running.add_site(), []
        await start_stock(running)
        yield running


async def joined(cluster, *names, unpooled=()):
    nodes = await add_nodes(cluster, cluster.site, *names, first=next(_numbers))
    cluster.added += nodes
    for name in set(names) - set(unpooled):
        await cluster.sh(f"kubectl label node {name} {POOL_LABEL}={name}")
    for each in nodes:
        await until(lambda each=each: each.running("stock"), "the application")
        await pods_ready(cluster, each)
    return nodes


async def works(node):
    """Whether the CNI's daemon has started in this boot, and a pod reaches a Service by name."""
    said = await node.run("tail -n1 $(ls -t /var/log/pods/kube-system_cni-*/cni/*.log | head -1)")
    return bool(await node.running("cni") and "routing" in said.out and await stock_answers(node))


async def after_a_reboot(sound, nodes, probes, at_least=60):
    """Reboots with the link cut, and returns which of the probes come true."""
    began = time.monotonic()
    await reboot(sound, *nodes)
    await until(lambda: works(sound), "the sound node to work", 400)
    deadline, passed = began + max(3 * (time.monotonic() - began), at_least), set()
    while time.monotonic() < deadline and len(passed) < len(probes):
        passed |= {name for name, probe in probes.items() if name not in passed and await probe()}
        await asyncio.sleep(3)
    return passed


@pytest.fixture(autouse=True)
async def tidied(cluster, sound):
    yield
    await cluster.site.mend()
    while cluster.added[-1] is not sound:
        await (node := cluster.added.pop()).power_off()
        await cluster.sh(f"kubectl delete node {node.name}")


@pytest.fixture(scope="module")
async def sound(cluster, release):
    (node,) = await joined(cluster, "sound")
    await install_hub(node, release)
    return node


async def prepare(cluster, node, way, release):
    await node.sh(way.before)
    await install_hub(node, release, way.flags)
    for add_on in way.restarted:
        await node.sh(RESTART % add_on)
    await pods_ready(cluster, node)
    if way.in_pool and (not way.restarted or "kube-proxy" in way.restarted):  # the cloud's DNS is out of a site's reach
        await until(lambda: works(node), f"{node.name} to work before the outage")
    await saved(node)


@pytest.mark.parametrize(
    "names", [list(NODES)[at : at + AT_A_TIME] for at in range(0, len(NODES), AT_A_TIME)], ids=",".join
)
async def test_a_node_is_lost_just_if_doctor_finds_a_fault(cluster, sound, release, names):
    nodes = await joined(cluster, *names, unpooled=[each for each in names if not NODES[each].in_pool])
    await asyncio.gather(*(prepare(cluster, each, NODES[each.name], release) for each in nodes))
    await cluster.site.cut()
    verdicts = {}
    for each in nodes:
        await each.sh(NODES[each.name].script)
        verdicts[each.name] = (await findings(each))["fault"]
    assert (await findings(sound))["fault"] == []
    survivors = await after_a_reboot(sound, nodes, {each.name: lambda each=each: works(each) for each in nodes})
    print(json.dumps(verdicts, indent=1), survivors)
    assert survivors == {name for name in names if not verdicts[name]}
    assert {name: "".join(verdicts[name][:1]).partition(":")[0] for name in names} == {
        name: NODES[name].check for name in names
    }


def with_claim(name, node):
    request = {"name": "one", "exactly": {"deviceClassName": "any"}}
    about = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}}
    template = about | {"spec": {"spec": {"devices": {"requests": [request]}}}}
    claims = [{"name": "one", "resourceClaimTemplateName": name}]
    return template, web_pod(name, node, {"resources": {"claims": [{"name": "one"}]}}, resourceClaims=claims)


def with_volume(name, node, source):
    return web_pod(
        name, node, {"volumeMounts": [{"name": "it", "mountPath": "/it"}]}, volumes=[{"name": "it"} | source]
    )


async def offer_devices(cluster, node, programs):
    image = await cluster.images.push("devices:1", {"/devices": programs / "devices"})
    volumes, mounts = host_folders("/var/lib/kubelet/device-plugins", "/var/lib/kubelet/plugins_registry")
    containers = [
        {"name": each, "image": image, "command": ["/devices", each], "volumeMounts": mounts}
        for each in ("plugin", "driver")
    ]
    spec = {"containers": containers, "volumes": volumes, "nodeSelector": {"kubernetes.io/hostname": node.name}}
    await cluster.apply(daemon_set("devices", "default", spec))
    await until(lambda: node.running("driver"), "the driver")
    await cluster.sh(f"kubectl wait node {node.name} --for 'jsonpath={{.status.allocatable.lab\\.invalid/scanner}}=1'")


async def publish_devices(cluster):
    pool = {"name": "all", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "devices.lab.invalid", "allNodes": True, "pool": pool, "devices": [{"name": "a"}, {"name": "b"}]}
    about = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": "any"}}
    await cluster.apply(about | {"kind": "DeviceClass", "spec": {}}, about | {"kind": "ResourceSlice", "spec": spec})


async def sign_pod_certificate(cluster):
    async def asked():
        return (await cluster.get("podcertificaterequests"))["items"]

    request, now = (await until(asked, "kubelet's request"))[0], datetime.now(UTC).replace(microsecond=0)
    key = serialization.load_der_public_key(base64.b64decode(request["spec"]["pkixPublicKey"]))
    name, times = x509.Name.from_rfc4514_string("CN=lab"), [now + timedelta(hours=each) for each in (0, 2, 4)]
    leaf = x509.CertificateBuilder(name, name, key, 1, times[0], times[2]).sign(
        ec.generate_private_key(ec.SECP256R1()), hashes.SHA256()
    )
    status = {
        field: f"{at:%FT%TZ}" for field, at in zip(("notBefore", "beginRefreshAt", "notAfter"), times, strict=True)
    }
    issued = {
        "type": "Issued",
        "status": "True",
        "reason": "Lab",
        "message": "",
        "lastTransitionTime": status["notBefore"],
    }
    status |= {"certificateChain": leaf.public_bytes(serialization.Encoding.PEM).decode(), "conditions": [issued]}
    await cluster.sh("kubectl replace --subresource status -f -", json.dumps(request | {"status": status}))


async def test_a_pod_is_lost_just_if_doctor_names_it(cluster, sound, release, programs):
    (node,) = await joined(cluster, "pods")
    await offer_devices(cluster, node, programs)
    await publish_devices(cluster)
    await cluster.apply(*with_claim("earlier-claim", node))
    await until(lambda: node.running("earlier-claim"), "the pod from before the install")
    await install_hub(node, release)

    own = {
        name: await cluster.images.push(f"{name}:1", {}, Labels={"name": name})
        for name in PODS
        if "image" in name or "pull" in name
    }
    # Under this other name the registry is not listed, so the hub does not answer for it.
    own = {name: each if "shared" in name else each.replace(registry.HOST, UNLISTED) for name, each in own.items()}
    await node.machine.write(f"/etc/containerd/certs.d/{UNLISTED}/hosts.toml", f'[host."http://{registry.HOST}"]\n')
    await cluster.sh("kubectl create secret generic deleted --from-literal a=b")
    for name in ("private-image", "lost-pull-secret"):
        flags = f"--docker-server {UNLISTED} --docker-username {name} --docker-password any"
        await cluster.sh(f"kubectl create secret docker-registry {name} {flags}")
        await cluster.apply(web_pod(name, node, {"image": own[name]}, imagePullSecrets=[{"name": name}]))
    certificate = {"signerName": "lab.invalid/any", "keyType": "ECDSAP256", "credentialBundlePath": "all.pem"}
    await cluster.apply(
        web_pod("plain", node),
        web_pod("always-pulls", node, {"image": own["always-pulls"], "imagePullPolicy": "Always"}),
        web_pod("always-pulls-shared", node, {"image": own["always-pulls-shared"], "imagePullPolicy": "Always"}),
        web_pod("lost-image-shared", node, {"image": own["lost-image-shared"]}),
        web_pod("lost-image", node, {"image": own["lost-image"]}),
        web_pod("device", node, {"resources": {"limits": {"lab.invalid/scanner": "1"}}}),
        with_volume("deleted-secret", node, {"secret": {"secretName": "deleted"}}),
        with_volume("pod-certificate", node, {"projected": {"sources": [{"podCertificate": certificate}]}}),
        *with_claim("later-claim", node),
    )
    await sign_pod_certificate(cluster)
    await pods_ready(cluster, node)
    # This containerd cannot mount an image, so only doctor's half of that case is real.
    await cluster.apply(
        with_volume("image-volume", node, {"image": {"reference": own["always-pulls"], "pullPolicy": "Always"}})
    )
    await cluster.sh("kubectl delete secret deleted lost-pull-secret")
    await node.sh(f"ctr -n k8s.io images rm {own['lost-image']} {own['lost-image-shared']}")

    async def named():
        found = "\n".join((await findings(node))["fault"])
        print(found)
        names = {name for name in (*PODS, "image-volume") if f"pod default/{name}: " in found}
        return names if {"deleted-secret", "lost-pull-secret", "image-volume"} <= names else None

    assert await until(named, "the hub to hear of the last changes", 30) - {"image-volume"} == {
        name for name in PODS if PODS[name]
    }
    await cluster.site.cut()
    # If a claim's driver is not up yet, kubelet tries its pod again only at the next resync, 60 to 90 s later.
    probes = {name: lambda name=name: node.running(name) for name in PODS}
    survivors = await after_a_reboot(sound, [node], probes, at_least=200)
    assert survivors == {name for name in PODS if not PODS[name]}


@pytest.mark.parametrize(
    ("plugin", "said"),
    [
        ({"type": "calico", "ipam": {"type": "host-local"}}, "Calico must write to the API"),
        ({"type": "bridge", "ipam": {"type": "whereabouts"}}, "Whereabouts must write to the API"),
        ({"type": "new", "kubernetes": {"kubeconfig": "/etc/new.conf"}}, "calls the API itself"),
    ],
)
async def test_a_cni_that_needs_the_api_is_a_fault(sound, plugin, said):
    path = "/etc/cni/net.d/00-other.conflist"
    await sound.machine.write(path, json.dumps({"cniVersion": "1.0.0", "name": "other", "plugins": [plugin]}))
    try:
        (fault,) = (await findings(sound))["fault"]
    finally:
        await sound.sh(f"rm {path}")
    assert fault.startswith("cni: ")
    assert said in fault
