"""The pool coordinator: where a site's hubs elect a leader and share what it reads from the cloud.

    leader hub -> server -> ledger -> store -> replica -> read_api -> follower hubs, kubectl

- `store` is an etcd-like key-value store, embedded or real etcd, and `layout` says what the pool keeps in it.
- `ledger` is the only writer. Each write is one transaction that checks the leader's fence.
- `replica` follows the store's watch into mirrors and `views` of the pool; all reads come from it.
- `protocol` is what hubs and coordinator say to each other, and `client` is the hubs' end of it.
- `pki` reads who a certificate names, and `certs` issues them. `door` admits the pool's `members`.
- `manager` runs in the cloud, and `contract` is what it, the chart and the hubs agree on.
"""
