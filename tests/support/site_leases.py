"""Sites that keep Leases of their own, and the requests that leader election makes."""

import asyncio
import json

from lab.processes import eventually
from poolapi import contract
from tests.support.accounts import RBAC

GROUP = "/apis/coordination.k8s.io/v1"
SETTINGS = f"{contract.config_maps(contract.SETTINGS_NAMESPACE)}/{contract.SETTINGS_NAME}"
ALL_VERBS = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"]


def leases_in(namespace):
    return f"{GROUP}/namespaces/{namespace}/leases"


def rule(*verbs, names=()):
    found = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": list(verbs or ALL_VERBS)}
    return found | ({"resourceNames": list(names)} if names else {})


def lease(name, holder=None, seconds=1, **metadata):
    spec = {"holderIdentity": holder, "leaseDurationSeconds": seconds} if holder else {}
    return {
        "kind": "Lease",
        "apiVersion": "coordination.k8s.io/v1",
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


async def publish(cluster, patterns):
    """Sets `pools.siteLeases` as the chart would, with the nodes' right to read it."""
    data = {"data": {"settings.json": json.dumps({"namespace": "yurthub", "siteLeases": list(patterns)})}}
    if (await cluster.admin.call("PATCH", SETTINGS, data)).status == 200:
        return
    named, roles = {"metadata": {"name": contract.SETTINGS_NAME}}, f"{RBAC}/namespaces/{contract.SETTINGS_NAMESPACE}"
    await cluster.admin.write("POST", SETTINGS.rpartition("/")[0], named | data)
    reads = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}
    await cluster.admin.write("POST", f"{roles}/roles", named | {"rules": [reads]})
    binding = {
        "roleRef": {"kind": "Role", "name": contract.SETTINGS_NAME},
        "subjects": [{"kind": "Group", "name": "system:nodes"}],
    }
    await cluster.admin.write("POST", f"{roles}/rolebindings", named | binding)
    asked = {"verb": "watch", "resource": "configmaps", "namespace": contract.SETTINGS_NAMESPACE}
    await cluster.wait_for_access("system:node:any", ["system:nodes"], asked)


async def state(hub):
    return (await hub.status()).get("siteLeases", {})


async def serves(hub):
    async def serving():
        return (await state(hub)).get("serving")

    await eventually(serving, f"{hub.name} to serve the site's Leases")


async def has_learnt(hub):
    """Waits until the access reviews that earlier requests have started are over."""

    async def none_pending():
        return not (await state(hub))["pendingReviews"]

    await eventually(none_pending, f"{hub.name} to learn its callers' rights")


async def start_hubs(site, short_names):
    """Starts a coordinator on an etcd, and hubs. Returns the hubs and the etcd."""
    await site.issue_certificates(*short_names)
    _, etcd = await site.start_coordinators_on_etcd(1, 1)
    hubs = await asyncio.gather(*(site.add_hub(each, pooled=True) for each in short_names))
    for hub in hubs:
        await serves(hub)
    return hubs, etcd


async def once_old_enough(api, *request):
    """Sends a write again for as long as an earlier holder may still act. Returns the first other reply."""

    async def answered():
        reply = await api.call(*request)
        return None if reply.status == 503 and b"earlier holder may act" in reply.body else reply

    return await eventually(answered, "a new holder to be let in", longest_pause=0.3)
