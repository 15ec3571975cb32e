"""A site reboots offline on other networks than IPv4 with routes: IPv6 alone, dual stack, and flannel's VXLAN."""

import json
import os
from pathlib import Path

import pytest

from lab.kubeadm import start_kubeadm_cluster
from lab.kubeadm.network import IPV4, IPV6
from lab.kubeadm.settings import POD_RANGES
from tests.support.kubeadm import (
    READY,
    install_chart,
    install_cni,
    pods_ready,
    reboot,
    routed_cluster,
    start_shop,
    status,
    stock_answers,
    until,
)
from tests.support.needs import etcd_binary


async def survives(cluster, release):
    """Returns the nodes, once each reaches the pods of both after a reboot with no cloud."""
    await install_chart(cluster, release)
    router, tills, said = await start_shop(cluster, release)
    assert [each.endswith(READY) for each in said] == [True, True]
    await router.cut()
    await reboot(*tills)
    for till in tills:

        async def reaches_both(till=till):
            return len(await stock_answers(till)) == 2

        await until(reaches_both, f"{till.name} to reach the pods of both nodes")
    return tills


@pytest.mark.parametrize(
    ("families", "address"), [([IPV6], "fd00::2:1"), ([IPV6, IPV4], "169.254.2.1")], ids=["IPv6", "dual"]
)
async def test_pods_reach_the_hub_at_an_address_of_the_nodes_family(tmp_path, release, programs, families, address):
    async with routed_cluster(tmp_path, programs, families=families) as cluster:
        for till in await survives(cluster, release):
            assert (await status(till))["podsPort"]["address"] == address
            assert (await till.exec("stock", "echo $KUBERNETES_SERVICE_HOST")).out == f"{address}\n"


@pytest.mark.skipif(
    "YURTHUB_TEST_FLANNEL" not in os.environ, reason="it needs the program flanneld in YURTHUB_TEST_FLANNEL"
)
async def test_flannel_with_vxlan(tmp_path, release):
    """`bridge` stands in for flannel's own CNI plugin, and likewise gets its range from the daemon at each boot."""
    network = json.dumps({"Network": POD_RANGES[IPV4], "Backend": {"Type": "vxlan"}})
    ipam = {"type": "host-local", "subnet": "SUBNET", "dataDir": "/run/cni-addresses"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "mtu": 1450, "ipam": ipam}
    plugins = json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    script = f"""
        rm -f /etc/cni/net.d/*; echo '{network}' > /tmp/network.json
        (
          until [ -s /run/flannel/subnet.env ]; do sleep 1; done; . /run/flannel/subnet.env
          echo '{plugins}' | sed "s#SUBNET#${{FLANNEL_SUBNET%.*}}.0/24#" > /etc/cni/net.d/10-pods.conflist
        ) &
        exec /flanneld --kube-subnet-mgr --ip-masq --net-config-path /tmp/network.json
    """
    async with start_kubeadm_cluster(tmp_path, etcd_binary("etcd-3.5")) as cluster:
        image = await cluster.images.push("flannel:1", {"/flanneld": Path(os.environ["YURTHUB_TEST_FLANNEL"])})
        await install_cni(cluster, image, ["sh", "-c", script])
        await pods_ready(cluster)
        for till in await survives(cluster, release):
            assert "vxlan id 1" in await till.sh("ip -d link show flannel.1")
