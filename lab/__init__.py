"""Runs a real cluster on one machine, for the demos, the tests and the benchmarks. It is not in the wheel.

    watchers -> hubs (`site`) -> one `relay` each -> kube-apiserver and etcd (`cluster`)

Everything listens on loopback. A hub holds only a node's credential, under the Node and RBAC authorizers.

- Processes: `programs` installs Kubernetes, `processes` runs programs, and `usage` measures them. `clocks` gives one
  a wrong clock, and `released` unpacks our last release.
- The cloud: `cluster` and `etcd`. `joining`, `manager`, `gateway` and `autonomy` add kubeadm's join tokens, our
  manager, our gateway and eviction. `outages` breaks it.
- The edge: `site` runs hubs and coordinators, `relay` is their link, and `traffic` breaks its bytes down by request.
  `site_etcd` puts an etcd beside each coordinator. `node` adds a real kubelet with its runtime, kube-proxy and CoreDNS,
  and `host` adds systemd.
- Clients: `api` and `watchers` use none of the product's HTTP or decoding code, so that they can check it. `stalling`
  reads nothing, and `followers` simulates many hubs. `go_clients` builds those that use client-go.
- Workloads: `rollout` and `comparison` for link bytes; `shop`, `two_nodes`, `failover` and `topology` on real nodes.
  `many_sites` writes the other sites' Nodes and endpoints. `mounts` is a large ConfigMap that nodes may read.
- nfd-agent: `fleet` runs it, `charts` installs its chart, and `machines` makes up hardware. `clusternet` runs
  the real Clusternet.
- Demos: `demo`, `demo_offline`, `demo_failover` and `demo_nfd`, which `script` runs.
"""
