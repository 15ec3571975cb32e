"""What the cloud sees of this hub, and what it asks of it.

    `usage`, `readiness`, the components' problems -> `report` -> `reporter` -> this node's Hub object
    the pool's ConfigMap -> `pool_settings` -> a restart of the components -> `trial` -> keep or undo

- `usage` counts the link's bytes by day and month, and keeps the last outages.
- `readiness` has `yurthub doctor --offline-ready` run again when its verdict may have changed.
- `report` builds the Hub's status, `pace` decides when it is worth a write, and `reporter` writes it.
- `pool_settings` takes up the pool's settings on this hub's turn, and `trial` decides whether the node works with them.
  `yurthub.identity.stored_settings` has the file that they are kept in.

Nothing here adds a watch or a heartbeat to the link. The fields are in `poolapi.fleet` and `poolapi.pool_settings`.

`installation` finds the bundle that the hub runs from, and what became of an upgrade from the cloud.
"""
