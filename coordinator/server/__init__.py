"""The coordinator: where a site's hubs elect a leader, and read what that leader has fetched from the cloud.

    leader hub -> `pool_api` -> `writer` -> `store` -> `replica` -> `read_api` -> follower hubs, kubectl

- `daemon` puts the parts together behind one mutual-TLS port. `authentication` admits the pool's members, and checks
  their certificates' expiry against `pool_time`.
- `pool_api` serves the hubs' own routes: reports, the leader's lease and its writes. `pod_reports` passes on what each
  hub says of its pods, from memory.
- `broadcast` streams the view and the pod reports to all hubs. `lifeline` notices that the leader's
  process has died.
- `writer` makes the changes that those routes ask for. Each of the leader's writes is a transaction that also checks
  that it still leads.
- `store` is an etcd-like key-value store, embedded or real etcd, and `layout` says what the pool keeps in it.
- `replica` watches the store into a mirror for each resource, and into the view of the pool that `views` computes.
  Reads are answered from it, so several coordinators can share one etcd.
- `read_api` serves Kubernetes discovery, get, list and watch from those mirrors.
- `leases` keeps the Leases that live in the site, apart from all of that.
"""
