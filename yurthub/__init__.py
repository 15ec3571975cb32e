"""The node daemon: a proxy to the apiserver that shares pool-scope reads with its pool, and keeps working offline.

Start with `daemon`, which lists the components, and `proxy.handler`, which is the path of every request.
Each line below imports only the lines under it. Folders that are joined by `|` do not import each other.

    cli             the `yurthub` command and its subcommands
    daemon          creates the components, and starts them in order
    admin           the management port and the control socket
    proxy           the proxy's ports, and its three back ends: a mirror, the cloud, the disk
    | images        the registry mirror for containerd, which shares layers with the pool
    filters         OpenYurt's filters, which change what some components see
    | overlay       the live state of the site's pods, shown in endpoints during an outage
    | selections    one long watch at the apiserver for all watches of the same objects that no mirror answers
    | witness       tells the manager whether a node that the cloud has lost is heard on the LAN
    mirrors         one mirror for each pool-scope resource in use, and its publishing by the leader
    certificates    joining the cluster, and renewing certificates through CSRs
    | authz         who a caller is, and whether it may read from a mirror
    pool            the coordinator's client, the leader election, and relaying through a neighbour
    | diskcache     the offline cache, and the detection of a restored cluster
    upstream        the client for the apiservers, and the health of the link
    credentials     the node's keys, certificates and CA on disk
    | request       the caller, context and reply of one request
    config          the settings, from flags and a file
    | component     the interface that each part of the daemon implements
"""
