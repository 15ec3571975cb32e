"""From the get-started page to the uninstall: a shop of two nodes, and a kiosk of one with the same addresses."""

import asyncio
import re
import shlex
import tarfile
from types import SimpleNamespace

import pytest

from kubewire.pki.authority import Authority
from kubewire.pki.pem import Pem
from kubewire.version import VERSION
from lab.kubeadm import registry
from lab.kubeadm.base_image import buildah_environment
from lab.kubeadm.settings import KUBEADM_DROP_IN
from tests.support.hosts import THROUGH_THE_HUB, expired_credential
from tests.support.kubeadm import (
    BUNDLE,
    POOL_LABEL,
    READY,
    findings,
    install_chart,
    install_hub,
    is_healthy,
    pods_ready,
    reaches_stock,
    reboot,
    routed_cluster,
    saved,
    start_shop,
    status,
    stock_answers,
    until,
    web_pod,
)
from tests.support.manual import ROOT, commands
from yurthub.cli.install.bundle import write_manifest

NEW = "9.0.0"


@pytest.fixture(scope="module")
async def lab(tmp_path_factory, release, programs):
    async with routed_cluster(tmp_path_factory.mktemp("life"), programs) as cluster:
        notes = await install_chart(cluster, release)
        shop, tills, said = await start_shop(cluster, release)
        yield SimpleNamespace(cluster=cluster, notes=notes, shop=shop, tills=tills, said=said)


async def kubelet_arguments(node):
    return (await node.sh("cat /proc/$(systemctl show --value -p MainPID kubelet)/cmdline")).split("\0")


async def pods_on(cluster, node, namespace="default"):
    listed = await cluster.get(f"pods -n {namespace} --field-selector spec.nodeName={node.name}")
    return {each["metadata"]["name"]: each for each in listed["items"]}


async def coordinators(tills):
    return [found for each in tills for found in await each.running("coordinator")]


async def has_roles(tills):
    return sorted([(await status(each))["role"] for each in tills]) == ["follower", "leader"]


async def test_three_commands_take_joined_nodes_to_a_site_that_is_ready(lab):
    typed = "".join(commands("get-started", "For each site")).splitlines()
    assert len(typed) == 3
    assert "--" not in typed[-1]
    for till, said in zip(lab.tills, lab.said, strict=True):
        assert said.endswith(READY)
        assert re.findall(r", the node's (.*)\.$", said, re.MULTILINE)[:2] == ["kube-proxy", "CNI daemon"]
        ((name, stock),) = (await pods_on(lab.cluster, till)).items()
        assert f"without the hub's address: default/{name}\n" in said
        assert stock["status"]["containerStatuses"][0]["restartCount"] == 0
        assert {each.get("tolerationSeconds") for each in stock["spec"]["tolerations"]} == {None}
    await until(lambda: has_roles(lab.tills), "a leader and a follower")
    await pods_ready(lab.cluster)
    assert len(await coordinators(lab.tills)) == 2
    shown = await lab.tills[0].sh(*commands("get-started", "Look at the result"))
    assert "No faults found." in shown
    assert f"with release {VERSION}\nPool:   shop\n" in shown
    # The sites' DNS pods are out of the cloud's reach, and must not get its lookups.
    (found,) = (await lab.cluster.get("endpointslices -n kube-system -l k8s-app=kube-dns"))["items"]
    assert {each["nodeName"] for each in found["endpoints"]} == {"cloud"}


