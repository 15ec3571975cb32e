"""nfd-agent: from a machine's hardware to the cluster that an application lands on.

    parent:  Subscription + NodeFeatureRule                 ManagedCluster's labels -> `match`, `clusters`
                      | `sync_rules`                                   ^ `aggregate`
    child:     NodeFeatureRule -> `discover` on each node -> Node's labels

Each of the three links is a `Job`: some informers, and a step that makes the cluster agree with them. `runner`
repeats the step, or runs it once. What a step decides is pure code beside it:

- `features` reads a machine, `rules` turns features into labels, and `template` is Go's text/template for them.
- `aggregate.tally` counts nodes' labels, and `aggregate.lifting` decides what to set, hold, remove or leave.
- `subscriptions` says which clusters a Subscription selects.
- `ownership` is the annotation that records what is ours. It is written in the same patch as what it records.

Unknown is never taken for absent: a step whose view is incomplete removes nothing.
"""
