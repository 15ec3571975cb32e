"""Authenticates local callers, and authorizes their reads from mirrors.

A request that carries a token keeps it, and only the apiserver decides whose it is. A request without one counts as the
node's if it comes with kubelet's local certificate or, over plain HTTP, from one of --node-users outside any container.
The apiserver never sees a read that a mirror answers, so the hub first makes a SelfSubjectAccessReview as the caller.

- `authenticator`: decides whether a request is the node's.
- `peers`: finds the socket and the user at the other end of a loopback connection.
- `containers`: decides whether that socket is a container's, from `cgroups` and `processes`.
- `authorizer`: makes the access reviews, and reuses their results for a short time.
- `decisions`: stores the last results on disk, for use offline.
"""
