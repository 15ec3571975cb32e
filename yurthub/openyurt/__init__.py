"""What lets the hub take the place of OpenYurt's YurtHub, beside the filters.

- `flags` has the flags that this hub has no use for, and `inheritance` the files that a node already holds.
- `cloud_mode` is the cache of `--working-mode cloud`, and `tenant` the swap of kube-system's tokens.
- `ota` is the routes that upgrade a pod on request, with `static_pods` for those that kubelet reads from a file.
"""