async def test_the_charts_join_command_puts_a_node_with_a_longer_host_name_into_a_site_of_one(lab, release):
    cluster = lab.cluster
    label, token = re.findall(r"^  (kube(?:.*\\\n)*.*)", lab.notes, re.MULTILINE)
    lab.kiosk_router = await cluster.add_site()
    kiosk = lab.kiosk = await cluster.add_machine("till-7.shop.example", lab.kiosk_router, 10)
    assert kiosk.addresses == lab.tills[0].addresses
    printed = await cluster.cloud.sh(token.replace("POOL", "kiosk"))
    await kiosk.kubeadm(f"{printed.strip()} --node-name till-7")
    await until(lambda: cluster.sh(f"kubectl get nodes -o name -l {POOL_LABEL}=kiosk"), "the pool's label")
    assert "not labeled" in await cluster.sh(label.replace("NAME", "till-7").replace("POOL", "kiosk"))
    await pods_ready(cluster)

    kiosk.copy(release / f"{BUNDLE}.tar.gz")
    planned = await kiosk.sh(f"tar xzf {BUNDLE}.tar.gz && {BUNDLE}/bin/yurthub install --dry-run")
    assert re.findall(r"^Would restart kube-system/([a-z-]+)-\w+,", planned, re.MULTILINE) == [
        "kube-proxy",
        "cni",
        "yurthub-dns",
    ]
    assert (await install_hub(kiosk, release)).endswith(READY)
    await kiosk.sh("sed -i /node-name/d /etc/yurthub/config.yaml && systemctl restart yurthub")
    await until(lambda: is_healthy(kiosk), "the hub to be healthy")
    found = await status(kiosk)
    assert (found["node"], found["pool"], found["role"]) == ("till-7", "kiosk", "standalone")
    assert await kiosk.running("coordinator") == []
    assert await reaches_stock(kiosk) == set(await pods_on(cluster, kiosk))


async def test_a_mistyped_pool_is_a_fault(lab):
    kiosk = lab.kiosk
    assert "NOT offline-ready" in await kiosk.sh("yurthub install --nodepool-name kiosc")
    health = await kiosk.run("yurthub health")
    assert (health.code, "the Node's label says kiosk" in health.out) == (1, True)
    assert [each.partition(":")[0] for each in (await findings(kiosk, ""))["fault"]] == ["identity"]
    assert (await kiosk.sh("sed -i /nodepool-name/d /etc/yurthub/config.yaml && yurthub install")).endswith(READY)


async def test_a_pod_that_calls_the_apiserver_by_its_service_is_named(lab):
    cluster, till = lab.cluster, lab.tills[0]
    calls = {"command": ["sh", "-c", "trap exit TERM; while sleep 1; do nc 10.96.0.1 443 < /dev/null; done"]}
    will_call = {"env": [{"name": "API", "value": "https://kubernetes.default.svc"}]}
    await cluster.apply(web_pod("calls", till, calls), web_pod("will-call", till, will_call), web_pod("quiet", till))
    await pods_ready(cluster, till)

    async def named():
        found = await findings(till, "--checks bypass")
        assert found["fault"] == []
        names = sorted(re.findall(r"pod default/(\S+) bypasses", "\n".join(found["warning"])))
        return names if len(names) > 1 else None

    assert await until(named, "doctor to see the connection", 30) == ["calls", "will-call"]
    await cluster.sh("kubectl delete pod calls will-call quiet")


async def test_every_node_reboots_with_the_link_cut_and_reaches_a_service_by_name(lab):
    cluster, nodes = lab.cluster, [*lab.tills, lab.kiosk]
    # As some operators have it for DNS of their own.
    await cluster.sh(
        """kubectl -n kube-system patch service kube-dns -p '{"spec": {"internalTrafficPolicy": "Local"}}'"""
    )
    for node in nodes:
        await until(lambda node=node: node.sh("iptables-save | grep KUBE-SVL || true"), "kube-proxy to follow")
        await saved(node)
    in_shop = {name for each in lab.tills for name in await pods_on(cluster, each)}
    for each in (lab.shop, lab.kiosk_router):
        await each.cut()
    await reboot(*nodes)
    for till in lab.tills:

        async def reaches_both(till=till):
            return await stock_answers(till) == in_shop

        await until(reaches_both, f"{till.name} to reach the pods of both nodes")
    assert await reaches_stock(lab.kiosk) == set(await pods_on(cluster, lab.kiosk))
    for node in nodes:
        assert not (await status(node))["cloud"]["healthy"]
        listed = await node.sh("kubectl --kubeconfig /etc/yurthub/kubelet.conf get services")
        assert [line.split()[0] for line in listed.splitlines()] == ["NAME", "kubernetes", "stock"]


async def test_offline_a_node_whose_dns_pod_hangs_uses_its_neighbours(lab):
    till = lab.tills[0]
    (own,) = await till.running("coredns")
    rules = "iptables-save -t nat | sed -n 's/.*kube-dns:dns\".*--to-destination //p'"
    before = await till.sh(rules)
    await till.sh(f"ctr -n k8s.io tasks kill --signal STOP {own}")

    async def moved():
        return await till.sh(rules) not in (before, "") and await stock_answers(till)

    await until(moved, "lookups to go to the neighbour")
    await till.run(f"ctr -n k8s.io tasks kill --signal CONT {own}")
    for each in (lab.shop, lab.kiosk_router):
        await each.mend()
    await pods_ready(lab.cluster)


