"""Keeps a local copy of a resource up to date by list and watch. There is one stack, with two tops:

    reflector.Reflector                        informer.Informer
    fills a mirror with wire bytes and         keeps decoded objects and no history,
    history, to be served to other clients     for the program's own logic
          |                                          |
    listwatch: the one retry loop (`run_forever`), and one watch's frames (`watch_frames`)

Each top has a `follow` method that lists if it must and then watches once, and `run_forever` repeats it. Unlike in
client-go, an Informer is not built on a Reflector. It lists again after any failure, where a Reflector tries to resume.

A Reflector reads from a `Source`, which may be a different one at each attempt. The other modules support it:

- `apiserver_source` is the Source for an apiserver. Before a watch resumes, it uses `cluster_history` to make sure that
  the cluster was not restored from a backup meanwhile.
- `relist` recovers from a 410 by fetching only the objects that changed.
- `consistency` proves a mirror up to date, so that it can answer a read that has no resourceVersion.
- `metadata` makes the metadata-only requests that all of these rely on.
"""
