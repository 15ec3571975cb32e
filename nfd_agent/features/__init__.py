"""Reads a machine's features, under the names that NFD gives them.

- `model` holds the features, and `machine` reads them all.
- `cpu` (with `cpu_flags`), `kernel`, `memory`, `system`, `devices` and `local` each read one group.
- `host` is how they reach the machine. It reads only files, so a copy of another machine's /proc and /sys gives that
  machine's features, whatever its architecture.
- `node_feature` reads and merges NodeFeature objects, and writes one.
- `builtin_labels` makes the labels that NFD sets without a rule, and `worker_config` reads NFD's settings for them.
- `vocabulary` lists the names of features and their elements.
"""
