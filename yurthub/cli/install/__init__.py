"""`yurthub install` and `uninstall`: put a hub between a running kubelet and the cloud, and take it out again.

Each is one `transaction` over files. Their earlier state is saved first. It is restored if the hub or kubelet does not
come back, or by the next run if the power failed. Even enabling a unit is only a file, so `plan` can list everything
that will change, and a `record` can hold everything that was there before.

- `install` and `uninstall` are the commands. `suitability` has their preflight checks, and `preview` their dry run.
- `bundle` is the release to install, `layout` has the paths, and `files` reads and writes them.
- `configuration` builds the hub's configuration file, and `environment` its proxy settings.
- `kubelet` inspects kubelet and builds its drop-in. `credentials` passes the node's identity to the hub, and back.
- `containerd` makes the hub its first mirror, by the `toml_edits` that `containerd_files` computes.
- `units` calls systemd, `calls` makes API requests, and `waiting` waits for the hub and kubelet to work.
- `finishing` ends an install: it has `add_ons` restart kube-proxy, the CNI and the DNS, and gives doctor's verdict.
- `reconcile` is a command for systemd, which follows kubeadm and changes to kubelet's unit.
- `upgrade` is another, which installs a bundle that the cloud has sent.
- `ports` finds conflicts on the hub's ports.
- `finding` gives other subcommands the installed hub's settings.
"""
