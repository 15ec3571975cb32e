"""The gateway: it runs beside the apiserver, and sends each change to hubs as a delta against what they hold.

    apiserver -> `upstream` -> `sender` -> `connection` -> the link -> a hub

- `upstream` keeps one mirror for each resource, and computes each delta once for all hubs.
- `sender` serves one subscription, and `connection` carries all of one hub's subscriptions.
- `batching` sends Nodes' status reports several at a time, and `narrowing` keeps other sites' endpoints back. `choice`
  picks the sender for a subscription.
- `fetches` sends a hub one version of a ConfigMap or a Node that its node watches by name.
- `leases` writes a node's Lease each time that its kubelet asks.
- `reviews` asks the apiserver whether a hub may read a resource, or write its Lease.
- `tunnels` is a second job, on ports of its own: it carries the apiserver's connections to kubelets behind NAT.
- `command` has the flags, `listener` the TLS port, and `daemon` puts the parts together.

The messages and the hub's end are in `poolapi.deltastream`. docs/delta-stream.md is the specification.
"""
