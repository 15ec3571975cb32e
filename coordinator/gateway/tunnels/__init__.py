"""The gateway's part in the tunnel: it holds hubs' connections, and joins the egress proxies' streams to them.

- `server`: the two ports, and who may use each.
- `hubs`: the connected hubs by node name, and opening a stream to one.

It keeps no state that another replica needs: an egress proxy asks all replicas at once.
"""
