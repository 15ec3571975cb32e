"""Setting up and looking at a machine with systemd."""

import json
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from kubewire.pki.pem import PEM, key_pem
from lab.host.host import KUBELET_KUBECONFIG
from lab.node import web_pod
from lab.processes import eventually

CONFIG = "/etc/yurthub/config.yaml"
THROUGH_THE_HUB = "--kubeconfig=/etc/yurthub/kubelet.conf"
_FINGERPRINT = r"""
find /etc /usr/local/bin /opt/yurthub /var/lib/kubelet/pki /var/lib/kubelet/config.yaml /var/lib/yurthub \
  -printf '%p %y %m %U %l\n' -type f -exec sha256sum {} + 2>/dev/null | sort
ip -brief link | cut -d' ' -f1 | grep -v ^veth
systemctl list-units --all --plain --no-legend 'yurthub*'
"""


async def fingerprint(host, state=True):
    """All that an install could touch: files with their modes and content, interfaces and units."""
    lines = (await host.run("sh", "-c", _FINGERPRINT)).checked().splitlines()
    return {line for line in lines if state or "/var/lib/yurthub" not in line}


async def install_units_by_hand(host):
    """The units as they are shipped, with no kubelet."""
    programs = host.bundle("0.1").removesuffix("/yurthub")
    script = f"""
        ln -s {programs} /opt/yurthub/bin
        cp {programs}/../systemd/* /etc/systemd/system
        systemctl daemon-reload
    """
    (await host.run("sh", "-ec", script)).checked()
    await host.write_credential()
    await host.machine.write(CONFIG, f"kubeconfig: {KUBELET_KUBECONFIG}\nnode-name: {host.name}\n")


def expired_credential(cluster, node):
    """A node's certificate and key in one file, as kubelet keeps them."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    issuer = x509.load_pem_x509_certificate(cluster.authority.pem).subject
    subject = x509.Name.from_rfc4514_string(f"CN=system:node:{node},O=system:nodes")
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - timedelta(366), now - timedelta(1))
    return (builder.sign(cluster.authority.key, hashes.SHA256()).public_bytes(PEM) + key_pem(key)).decode()


async def succeeds(host, *command):
    outcome = await host.run(*command)
    print(outcome.out)
    return outcome.checked()


async def running_release(host):
    pid = await host.machine.show("yurthub", "MainPID")
    variables = (await host.run("cat", f"/proc/{pid}/environ")).checked()
    return variables.partition("YURTHUB_BUNDLE=/opt/yurthub/releases/")[2].partition("-")[0]


async def status(host):
    return json.loads((await host.run("/opt/yurthub/bin/yurthub", "status", "-o", "json")).checked())


async def start_pod(cluster, host, short):
    """Returns once the cloud has heard from kubelet that it runs."""
    name, pods = f"{host.name}-{short}", "/api/v1/namespaces/default/pods"
    await cluster.admin.write("POST", pods, web_pod(name, host.name))

    async def running():
        return (await cluster.admin.read(f"{pods}/{name}"))["status"]["phase"] == "Running"

    await eventually(running, f"{name} to run", timeout=120)
    return name


async def kubelet_arguments(host):
    pid = await host.machine.show("kubelet", "MainPID")
    return (await host.run("cat", f"/proc/{pid}/cmdline")).checked().split("\0")
