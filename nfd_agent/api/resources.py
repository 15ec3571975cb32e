"""Names the custom resources that nfd-agent reads and writes, and the keys that NFD and Clusternet give them."""

from collections.abc import Mapping

from kubewire.api.resources import Resource

RULES = Resource("nfd.k8s-sigs.io", "v1alpha1", "nodefeaturerules")
NODE_FEATURES = Resource("nfd.k8s-sigs.io", "v1alpha1", "nodefeatures")
MANAGED_CLUSTERS = Resource("clusters.clusternet.io", "v1beta1", "managedclusters")
SUBSCRIPTIONS = Resource("apps.clusternet.io", "v1alpha1", "subscriptions")

CLUSTER_ID_LABEL = "clusters.clusternet.io/cluster-id"
FEATURE_NAMESPACE = "feature.node.kubernetes.io"
NFD_ANNOTATIONS = "nfd.node.kubernetes.io"


def qualified(entries: Mapping[str, str]) -> dict[str, str]:
    """Puts keys with no namespace into NFD's. A key written in full wins over the same one written short."""
    short = {f"{FEATURE_NAMESPACE}/{key}": value for key, value in entries.items() if "/" not in key}
    return short | {key: value for key, value in entries.items() if "/" in key}
