"""The node daemon: a proxy to the apiserver that shares pool-scope reads with its node and its pool.

A request's way, in `gate`:

    parse -> `identity` -> `access` -> `routing` -> a mirror, or `forward` to the cloud, or the `offline` cache
    -> `filters`

What fills the mirrors:

- `shares` keeps one mirror for each pool-scope resource in use, read from one of the `sources`.
  `source_choice` says which.
- `scope` says which resources are pool-scope.
- `coordinators` finds the pool, and `membership` takes part in it; `election` says when to compete for the lease.
- `publisher` runs on the leader, and copies its mirrors to the coordinator as `publishing` says.

`routing`, `election`, `publishing` and `source_choice` are pure: facts and a monotonic time in, a decision and its
reason out.

`restores` notices that the cluster has another history, and `stale_watches` ends the watches of the old one.

`cloud` holds the connections, `link` and `cloud_check` their health, and `relay` finds a way round a broken one.
`gateway` is the way to the cloud's deltas. `certificates` joins and renews, `pods_port` serves TLS, and `timekeeping`
carries the cloud's time across a reboot. `openyurt` has what stands in for YurtHub beside the filters. `daemon` puts it
all together.

The commands beside the daemon are in `installing`, `doctor` and `inside`.
"""
