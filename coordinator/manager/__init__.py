"""The manager: the pools' controllers, which run in the cloud. Its replicas elect a leader through a Lease.

    apiserver -> `state` (informers) -> controllers -> apiserver

A controller compares `state` with what should be, and writes the difference, but only while this replica leads and the
informers are live. A `controller` works in rounds, each of which finds its own work. A `keyed_controller` has a
`work_queue` of the pools or nodes that have changed. To add either, add it to its list in `daemon`.

- `approver` answers CSRs as `policy` decides, and signs those for a pool. `node_keys` is its record of
  each node's current key.
- `admission` puts a new node into the pool that its join token names.
- `authority` creates and renews the pool CA. `pools` runs a coordinator for each pool, from `manifests`.
  `rosters` lists those that run an etcd.
- `autonomy` keeps autonomous nodes' pods from eviction, by changing their `tolerations`. It releases those of a
  node that `verdicts` finds dead by its pool's reports, and says so in `node_conditions`.
- `fleet` marks Hubs offline, keeps the Pool objects, rolls settings out, and exports every hub as metrics.
- `rollouts` brings new versions of DaemonSets, and of the hubs themselves, to the sites in waves.
"""
