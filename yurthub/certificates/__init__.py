"""The hub's certificates. Each key is made on the node and stays in `<root-dir>/pki`.

- `node` says which credential the node has now, and `joining` gets, renews and recovers it. `authority` finds
  the cluster's CA for that, never a `retired` one. `confirmation` tells the manager which key may recover.
- `serving` is the pods' port's certificate, and `pool` the pool's. Both are kept by a `renewal` loop.
- `requests` is the CSR exchange that all three use, and `slots` is where their results are kept.
- `local` is kubelet's credential for the hub, which needs no cloud.
- `origin` notices state that was made for another node or cluster.
"""
