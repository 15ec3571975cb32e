"""Connects to the clusters.

- `credentials` makes a client from a kubeconfig or a pod's service account.
- `parent` reaches the parent cluster, and finds this cluster's ManagedCluster there.
"""
