"""The manager: the pools' controllers, in the cloud. Several replicas elect one.

    apiserver -> `state` (informers) -> controllers -> apiserver

A controller has a `reconcile` that makes the cluster agree with what `state` holds. `daemon` calls it after each
change, but only while this replica leads and all of `state` is live. To add one, add it to the list there.

- `approver` answers CSRs as `policy` decides, and signs those for a pool. `node_keys` is its record of
  each node's current key.
- `admission` puts a new node into the pool that its join token names.
- `authority` keeps the pool CA, and `pools` runs a coordinator for each pool from `manifests`.
- `autonomy` keeps autonomous nodes' pods from eviction, by changing their `tolerations`.
"""
