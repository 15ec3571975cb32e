"""Looking at hubs' certificates and at the requests for them."""

import ssl

from lab.api import Api
from lab.processes import eventually, free_port
from poolapi.contract import CSR_LABEL, CSRS

PODS_ADDRESS = "127.0.0.2"


def pods_port_flags():
    """On loopback, so that no interface is needed."""
    return ["--dummy-if-ip", PODS_ADDRESS, "--proxy-secure-port", free_port()]


async def requests_of(hub, kind):
    found = (await hub.cluster.admin.read(f"{CSRS}?labelSelector={CSR_LABEL}%3D{kind}"))["items"]
    return [each for each in found if each["metadata"]["name"].startswith(f"yurthub-{kind}-{hub.name}-")]


async def approve_by_hand(hub, kind):
    async def pending():
        return [each for each in await requests_of(hub, kind) if not each["status"].get("conditions")]

    (request,) = await eventually(pending, f"a request for a {kind} certificate")
    (await hub.cluster.kubectl("certificate", "approve", request["metadata"]["name"])).checked()


async def status_when(hub, condition, what, timeout=90):
    last = {}

    async def met():
        last.update(await hub.status())
        return condition(last) and last

    try:
        return await eventually(met, what, timeout)
    except TimeoutError as error:
        error.add_note(str(last))
        raise


async def has_problem(hub, text):
    return await status_when(hub, lambda status: text in " ".join(status["problems"]), f"the problem {text!r}")


async def is_healthy(hub):
    return await status_when(hub, lambda status: status["health"] == "healthy", f"{hub.name} to be healthy")


def pool_flags(site):
    return ["--enable-coordinator", "--nodepool-name", site.pool, "--leader-elect-retry-period", "500ms"]


def tls_client(site, address, port, ca_file, certificate=None, key=None):
    tls = ssl.create_default_context(cafile=ca_file)
    if certificate:
        tls.load_cert_chain(certificate, key)
    api = Api(f"https://{address}:{port}", tls)
    site.on_close(api.close)
    return api
