"""A library for both ends of the Kubernetes API: what client-go and the apiserver's watch cache do, in Python.

The centre is the `mirror`: one resource's objects and recent events, kept as wire bytes under the apiserver's own
resourceVersions. Nothing here knows of pools.

    apiserver -> client -> reflector -> mirror -> watchcache -> server -> any number of clients

The layers, each of which imports only those below it:

    watchcache, reflector      serve gets, lists and watches from a mirror; fill a mirror by list and watch
    client, server             outgoing and incoming HTTP
    mirror                     the objects and their history, with no I/O
    codec, pki                 JSON and protobuf; certificates and TLS
    runtime                    tasks, flags, logs, files and what else a command needs to run
    api                        what a request asks for
    errors, limits, version    exception types, size limits and the release number

Throughout, a *version* is a resourceVersion as an integer, and an *entry* is a `CachedObject`. The *cloud* is the
apiserver's side of the network, and the *link* is the slow connection from an edge site to it. An *epoch* is one
history of one cluster: a restore from a backup begins a new one, and versions of two epochs cannot be compared.
"""
