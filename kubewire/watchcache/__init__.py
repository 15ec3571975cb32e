"""Serves gets, lists and watches from a mirror, as the apiserver's cacher does from its watch cache.

    mirror -> `query` (selectors, paging) -> `views` (optional changes) -> `lists` or `cache_watcher` -> the client

- `cacher.Cacher` owns a mirror and answers HTTP reads from it. Start there.
- `query` selects a request's objects and events, and says when the mirror cannot answer it.
- `lists` encodes each list once, for all clients that ask for the same.
- `cache_watcher` is one client's watch. Once it has caught up, `fanout` encodes new events once for all equal watches
  and writes them straight to their sockets.
- `views` shows clients changed objects without changing the mirror, and `transform_cache` keeps the changed forms. The
  hub's filters and its overlay are built on them.

What a view shows of an object can change although the object has not. Each watch is then sent a *correction*: an extra
event with the object's new form, under the watch's current resourceVersion.
"""
