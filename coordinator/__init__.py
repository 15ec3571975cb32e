"""The `pool-coordinator` command: the three daemons that support hubs, and a tool for their certificates.

The layers, each of which imports only those below it:

    cli                                 parses the flags, and starts one of the parts below
    server, manager, gateway, certs     independent of each other
    poolapi                             (another package) the messages and names that are shared with hubs
    kubewire                            (another package) the Kubernetes API

- `server` is the coordinator itself, and runs at an edge site. The pool's hubs elect a leader there, and the leader
  shares what it reads from the cloud: leader hub -> coordinator -> follower hubs.
- `manager` runs in the cloud. It answers hubs' CSRs, deploys a coordinator for each pool, and keeps pods from being
  evicted while their node is cut off.
- `gateway` runs in the cloud, and sends changes across the link as deltas: apiserver -> gateway -> hubs.
- `certs` issues a pool's certificates as files, for a pool that has no manager.
"""
