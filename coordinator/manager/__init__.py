"""The manager: the pools' controllers, which run in the cloud. Its replicas elect a leader through a Lease.

    apiserver -> `state` (informers) -> controllers -> apiserver

A `controller` has a `reconcile` method that compares `state` with what should be, and writes the difference.
`daemon` calls it after each change, but only while this replica leads and all informers of `state` are live. To add a
controller, add it to the list there.

- `approver` answers CSRs as `policy` decides, and signs those for a pool. `node_keys` is its record of
  each node's current key.
- `admission` puts a new node into the pool that its join token names.
- `authority` creates and renews the pool CA. `pools` runs a coordinator for each pool, from `manifests`.
  `rosters` lists those that run an etcd.
- `autonomy` keeps autonomous nodes' pods from eviction, by changing their `tolerations`. It releases those of a
  node that `verdicts` finds dead by its pool's reports, and says so in `node_conditions`.
"""
