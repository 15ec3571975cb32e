"""Taking a hub offline, and looking into its cache."""

import json

from lab.api import JSON, PROTOBUF
from lab.processes import eventually, run

TABLE = f"{JSON};as=Table;v=v1;g=meta.k8s.io"
KUBELET = {"Accept": f"{PROTOBUF},{JSON}"}


def metadata_only(media_type, kind="PartialObjectMetadataList"):
    return f"{media_type};as={kind};v=v1;g=meta.k8s.io"


def names(reply):
    return [each["metadata"]["name"] for each in reply.checked().json["items"]]


async def reboot_offline(hub):
    """The hub is killed, so that only what it has written counts."""
    await hub.cache_saved()
    await hub.link.cut()
    await hub.process.kill()
    await hub.start()


async def crash_offline(hub):
    """As `reboot_offline`, with no time to write anything more."""
    await hub.process.kill()
    await hub.link.cut()
    await hub.start()


async def go_online(hub):
    await hub.link.restore()

    async def from_cloud():
        reply = await hub.api.get("/version")
        return reply.status == 200 and "Warning" not in reply.headers

    await eventually(from_cloud, "the link to be used again")


async def cache_command(site, hub, *arguments):
    return await run(site.bin / "yurthub", "cache", *arguments, "--root-dir", hub.folder)


async def entries(site, hub, **wanted):
    await hub.cache_saved()
    found = json.loads((await cache_command(site, hub, "list", "-o", "json")).checked())["entries"]
    return [each for each in found if wanted.items() <= each.items()]


async def config_map(cluster, namespace, name, labels=None, **data):
    body = {"metadata": {"name": name, "labels": labels or {}}, "data": data}
    return await cluster.admin.write("POST", f"/api/v1/namespaces/{namespace}/configmaps", body)


async def bare_pod(cluster, namespace, name, node, **spec):
    """One that no kubelet will run. It has the account `app`."""
    await cluster.admin.call("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts", {"metadata": {"name": "app"}})
    spec |= {
        "nodeName": node,
        "serviceAccountName": "app",
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "none"}],
    }
    return await cluster.admin.write(
        "POST", f"/api/v1/namespaces/{namespace}/pods", {"metadata": {"name": name}, "spec": spec}
    )


def own_pods(hub):
    return f"/api/v1/pods?fieldSelector=spec.nodeName%3D{hub.name}"
