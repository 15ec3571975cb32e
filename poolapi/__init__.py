"""What hubs share with the coordinator, the gateway and the manager: messages, names and the hubs' clients.

A *pool* is the nodes of one edge site. Their hubs elect a leader, which lists and watches in the cloud and writes what
it reads to the pool's coordinator. The other hubs read from there. The servers are in the `coordinator` package, which
a hub need not import.

    a hub -> `client` -> the coordinator (on the site)
    a hub -> `deltastream` -> the gateway (in the cloud)

- `protocol` has the messages between hubs and the coordinator, and `client` sends them.
  `stream` is the long request on which a hub gets the view and the pod reports.
- `pod_reports` has the messages by which hubs tell each other of their nodes' pods, for use during an outage.
- `fleet` has what a hub reports of itself in its Hub object, and `pool_settings` the settings that it gets in return.
- `absences` has the manager's question about a pool's absent nodes, and the hubs' reports in answer.
- `site_leases` says which Leases live in a site, and has the messages by which hubs read and write them.
  `etcd_roster` is the manager's list of the pods that run their etcd.
- `identity` reads the pool and node that a certificate names. `members` is the list of nodes that a coordinator admits.
- `topology` cuts endpoints down to a pool's, and `node_reports` tells a Node's status report from a real change.
- `contract` has the names and settings that the Helm chart, the manager and the hubs agree on.
- `deltastream` is the protocol by which the gateway sends a hub changes as deltas, and the hub's end of it.
"""
