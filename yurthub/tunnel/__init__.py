"""Keeps a connection to the gateway, through which the apiserver reaches this node's kubelet.

- `component`: decides whether this node has a tunnel, and reports on it. The next two are loaded only if it has.
- `client`: keeps the connection, and joins each of its streams to kubelet.
- `kubelet`: the connection to kubelet.
- `annotation`: tells the egress proxies, on the Node, to use the tunnel.

`poolapi.tunnel` has the protocol.
"""
