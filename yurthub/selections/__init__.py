"""Makes the watches that no mirror answers cheap for the link. `registry.SharedWatches` is the entry point.

A *selection* is what a watch asks for: a resource, a namespace, selectors and a form. The hub keeps one long watch of
each at the apiserver, and serves its clients' shorter watches from that. The apiserver still authorizes each of them.
The result looks like the apiserver's own reply, so the proxy records and filters it as usual.

    the apiserver -> `shared_watch` -> `history` -> `reader` -> `yurthub.proxy.from_cloud` -> a client

- `selection` says which watches can be shared, and makes requests for one as its caller.
- `registry` decides whether a watch joins a shared one, starts one, or is passed on.
- `shared_watch` reads the apiserver's watch into a `history` of recent events. Each `reader` has a place in it.
- `initial_state` reads what a watch begins with as a list, since the apiserver compresses only lists. The client has a
  `deferred` reply meanwhile.
- `expiries` decides whether a watch is better off with bookmarks.
- `fetcher` gets a changed ConfigMap or Node from the gateway, as a delta.
- `node_status` takes the reply to kubelet's status report from the watch of its Node.
- `stored_resources` tells the resources that are in etcd from those that an aggregated API makes up.
"""
