"""The hub's interfaces for operators: the management port and the control socket.

- `handler`: serves health, /v1/status and /metrics, and takes a join token at /v1/token.
- `ota`: serves OpenYurt's routes for upgrading a pod on request. It replaces a static pod's manifest itself.
- `control_socket`: the Unix socket by which `yurthub cache prune` and `yurthub pods` reach a running hub.

Status fields, problems and metrics are not defined here. To add one, override `status`, `problems` or `metrics` in the
`Component` that has the data; the handler collects them from every started component.
"""
