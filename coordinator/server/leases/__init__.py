"""The store of the Leases that live in a site. A coordinator loads it only if it has an etcd.

    hub -> `service` -> `table` -> etcd

- `table` keeps the Leases as versioned text, and answers only what a quorum has confirmed.
- `service` has the routes, and puts the parts together.

With the chart, each coordinator's pod also runs one member of that etcd:

- `membership` decides when a pod founds the cluster, joins it or starts again, and `member` carries that out.
- `local_etcd` has the member's files, process and API.
"""
