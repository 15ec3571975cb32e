"""`yurthub doctor` names faults that are planted on a machine. All its traffic stays in that machine's network."""

import contextlib
import json

import pytest
import yaml

from kubewire.pki.authority import Authority
from lab.host import start_host
from lab.host.host import KUBELET_KUBECONFIG
from lab.joining import invite
from lab.processes import eventually
from tests.support.hosts import CONFIG, expired_credential, install_units_by_hand
from tests.support.needs import need_program

ENVIRONMENT = "/etc/yurthub/environment"
THROUGH_THE_HUB = "/etc/through-the-hub.conf"


async def stand_in_for_kubelet(host, kubeconfig):
    """Only its command line matters here; test_install.py has the real one."""
    unit = f'[Service]\nType=exec\nExecStart=/bin/sh -c "sleep infinity; :" kubelet --kubeconfig {kubeconfig}\n'
    await host.machine.write("/etc/systemd/system/kubelet.service", unit)
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("restart", "kubelet")


@pytest.fixture(scope="module")
async def host(site):
    running = await start_host(site, "doctor")
    await install_units_by_hand(running)
    await running.machine.write(
        THROUGH_THE_HUB, (await running.run("/opt/yurthub/bin/yurthub", "kubeconfig")).checked()
    )
    await stand_in_for_kubelet(running, THROUGH_THE_HUB)
    await running.machine.systemctl("start", "yurthub")
    yield running
    await running.power_off()


async def faults(host, *flags, before=()):
    """By check, each as its message and its fix."""
    outcome = await host.run(*before, "/opt/yurthub/bin/yurthub", "doctor", "-o", "json", *flags)
    print(outcome.out, outcome.err)
    found = [each for each in json.loads(outcome.out)["findings"] if each["verdict"] == "fault"]
    assert outcome.code == bool(found)
    assert all(each["fix"] for each in found)
    return {each["check"]: f"{each['message']} {each['fix']}" for each in found}


async def only_fault(host, check, *flags, **settings):
    found = await faults(host, *flags, **settings)
    assert list(found) == [check]
    return found[check]


@contextlib.asynccontextmanager
async def listening(host, port, *command):
    await host.machine.write("/etc/systemd/system/planted.service", f"[Service]\nExecStart={' '.join(command)}\n")
    await host.machine.systemctl("daemon-reload")
    await host.machine.systemctl("start", "planted")

    async def listens():
        return (await host.run("ss", "-Hltn", f"sport = {port}")).out

    try:
        await eventually(listens, f"port {port} to be open")
        yield
    finally:
        await host.machine.systemctl("stop", "planted")


async def test_a_sound_node_has_no_fault(host):
    outcome = await host.run("/opt/yurthub/bin/yurthub", "doctor")
    *lines, _, summary = outcome.out.splitlines()
    assert (outcome.code, summary) == (0, "No faults found."), outcome
    assert [line.split()[1] for line in lines if not line.startswith("ok")] == ["coordinator"], outcome.out


@pytest.mark.parametrize(("shift", "said"), [("+30d", "30 days ahead of"), ("-3h", "3 hours behind")])
async def test_a_wrong_clock_is_not_blamed_on_certificates(host, shift, said):
    assert said in await only_fault(host, "clock", before=(need_program("faketime"), "-f", shift))


async def test_no_dns(host):
    found = await only_fault(host, "dns", "--server-addr", f"cloud.invalid:{host.link.port}")
    assert "DNS does not resolve cloud.invalid" in found


async def test_a_closed_port(host):
    found = await only_fault(host, "connection", "--server-addr", f"{host.link.url},127.0.0.1:6443")
    assert "127.0.0.1:6443 is closed or out of reach: Connection refused" in found


async def test_a_proxys_407(host):
    await host.machine.write("/etc/tinyproxy.conf", "Port 3128\nListen 127.0.0.1\nBasicAuth edge s3cret\n")
    # The environment's proxy is not for 127.0.0.1. This is the same address.
    server = ("--server-addr", f"127.1:{host.link.port}", "--checks", "dns,connection,proxy,clock")
    async with listening(host, 3128, need_program("tinyproxy"), "-d", "-c", "/etc/tinyproxy.conf"):
        try:
            await host.machine.write(ENVIRONMENT, "HTTPS_PROXY=http://127.0.0.1:3128\n")
            assert "it answered 407" in await only_fault(host, "proxy", *server)
            await host.machine.write(ENVIRONMENT, "HTTPS_PROXY='http://edge:mistyped@127.0.0.1:3128'\n")
            found = await only_fault(host, "proxy", *server)
            assert "refuses the user and password" in found
            assert "mistyped" not in found
            await host.machine.write(ENVIRONMENT, 'HTTPS_PROXY="http://edge:s3cret@127.0.0.1:3128"\n')
            assert await faults(host, *server) == {}
        finally:
            await host.machine.write(ENVIRONMENT, "")


