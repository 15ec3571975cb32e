"""The Kubernetes API as both of its ends speak it. Nothing here knows of pools.

The centre is the `mirror`: one resource's objects and recent events, kept as wire bytes under the
cloud's own resourceVersions.

    a server -> client -> feed -> mirror -> serving -> server -> any number of readers

- `requests`, `options`, `selectors`, `negotiation` and `paging` say what a request asks for.
- `schema`, `protobuf`, `encoding`, `decoding` and `framing` turn wire bytes into entries and back.
- `listing` makes each list's reply once, and `fanout` each event's; `watching` is one client's watch.
- `consistency` proves a mirror current, and `lineage` tells a restored cluster from the one that was read before.
- `client` reaches a server over HTTP/2 or HTTP/1.1; `kubeconfig` and `tls` say as whom, and `clock` what has expired.
- `flags`, `documents`, `logs`, `tasks`, `footprint` and `program` are what every command needs to run.
"""
