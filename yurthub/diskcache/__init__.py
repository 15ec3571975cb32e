"""What keeps the node working without the cloud. `cache.Cache` is the way in.

All that is kept is a *collection*: named objects at one version, under a `keys.Key` that says whose they are.

- `store` has the collections' index in memory and writes changes in batches, through `disk`, to the `tables` of one
  SQLite file. `sealing` encrypts Secrets and tokens. `upkeep` says when to write, and `eviction` what has to go.
- `recording` takes in the replies to reads, `not_found` the 404s, `writes` the replies to writes, and `following` the
  watches, within one `backlog`. `in_flight` tells which replies have been overtaken.
- `holdings` keeps lists and objects consistent and finds the one that answers a request, and `documents` has the
  replies that are kept whole. `replay` answers from them, with a `warning`, and reads a list's `selection` by its
  labels and `fields`. `forms` takes replies apart and puts them together, and `conversion` makes one from another.
- `tokens` knows whose each token is, and `grants` replays TokenRequests.
- `mirrors` saves the pool-scope mirrors, and `amendments` finds what a caller has that is newer than a mirror.
- `pods` and `kubelet` learn the state of this node's pods from their `statuses`, and `site` that of its `neighbours`.
  `overlay` shows them in the `endpoints` for as long as `precedence` says.
- `command` is `yurthub cache`. It reads the file itself, prints objects as `showing` says, and
  reaches a running hub through `control`.
"""
