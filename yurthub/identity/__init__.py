"""Fills in the settings that the cluster already knows, so that a hub needs no flag for them.

Those are the node's name, its pool, whether that pool has a coordinator, and the family of the pods' address.

- `defaults`: completes the settings, from the node's certificate and from what was last learnt. It uses no network.
- `component`: follows the Node and the pool's ConfigMap, and reports a flag that disagrees with them.
- `stored_settings`: keeps the settings that the node has taken from its pool, and lays them over its own.
  `setting_limits` refuses values that would pass a trial and do harm later.
- `lease_homes`: holds the patterns of the Leases that live in the site, which `component` learns from the chart.
"""
