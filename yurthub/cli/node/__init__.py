"""Looking inside a node that has no cloud: `yurthub pods`, `logs` and `restart`, for root on that node.

Each reads what it needs at first hand, so that it works while the hub is down too.

- `cached` reads the offline cache's file, and `manifests` the pods in it.
- `runtime` asks the container runtime, over `grpc`. `logfiles` reads what the runtime has written.
- `obstacles` says what would keep a pod from starting offline, for `restart` and `doctor --offline-ready`.
"""
