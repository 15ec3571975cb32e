"""Renews kubelet's Lease through the gateway, in a few bytes each way. It is loaded only by a hub that has a gateway.

    kubelet -> `yurthub.proxy.from_cloud` -> `component` -> `channel` -> the link -> the gateway -> the apiserver

- `component` chooses between the gateway and the apiserver for each renewal.
- `channel` is the hub's end of the delta stream's channel for the Lease.
"""
