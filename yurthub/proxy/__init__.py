"""The proxy that kubelet and pods use as their apiserver. `handler.ProxyHandler` is the path of every request.

It authenticates the caller, and then tries four back ends in order. The last three apply the caller's filters.

1. `yurthub.site.leases` answers for the Leases that live in the site.
2. `from_mirror` answers reads of pool-scope resources, where a mirror gives what the cloud would.
3. `from_cloud` passes the request on, and lets the offline cache record the reply.
4. `from_disk` gives the last known answer, while the cloud cannot be reached.

Around them:

- `formats` converts replies for clients that want metadata, YAML (`yaml_replies`) or a `websocket`.
- `open_watches` limits the number of watches, and ends proxied ones that should be routed again.
- `stale_watches` answers 410 to a watch that may be resuming from before a restore.
- `pods_port` serves the proxy over TLS to kubelet and pods, the latter on the address of `dummy_interface`.
- `prefetch` asks in advance for what kubectl needs offline.
"""
