"""A real cluster on one machine, for the demo, the tests and the benchmarks. It is not in the wheel.

    watchers -> hubs (`site`) -> one `relay` each -> kube-apiserver and etcd (`cluster`)

Everything listens on loopback. A hub holds only a node's credential, under the Node and RBAC
authorizers. `api` and `watchers` share no code with the product, so that they can judge it.
`node` adds a real kubelet with its runtime, kube-proxy and CoreDNS.
"""
