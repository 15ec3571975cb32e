"""Names the custom resources that nfd-agent reads and writes."""

from kubewire.api.resources import Resource

RULES = Resource("nfd.k8s-sigs.io", "v1alpha1", "nodefeaturerules")
MANAGED_CLUSTERS = Resource("clusters.clusternet.io", "v1beta1", "managedclusters")
SUBSCRIPTIONS = Resource("apps.clusternet.io", "v1alpha1", "subscriptions")

CLUSTER_ID_LABEL = "clusters.clusternet.io/cluster-id"
