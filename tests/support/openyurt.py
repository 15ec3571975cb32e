"""What OpenYurt's programs leave on a node and in a cluster."""

import json

EXPIRED_TOKEN = "abcdef.0123456789abcdef"


def manifest(namespace, name, version, image="none"):
    metadata = {"namespace": namespace, "name": name, "labels": {"version": version}}
    spec = {"containers": [{"name": "main", "image": image}], "terminationGracePeriodSeconds": 0}
    return json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def leave_certificates(cluster, root_dir, node, pods_address):
    """As client-go's certificate store does: a dated file with the certificate and its key, and a link to it."""
    user, pki = f"system:node:{node}", root_dir / "pki"
    pki.mkdir(parents=True)
    (pki / "ca.crt").write_bytes(cluster.ca_file.read_bytes())
    for stem, identity in (
        ("yurthub", cluster.identity(user, "openyurt:yurthub", "system:nodes")),
        ("yurthub-server", cluster.identity(user, "system:nodes", hosts=(pods_address, "127.0.0.1"))),
    ):
        dated = pki / f"{stem}-2025-01-02-03-04-05.pem"
        dated.write_bytes(identity.certificate.read_bytes() + identity.key.read_bytes())
        (pki / f"{stem}-current.pem").symlink_to(dated.name)


def ota_path(namespace, name, action="upgrade"):
    return f"/openyurt.io/v1/namespaces/{namespace}/pods/{name}/{action}"


async def set_conditions(cluster, namespace, name, **conditions):
    """Each is a status and a revision."""
    listed = [
        {"type": kind, "status": status, "message": f"controllerrevision: {revision}"}
        for kind, (status, revision) in conditions.items()
    ]
    path, strategic = f"/api/v1/namespaces/{namespace}/pods/{name}/status", "application/strategic-merge-patch+json"
    (await cluster.admin.call("PATCH", path, {"status": {"conditions": listed}}, {"Content-Type": strategic})).checked()