async def changed_kubeconfig(host, section, **changes):
    document = yaml.safe_load(host.machine.path(KUBELET_KUBECONFIG).read_text())
    kept = {"server": host.link.url} if section == "cluster" else {}
    document[f"{section}s"][0][section] = kept | {name.replace("_", "-"): value for name, value in changes.items()}
    await host.machine.write("/etc/changed.conf", yaml.safe_dump(document))
    return "--kubeconfig", "/etc/changed.conf"


async def test_a_wrong_ca(host):
    await host.machine.write("/etc/other-ca.crt", Authority.create("another cluster").pem.decode())
    flags = await changed_kubeconfig(host, "cluster", certificate_authority="/etc/other-ca.crt")
    assert "is not signed by /etc/other-ca.crt" in await only_fault(host, "ca", *flags)


async def test_an_expired_certificate(site, host):
    await host.machine.write("/etc/old.pem", expired_credential(site.cluster, host.name))
    flags = await changed_kubeconfig(host, "user", client_certificate="/etc/old.pem", client_key="/etc/old.pem")
    assert "(/etc/old.pem) expired on" in await only_fault(host, "certificates", *flags)


async def test_missing_rbac(site, host):
    cluster, endpoints = site.cluster, {"verb": "list", "resource": "endpoints"}
    binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/yurthub-pool-scope"
    subjects = (await cluster.admin.read(binding))["subjects"]
    await cluster.admin.write("PATCH", binding, {"subjects": []})
    try:
        await cluster.wait_for_access("system:node:any", ["system:nodes"], endpoints, allowed=False)
        assert "list and watch endpoints, endpointslices.discovery.k8s.io," in await only_fault(host, "rbac")
    finally:
        await cluster.admin.write("PATCH", binding, {"subjects": subjects})
        await cluster.wait_for_access("system:node:any", ["system:nodes"], endpoints)


async def test_a_port_in_use(host):
    async with listening(host, 8080, "/bin/busybox", "httpd", "-f", "-p", "8080"):
        found = await only_fault(host, "ports", "--proxy-secure-port", 8080, "--enable-dummy-if=false")
    assert "127.0.0.1:8080 (--proxy-secure-port) is in use by busybox (pid " in found


async def test_a_full_disk(host):
    fill = "mkdir /run/small; mount -t tmpfs -o size=8m none /run/small; cat /dev/zero > /run/small/filler"
    assert "No space left" in (await host.run("sh", "-c", fill)).err
    assert "/run/small/cache is full" in await only_fault(host, "disk", "--disk-cache-path", "/run/small/cache")


async def test_a_kubelet_that_bypasses_the_hub(host):
    await stand_in_for_kubelet(host, KUBELET_KUBECONFIG)
    try:
        assert f"kubelet bypasses the hub: {KUBELET_KUBECONFIG} sends it to" in await only_fault(host, "kubelet")
    finally:
        await stand_in_for_kubelet(host, THROUGH_THE_HUB)


@pytest.mark.long
async def test_a_wrong_ca_hash(site, host):
    good, token = host.machine.path(CONFIG).read_text(), (await invite(site.cluster)).token
    joins = {"server-addr": host.link.url, "join-token": token, "discovery-token-ca-cert-hash": "sha256:" + "0" * 64}
    await host.machine.write(CONFIG, json.dumps(joins))
    try:
        await host.machine.systemctl("restart", "yurthub")

        async def named():
            return (await faults(host)).get("ca")

        assert "which is not a --discovery-token-ca-cert-hash" in await eventually(named, "the hub to try to join")
    finally:
        await host.machine.write(CONFIG, good)
        await host.machine.systemctl("restart", "yurthub")


@pytest.mark.long
async def test_with_no_cloud_a_clock_that_has_gone_back(host):
    flags = ("--server-addr", "127.0.0.1:6443", "--checks", "clock")
    assert await faults(host, *flags) == {}
    # Files keep their real dates.
    back = ("env", "NO_FAKE_STAT=1", need_program("faketime"), "1970-01-02")
    assert "days before the hub was installed" in await only_fault(host, "clock", *flags, before=back)


async def test_a_broken_configuration_is_the_one_fault(host):
    await host.machine.write("/etc/broken.yaml", "proxy-port: many\n")
    assert "/etc/broken.yaml: proxy-port: 'many'" in await only_fault(host, "config", "--config", "/etc/broken.yaml")
