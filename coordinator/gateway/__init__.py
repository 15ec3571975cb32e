"""The gateway: beside the apiserver, it sends each change to hubs as a delta against what they hold.

    apiserver -> upstream -> sender -> connection ══ the link ══ client -> receiver -> a hub's mirror

- `protocol` has the stream's messages, and `deltas` the compression and the digests. Both ends share them.
- `upstream` keeps one mirror for each resource, and `reviews` asks the apiserver who may read it.
- `sender` serves one subscription, and `connection` carries a hub's subscriptions.
- `client` and `receiver` are the hub's ends of those two.
- `command` has the flags, `listener` the TLS port, and `daemon` puts the parts together.
"""
