"""The delta stream, by which the gateway sends a hub each change as a delta against an object that the hub holds.

It replaces a list and watch across the link. One TLS connection carries a *subscription* for each resource,
a Fetch for each change of an object that is watched by name, and the renewals of the node's Lease.
docs/delta-stream.md is the specification, and `coordinator.gateway` is the sending end.

    the gateway -> the link -> `client` -> `receiver` -> the hub's mirror

- `protocol` has the messages and their framing, and `deltas` the compression and the digests. Both ends use them.
- `essence` says what counts of an object in a narrowed subscription, at both ends.
- `leases` says what a renewal changes in a Lease, at both ends.
- `client` is the hub's end of a connection: it sorts messages by subscription, and does the flow control.
- `receiver` is the hub's end of one subscription: it rebuilds and verifies objects, and applies them to the mirror.
"""
