"""Runs one mirror for each pool-scope resource in use, and publishes the leader's mirrors to the pool.

    leader:    apiserver or gateway -> mirror -> publisher -> coordinator
    follower:  coordinator -> mirror

A hub without a usable coordinator reads from the cloud itself. The mirror, its reflector and the cacher that serves it
are in `kubewire`, and clients reach them through `proxy.from_mirror`.

- `scope`: which resources are pool-scope.
- `registry`: starts and stops controllers and publishers. `demand` counts a resource's readers, and `plan` decides
  from that whether its whole mirror runs, or a *narrowed* one that lacks other pools' endpoints.
- `controller`: owns one mirror, and feeds it from the source that `source_choice` picks.
- `coordinator_source`: lists and watches the coordinator.
- `gateway_reader`: reads the cloud as deltas, over the connection in `gateway`.
- `publisher`: writes a mirror to the coordinator, in the steps that `publishing` picks.
- `routing`: decides whether a mirror or the cloud answers a read.

`plan`, `source_choice`, `publishing` and `routing` do no I/O: facts go in, and a decision comes out.
"""
