"""Reaches the parent cluster, and finds this cluster's ManagedCluster in it."""

from __future__ import annotations

import base64

from kubewire.api.resources import is_dns_label
from kubewire.client.apiclient import ApiClient
from kubewire.client.kubeconfig import Kubeconfig
from kubewire.client.rest import Object
from kubewire.errors import PEER_ERRORS, ConfigError, describe
from kubewire.pki.pem import Pem
from kubewire.reflector.informer import Collection, Informer
from kubewire.reflector.metadata import collection_path
from kubewire.runtime import flags
from nfd_agent.api.fields import quoted
from nfd_agent.api.managed_cluster import ManagedCluster
from nfd_agent.api.resources import CLUSTER_ID_LABEL, MANAGED_CLUSTERS
from nfd_agent.clusters.credentials import user_agent


class Parent:
    """Holds the parent's client, and an informer of the ManagedClusters in this cluster's namespace there."""

    def __init__(self, client: ApiClient, namespace: str = "", cluster_id: str = "") -> None:
        self.client, self.namespace, self.cluster_id = client, namespace, cluster_id
        self.clusters = Informer("the parent's ManagedClusters", client, self._collection, ManagedCluster.of)

    @classmethod
    def from_secret(cls, child: ApiClient, namespace: str, name: str) -> Parent:
        """Uses the Secret that Clusternet's agent leaves in the child. It need not exist yet, and may change."""

        async def load() -> Kubeconfig:
            try:
                secret = await child.call("GET", f"/api/v1/namespaces/{namespace}/secrets/{name}")
                credential, parent.namespace, parent.cluster_id = read_secret(secret)
            except (ValueError, ConfigError, *PEER_ERRORS) as error:
                raise ConfigError(f"the Secret {namespace}/{name}: {describe(error)}") from None
            return credential

        parent = cls(ApiClient(load, user_agent()))
        return parent

    def own_cluster(self) -> ManagedCluster:
        """Returns the ManagedCluster that has this cluster's id. Raises ValueError unless there is exactly one."""
        found = [each for each in self.clusters.items.values() if each.id == self.cluster_id]
        if len(found) != 1:
            count = f"{len(found)} ManagedClusters" if found else "no ManagedCluster"
            others = sorted({quoted(each.id) for each in self.clusters.items.values()})[:5]
            hint = f", only {', '.join(others)}" if others and not found else ""
            raise ValueError(f"the parent has {count} with the id {quoted(self.cluster_id)} in {self.namespace}{hint}")
        return found[0]

    def _collection(self) -> Collection:
        return Collection(collection_path(MANAGED_CLUSTERS, self.namespace))


def read_secret(secret: Object) -> tuple[Kubeconfig, str, str]:
    """Returns the credential, the namespace and the cluster's id. No error message quotes the token."""
    data = {key: base64.b64decode(value or "") for key, value in (secret.get("data") or {}).items()}
    values = {
        key: data.get(key, b"").decode(errors="replace").strip()
        for key in ("apiserver-advertise-url", "namespace", "token")
    }
    for key, value in values.items():
        if not value:
            raise ValueError(f"it has no {key}")
    server, namespace, token = values.values()
    cluster_id = (secret["metadata"].get("labels") or {}).get(CLUSTER_ID_LABEL)
    if not cluster_id:
        raise ValueError(f"it has no label {CLUSTER_ID_LABEL}")
    if not is_dns_label(namespace):
        raise ValueError("its namespace is not the name of one")
    if not all("!" <= each <= "~" for each in token):
        raise ValueError("its token holds a space or a character that is not ASCII")
    authority = Pem("its ca.crt", data["ca.crt"]) if data.get("ca.crt") else None
    if authority:
        authority.certificates()
    return Kubeconfig(flags.https_url(server), authority, True, "", None, None, token, ()), namespace, cluster_id
