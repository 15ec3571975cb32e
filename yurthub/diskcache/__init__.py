"""The offline cache, which keeps the node working without the cloud. `cache.DiskCache` is the entry point.

The unit of storage is a *collection*: named objects at one resourceVersion, under a `keys.Key`. The key names the
*owner* (the node, a service account, another user, or the hub itself), the request, and the *form* (JSON or protobuf;
whole objects, metadata or a Table). A caller is answered from its own collections, which hold what the cloud gave it.

Online, replies flow through a recorder into `object_store` or `documents`, and from there into `store`. Offline,
`reader` builds replies from them. `cache_request` derives a request's keys, and `tokens` finds its owner.

- Recording: `recording` (gets and lists), `watch_recorder` (watches, within a `backlog`), `not_found` (404s) and
  `writes`. `cache_request` also recognises a reply that a later change has overtaken.
- Contents: `object_store` keeps lists and objects consistent, and `object_index` finds the one that answers a read.
  `documents` has the replies that are kept whole, such as discovery and the `health` checks.
- Reading: `reader` selects a list's objects, and evaluates field selectors with `fields`. `cached_list` gives
  a shared watch the object that its client holds.
- Mirrors: `mirrors` saves them, with `node_changes` to leave out Nodes' status reports. `amendments` finds what a
  caller has that is newer than a mirror.
- Storage: `store` has the index in memory, and saves changes in batches to the `tables` of one SQLite `file`.
  `encryption` protects Secrets and tokens. `maintenance` decides when to save, and `eviction` what to drop.
  `own_node` recognises the Node's heartbeats, which can wait.
- Validity: `origin` sets aside the cache of another node or cluster. `restores` detects a restored cluster, `purging`
  drops what that made invalid, and `refill` fetches it again.
"""
