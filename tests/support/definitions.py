"""Custom resources that take any content."""

from lab.processes import eventually

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def versions(version="v1", **properties):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}
    return [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}]


async def define(cluster, group, plural, kind, version="v1", **names):
    """Returns the path of a cluster-scoped resource, once it is served."""
    spec = {
        "group": group,
        "scope": "Cluster",
        "names": {"plural": plural, "kind": kind, **names},
        "versions": versions(version),
    }
    await cluster.admin.write("POST", DEFINITIONS, {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    path = f"/apis/{group}/{version}/{plural}"

    async def served():
        targets = (f"{path}?resourceVersion=0", f"/apis/{group}/{version}")
        return all([(await cluster.admin.get(target)).status == 200 for target in targets])

    await eventually(served, f"{plural} to be served")
    return path