async def publish_image(cluster, version):
    """The release's image with one more layer, which takes a slow link a while."""
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in buildah_environment().items())
    await cluster.sh(f"""
        export {variables}
        head -c 3M /dev/urandom > padding
        image=$(buildah from docker://{registry.HOST}/yurthub:{VERSION})
        buildah copy $image padding /padding
        buildah commit --rm $image docker://{registry.HOST}/yurthub:{version}
        helm package {ROOT}/charts/yurthub --destination dist --version {version} --app-version {version}
    """)


@pytest.mark.parametrize(("replicas", "version"), [(1, "8.0.0"), (2, NEW)])
async def test_a_site_on_a_slow_link_has_a_coordinator_throughout_an_upgrade(lab, replicas, version):
    cluster, rollout = lab.cluster, "kubectl -n yurthub-system rollout status deployment pool-shop"

    async def runs(image):
        pods = (await cluster.get("pods -n yurthub-system -l yurthub.io/pool=shop"))["items"]
        return [each["spec"]["containers"][0]["image"].endswith(image) for each in pods] == [True] * replicas

    chart = f"dist/yurthub-{'8.0.0' if replicas == 2 else VERSION}.tgz"
    await cluster.sh(
        f"helm upgrade yurthub {chart} -n yurthub-system --reuse-values --set coordinator.replicas={replicas}"
    )
    await until(lambda: runs(""), f"{replicas} coordinators")
    await cluster.sh(rollout)
    await publish_image(cluster, version)
    await lab.shop.throttle(1_000_000)
    await cluster.sh(commands("upgrade", "Upgrade", NEW=version)[0])

    async def done():
        answering = [(await each.run("ss -Hltn sport = 10270")).out for each in lab.tills]
        assert any(answering)
        return await runs(version) and (await cluster.run(f"{rollout} --watch=false")).out.endswith("rolled out\n")

    await until(done, "the new coordinators", 400)
    await lab.shop.throttle(None)
    await until(lambda: has_roles(lab.tills), "a leader and a follower")


