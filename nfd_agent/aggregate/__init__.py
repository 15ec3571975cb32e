"""`nfd-agent aggregate` lifts labels: it copies those that enough of a cluster's nodes have to its ManagedCluster.

- `job` watches both clusters and writes the ManagedCluster.
- `planner` decides which labels to set, hold, remove or leave to another writer.
- `census` counts the nodes for each kind of label, with `label_counts` for the commonest value.
- `nodes` says what is kept of a node, `availability` whether it can take a pod, and `free_resources` what pods hold.
- `settling` keeps a node that has only just come back from giving a new label.
- `vendors` notices labels that the operator may have meant to lift.
- `settings` holds the flags, and `thresholds` what fraction of the nodes each label needs.
"""
