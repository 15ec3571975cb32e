"""Measures the product in the lab. These benchmarks print figures; the tests never depend on time.

`python -m bench PART...` runs them.

- `compare` is the side-by-side comparison. `contenders` starts what it compares, `figures` holds its measures and
  targets, and `chart` draws them.
- `scaling`, `filtering`, `coordinator`, `gateway`, `stalled` and `nfd` measure CPU and memory under load. `gateway`,
  `idle`, `consistent` and `sharing` measure link bytes.
- `gets`, `dense` and `disk` set a hub against other proxies: a GET's delay, a node with 110 pods, and an idle node's
  writes. `node_clients` simulates kubelet and the add-ons for them, and `loop_timer` times a hub's event loop.
- `watches` and `idle_watches` measure the watches that no mirror answers, `renewals` the gateway's cost for Leases,
  and `refusals` the link's for a dead token.
- `failover`, `offline`, `site` and `filters` time the recovery from a fault or a change.
- `shop` counts the link's bytes in an ordinary day of a site. `make bench-shop` runs it.
- `limits` sends input past each stated limit, and `soak` looks for leaks.
- `load` has the shared workloads, and `report` prints results.
"""
