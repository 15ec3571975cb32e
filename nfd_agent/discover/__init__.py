"""`nfd-agent discover` evaluates the rules on a machine's features, and puts the result on its Node.

- `job` reads the machine, watches the rules and writes the Node.
- `node_patches` computes the patches.
- `worker_labels` adds the labels that need no NodeFeatureRule.
- `takeover` makes what NFD has left on the Node ours, once `nfd_presence` finds that NFD is gone.
- `publishing` writes the features to the cluster, for `preview`.
"""
