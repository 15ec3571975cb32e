"""`yurthub pods`, `logs` and `restart`: let root inspect and restart a node's pods without the cloud.

They read the cache's file, the container runtime and the log files directly, so they also work while the hub is down.
Only pods' readiness and `pods --pool` need a running hub.

- `pods`, `logs` and `restart` are the commands, and `arguments` parses what they have in common.
- `cached` reads the offline cache's file, and `manifests` interprets the pods in it.
- `runtime` calls the container runtime, over `grpc`. `logfiles` reads the logs that it has written.
- `obstacles` finds what would keep a pod from starting offline, for `restart` and `doctor --offline-ready`.
  `pull_records` tells it which images are private.
- `bypass` finds the pods that go round the hub, among other signs by their `connections`.
"""
