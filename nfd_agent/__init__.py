"""nfd-agent labels nodes by their hardware, and lifts the common labels to Clusternet's ManagedCluster.

    parent:  Subscription + NodeFeatureRule                 ManagedCluster's labels -> `match`, `clusters`
                      | `sync-rules`                                   ^ `aggregate`
    child:     NodeFeatureRule -> `discover` on each node -> Node's labels

Each line below imports only the lines under it:

- `cli` parses the command line and starts a job or prints a report.
- `preview` tries rules on every node, with the decisions of the jobs.
- `aggregate`, `discover` and `sync_rules` are the three jobs. Each has informers and a reconcile step in its `job`
  module, and keeps its decisions in modules that do no I/O.
- `controller` runs a job, `clusters` connects to the child and the parent, and `rules` evaluates NodeFeatureRules.
- `features` reads a machine's hardware, and `template` is Go's text/template for the rules.
- `patterns` is Go's regular expressions.
- `api` reads and checks the objects that the rest works with.
- `limits` and `budget` bound what a rule or a file may cost.

A job never takes unknown for absent: while its informers or its inputs are incomplete, it removes nothing.
"""
