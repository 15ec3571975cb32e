"""Makes the renewals of kubelet's Lease cheap. Through the gateway, they take a few bytes each way.

    kubelet -> `yurthub.proxy.from_cloud` -> `component` -> `channel` -> the link -> the gateway -> the apiserver

- `renewals` recognizes one, and shortens it for the apiserver. Only a hub that has a gateway loads the other two.
- `component` chooses between the gateway and the apiserver for each renewal.
- `channel` is the hub's end of the delta stream's channel for the Lease.
"""
