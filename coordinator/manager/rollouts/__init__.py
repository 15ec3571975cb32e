"""Rolls DaemonSets and the hubs' own releases out to the fleet, in waves.

    Nodes, Pools, and pods or Hubs -> `model` (sites and their nodes) -> `planner` -> a `record`, pulls, replacements

| Decides, with no I/O | Writes | What |
|---|---|---|
| `terms`, `windows` | | A Pool's wave and window |
| `planner`, `progress` | | Which nodes get the image and which are changed now; why the others wait |
| `pull_pods` | `controller` | The pods that bring an image to a node |
| `daemon_sets`, `ota_marks` | `daemon_set_controller` | A DaemonSet's record and status, and its pods |
| `releases` | `release_controller` | The releases' records, each site's claim, and the pods that hand a bundle over |
| `release_status` | | The part of a Pool's status that `fleet` writes for them |

The objects are the only memory. A plan rests on objects read afresh, and its record replaces only the record that was
read, before any node is changed. So of two managers that disagree, one fails to write and changes nothing.
"""
