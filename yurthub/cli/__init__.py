"""The `yurthub` command. With only flags it runs the daemon, and otherwise a subcommand from `main.SUBCOMMANDS`.

A subcommand's module is imported only when it is run, so that each starts quickly.

- `main`: the entry point, with `health`, `status` and `kubeconfig`.
- `hub_status`: fetches /v1/status from a running hub.
- `cache`: `yurthub cache`, which inspects and prunes the offline cache.
- `doctor`: `yurthub doctor`, which diagnoses the node.
- `install`: `yurthub install` and `uninstall`.
- `node`: `yurthub pods`, `logs` and `restart`, which work without the cloud.
"""
