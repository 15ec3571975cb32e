"""Reads and checks the Kubernetes, NFD and Clusternet objects that nfd-agent works with. It calls no cluster.

- `resources` names the custom resources.
- `managed_cluster` is a ManagedCluster, and `subscriptions` says which clusters a Subscription selects.
- `derived_labels` names the labels that list and count, and `node_groups` says which labels one node has together.
- `ownership` is the annotation that records what nfd-agent has set on an object.
- `manifests` reads objects from files, `fields` checks their fields, and `quantities` parses values such as `2Gi`.
- `unquoted` tells where kubectl would read a file otherwise.
"""
