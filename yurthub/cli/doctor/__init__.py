"""`yurthub doctor`: examines the node from outside the hub, so it works when the hub does not. It changes nothing.

`command` runs each check against one `node.Node`, and prints the `findings`. The `Node` looks up each shared fact once.
Where it cannot, it raises `CannotTell`, and the check is skipped.

- `machine`: checks the configuration, the disk, the ports, the hub, the coordinator and kubelet.
- `link`: checks the connection to each apiserver, which `ways` tries step by step.
- `access`: checks certificates and RBAC.
- `readiness` and `network`: the checks of `--offline-ready`.
- `bundle`: writes the support archive.

To add a check, write a function that takes the `Node` and yields findings. Put it in `command.CHECKS`, after the checks
of its possible causes, and list it in docs/troubleshoot.md; or in `command.OFFLINE_CHECKS` and docs/outages.md.
"""
