"""The cloud's half of the fleet: what `kubectl get` and Prometheus see of every hub, and the settings that hubs get.

    Nodes, Hubs, Pools -> `objects` (what is kept of each) -> `sites` (a pool's nodes, with their hubs' reports)

| Decides, with no I/O | Writes | What |
|---|---|---|
| `marks` | `hub_marker` | The offline mark on a Hub. It also deletes a Hub whose Node is gone |
| `turns` | `settings_publisher` | The settings in a pool's ConfigMap, and the one hub that may change to them |
| `overview` | `pool_keeper` | The Pool objects and their status |
| `metrics` | | The fleet's part of a scrape |

The objects are the only memory, so a manager that takes over goes on where the last one stopped.
"""