async def test_the_hubs_are_upgraded_and_rolled_back(lab, release, tmp_path):
    with tarfile.open(release / f"{BUNDLE}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    write_manifest(tmp_path / BUNDLE, NEW, "x86_64")
    with tarfile.open(newer := tmp_path / f"yurthub-{NEW}-linux-amd64.tar.gz", "w:gz", compresslevel=1) as archive:
        archive.add(tmp_path / BUNDLE, newer.name.removesuffix(".tar.gz"))
    for till in lab.tills:
        till.copy(newer)
        said = await till.sh(commands("upgrade", "Upgrade", NEW=NEW)[1])
        assert (f"yurthub {NEW}-" in said, "Restarting" in said, said.endswith(READY)) == (True, False, True)
    assert f"yurthub {VERSION}-" in await lab.tills[0].sh(*commands("upgrade", "Roll back"))
    await until(lambda: has_roles(lab.tills), "a leader and a follower")


async def test_a_package_upgrade_changes_kubelets_command_line(lab):
    till = lab.tills[0]
    await till.sh(f"""
        sed -i 's#^ExecStart=/usr/local/bin/kubelet #&--v=1 #' {KUBEADM_DROP_IN}
        systemctl daemon-reload && systemctl restart kubelet
    """)

    async def changed():
        return {"--v=1", THROUGH_THE_HUB} <= set(await kubelet_arguments(till))

    await until(changed, "kubelet to run with the new flag", 20)
    assert await till.sh("systemctl show --value -p NRestarts kubelet") == "0\n"


async def test_kubeadm_upgrades_a_node_whose_own_certificate_has_ended(lab):
    till = lab.tills[1]
    files = [
        Pem(each, (await lab.cluster.cloud.sh(f"cat /etc/kubernetes/pki/{each}")).encode())
        for each in ("ca.crt", "ca.key")
    ]
    signer = SimpleNamespace(authority=Authority(files[0].certificates()[0], files[1].private_key()))
    current = await till.sh("readlink -f /var/lib/kubelet/pki/kubelet-client-current.pem")
    await till.machine.write(current.strip(), expired_credential(signer, till.name), "600")
    assert "Unauthorized" in (await till.run("kubeadm upgrade node")).err

    # Has the hub renew its own, as it does after half a year.
    await till.sh("sed -i '1 s/issued [0-9]*/issued 1/' /var/lib/yurthub/pki/node.pem; systemctl restart yurthub")

    async def is_valid():
        return (await till.run("kubectl --kubeconfig /etc/kubernetes/kubelet.conf get node till-2")).code == 0

    await until(is_valid, "kubelet's own kubeconfig to work", 60)
    await till.kubeadm("kubeadm upgrade node")
    await till.sh("systemctl restart kubelet")
    await until(lambda: is_healthy(till), "the hub to be healthy")
    assert (await findings(till, ""))["fault"] == []


async def test_kubelets_files_can_be_replaced_by_hand_while_it_runs(lab):
    till, files = lab.tills[1], "/etc/kubernetes/kubelet.conf /var/lib/kubelet/pki/kubelet-client-current.pem"
    await till.sh(f"tar cPf kept.tar {files}; rm {files}; yurthub reconcile; tar xPf kept.tar")
    await till.sh("test -e /var/lib/yurthub/pki/node.pem && systemctl is-active yurthub")


@pytest.mark.parametrize("is_watched", [True, False])
async def test_a_node_is_reset_and_joins_again_with_nothing_of_its_earlier_life(lab, is_watched):
    cluster, till = lab.cluster, lab.tills[1]
    secrets = "cd /var/lib/yurthub; sha256sum cache.key pki/*.pem pki/kubelet/tls.key pki/pool/current.pem | cut -c-64"
    await until(lambda: has_roles(lab.tills), "a leader and a follower")
    before = set((await till.sh(secrets)).split())
    await till.sh("cd /var/lib/yurthub; mkdir -p disk; mount -t tmpfs none disk; touch cache/earlier disk/earlier")
    if not is_watched:
        await till.sh("systemctl stop yurthub-reconcile.path")
    await till.sh("kubeadm reset --force")
    await cluster.sh("kubectl delete node till-2")
    if is_watched:

        async def is_empty():
            return not await till.sh("find /var/lib/yurthub -type f ! -name containerd.json")  # for `uninstall`

        await until(is_empty, "the keys and the cache to go", 30)
        assert "the node was reset" in (await findings(till, ""))["fault"][0]
    await cluster.join(till)
    await cluster.sh(f"kubectl label node till-2 {POOL_LABEL}=shop")
    if not is_watched:
        await reboot(till)

    async def is_back():
        busy = (await till.run("systemctl is-active yurthub-reconcile")).code == 0
        return not busy and await is_healthy(till) and THROUGH_THE_HUB in await kubelet_arguments(till)

    await until(is_back, "the hub to return", 300)
    await until(lambda: has_roles(lab.tills), "a leader and a follower")
    assert len(before) == 5
    assert before.isdisjoint((await till.sh(secrets)).split())
    assert "earlier" not in await till.sh("find /var/lib/yurthub")
    await pods_ready(cluster, till)
    assert (await findings(till))["fault"] == []


async def test_after_an_uninstall_services_work_without_the_hub(lab):
    cluster, (on_node, in_cloud) = lab.cluster, commands("upgrade", "Uninstall")
    printed = await asyncio.gather(*(each.sh(on_node) for each in (*lab.tills, lab.kiosk)))
    for said in printed:
        assert re.findall(r", the node's (.*)\.$", said, re.MULTILINE) == ["kube-proxy", "CNI daemon", "DNS"]
    assert "as they use the hub: default/stock-" in printed[0]
    for each in lab.tills:
        assert await each.sh("ls -A /opt/yurthub") == ""
    await cluster.sh(in_cloud)
    await cluster.sh("kubectl create service clusterip later --tcp 80:8080")
    for till in lab.tills:

        async def knows_it(till=till):
            return "default/later" in await till.sh("iptables-save")

        await until(knows_it, "kube-proxy to hear of a new Service")
        places = "/etc /var/lib /usr/local/bin -maxdepth 4 -path ~ -prune"
        assert await till.sh(f"find {places} -o -name '*yurthub*' -print") == ""

    async def is_gone():
        return "yurthub" not in await cluster.sh("kubectl get pods -A")

    await until(is_gone, "the chart's pods to go")
