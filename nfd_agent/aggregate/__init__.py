"""`nfd-agent aggregate` lifts labels: it copies those that enough of a cluster's nodes have to its ManagedCluster.

- `job` watches both clusters and writes the ManagedCluster.
- `planner` decides which labels to set, hold, remove or leave to another writer.
- `label_counts` counts the nodes' labels, and `nodes` says which nodes are counted.
- `thresholds` says which labels are lifted, and what fraction of the nodes each needs.
"""
