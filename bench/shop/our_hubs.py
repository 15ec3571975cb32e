"""Installs the chart and the hubs as the manual says. It builds no release: nodes and pods mount this checkout."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.shop.site import PORTS, Site, until
from bench.shop.workload import POOL
from kubewire.version import VERSION
from lab.host.checkout import make_bundle
from lab.kubeadm import KubeadmNode, registry
from lab.kubeadm.settings import APISERVER
from lab.node import product
from lab.node.image import BUSYBOX, layer
from poolapi.contract import POOL_LABEL
from release.bundle import SOURCE

_NAMESPACE = "yurthub-system"
# The lab's cores and disk are shared with other work. Neither flag changes what a hub sends.
_FOR_THE_LAB = "--timeout=5m --image-store-min-free=0"


async def _install_chart(site: Site, gateway: bool) -> None:
    programs = {"bin/sh": BUSYBOX.read_bytes(), "bin/pool-coordinator": product.POOL_COORDINATOR.encode()}
    only = layer(programs, product.LIBRARY_LINKS, ("bin", "tmp"))
    await site.cluster.registry.push(f"yurthub:{VERSION}", only, config={"Env": ["PATH=/bin"]})
    volumes, mounts = product.host_folders(*product.FOLDERS)
    mounted = {"extraVolumes": volumes, "extraVolumeMounts": mounts}
    values: dict[str, object] = dict.fromkeys(("manager", "coordinator", "gateway"), mounted)
    values |= {
        "image": {"repository": f"{registry.HOST}/yurthub"},
        "images": {"registries": [f"http://{registry.HOST}"]},
    }
    values["tunnel"] = {"enabled": True}
    await site.cluster.sh(f"kubectl create namespace {_NAMESPACE}")
    if gateway:
        await _certify_gateway(site)
        service = {"type": "NodePort", "nodePort": PORTS["gateway"]}  # in place of a load balancer
        values["gateway"] = mounted | {"enabled": True, "tlsSecret": "gateway-tls", "service": service}
    chart = SOURCE / "charts" / "yurthub"
    flags = f"-n {_NAMESPACE} --wait --timeout 10m --disable-openapi-validation --values -"
    await site.cluster.sh(f"helm install yurthub {chart} {flags}", json.dumps(values), timeout=900)


async def _certify_gateway(site: Site) -> None:
    await site.cluster.cloud.sh(f"""
        openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gateway \\
          -addext subjectAltName=DNS:{APISERVER} -CA /etc/kubernetes/pki/ca.crt -CAkey /etc/kubernetes/pki/ca.key \\
          -keyout gateway.key -out gateway.crt
        kubectl --kubeconfig /etc/kubernetes/admin.conf -n {_NAMESPACE} \\
          create secret tls gateway-tls --cert gateway.crt --key gateway.key
    """)


async def install(site: Site, gateway: bool) -> None:
    await site.cluster.sh(f"kubectl label node {' '.join(each.name for each in site.nodes)} {POOL_LABEL}={POOL}")
    await _install_chart(site, gateway)
    await site.all_run("kube-proxy", "coredns")
    bundle = site.cluster.folder / "bundle"
    make_bundle(bundle, VERSION)
    archive = Path(shutil.make_archive(str(bundle), "tar", bundle.parent, bundle.name))
    address = f"--gateway-addr https://{APISERVER}:{PORTS['gateway']}" if gateway else ""

    async def install_on(node: KubeadmNode) -> None:
        node.copy(archive)
        await node.sh(f"tar xf {archive.name}; bundle/bin/yurthub install {_FOR_THE_LAB} {address}", timeout=900)

    await site.on_each(install_on)


async def check(site: Site, gateway: bool) -> None:
    """Waits until every hub has its tunnel, and only the leader reads EndpointSlices over the link."""
    seen: list[str] = []

    async def is_whole() -> bool:
        seen[:] = sorted([await _state(each) for each in site.nodes])
        leader = "gateway" if gateway else "cloud"
        return seen == sorted(f"{it} with a tunnel" for it in (leader, *["coordinator"] * (len(site.nodes) - 1)))

    try:
        await until(is_whole, "the pool to share")
    except TimeoutError as error:
        raise TimeoutError(f"{error}. The hubs read from: {', '.join(seen)}") from None


async def _state(node: KubeadmNode) -> str:
    text = await node.sh("busybox wget -qO- http://127.0.0.1:10267/metrics")
    on = [each for family in text_string_to_metric_families(text) for each in family.samples if each.value]
    live = [each.labels for each in on if each.name == "yurthub_mirror_live"]
    source = next((each["source"] for each in live if each["resource"].endswith("/endpointslices")), "nowhere")
    return f"{source} with {'a' if any(each.name == 'yurthub_tunnel_connected' for each in on) else 'no'} tunnel"
