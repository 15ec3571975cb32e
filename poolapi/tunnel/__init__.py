"""The tunnel, through which the apiserver reaches the kubelet of a node behind NAT.

    apiserver -CONNECT-> egress proxy -HTTP/2-> gateway -HTTP/2-> hub -TCP-> kubelet

Both HTTP/2 legs use mutual TLS and the same protocol. One stream carries one of the apiserver's connections, whose own
TLS ends at kubelet. The hub dials the gateway, but is the HTTP/2 server on that connection.

- `names`: what the chart, the egress proxy, the gateway and hubs agree on.
- `connection`: either end of a leg, with its streams and pings.
- `window`: how many bytes may be in flight on a leg.
- `splice`: copies between two streams or sockets.
"""
